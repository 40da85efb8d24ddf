"""Convolution on the CPU. Private.

`problem` turns all four operations into one form. `direct`, `narrow`, `planar` and `winograd` each
serve it with vectors along a different axis, and the `*_gradient` modules serve the weights. They
share boxes, sources, sinks and the tile.
"""

__all__: list[str] = []
