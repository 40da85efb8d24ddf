"""The way from a call of `torch.nn.functional` to an operator, or back to PyTorch."""
