"""Winograd convolution: fewer multiplications, at a small and bounded cost in accuracy. Private."""

__all__: list[str] = []
