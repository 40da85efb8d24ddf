"""Filters whose window can be taken one axis at a time: boxes of any kind, and outer products.

A task takes a few rows through the passes of `columns`, along the slow axes, and finishes each row
in `rows` while it is still in the cache. Pooling and separable convolution both plan this kernel.
"""
