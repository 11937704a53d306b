"""The windows that need PyTorch: operators, collectives and the data loader."""
