"""Rules on how the loss moves."""
