"""The `training` suite's network, and the ways to run it in PyTorch."""
