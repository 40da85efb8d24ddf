"""The CUDA engine beside PyTorch."""
