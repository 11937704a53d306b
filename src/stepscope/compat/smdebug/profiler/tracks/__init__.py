"""The tables `steps` and `spans` as smdebug's trace events. A track is a kind of event, such as `Forward`."""
