"""The data, models and loops that the cases share."""
