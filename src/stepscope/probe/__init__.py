"""All that runs inside the training process. Needs only the standard library and NumPy, from Python 3.9."""
