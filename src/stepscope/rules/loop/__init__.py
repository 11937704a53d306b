"""Rules on what the training loop does."""
