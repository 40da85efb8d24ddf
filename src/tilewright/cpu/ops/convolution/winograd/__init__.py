"""Winograd convolution: fewer multiplications, at a small and bounded cost in accuracy. Private."""
