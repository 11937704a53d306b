"""A run in the formats of other tools. Each format is a module here, and an entry in `formats.py`."""
