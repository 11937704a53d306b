"""What the profiling windows and the stack samples recorded, as tables."""
