"""Rules on where the time goes."""
