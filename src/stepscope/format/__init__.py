"""What a run is on disk. Needs only the standard library and NumPy, and runs on Python 3.9."""
