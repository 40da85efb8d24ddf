"""The `training` suite's networks, and the ways to run them in PyTorch."""
