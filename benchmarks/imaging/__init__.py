"""Photographs and stacks under one filter, as SciPy and OpenCV are called on them."""
