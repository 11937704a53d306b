"""The PyTorch adapter. It is imported only after the script has imported torch."""
