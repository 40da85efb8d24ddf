"""Convolution on the CPU. Private.

`problem` turns all four operations into one form. `direct`, `narrow`, `planar` and `winograd` each
serve it in a way of their own, and share the other modules: boxes, sources, sinks and the tile.
"""

__all__: list[str] = []
