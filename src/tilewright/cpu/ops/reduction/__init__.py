"""Reductions and batch normalization, which are all made of two kinds of sweep.

One gathers a statistic for each result; the other spreads something of each result back over its
elements. `nest` cuts an array into tasks, `walk` loops over one with `cursors` and `crossing`,
and `kernels` holds the two sweeps. `statistics` and `normalization` give `planner` the arithmetic.
"""

__all__: list[str] = []
