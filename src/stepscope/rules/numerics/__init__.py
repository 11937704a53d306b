"""Rules on the values inside a model."""
