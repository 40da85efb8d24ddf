"""Reductions and batch normalization: the loops around the passes in `tilewright.kernels`.

`nest` chooses the vectors and the boxes, `planner` the rest of the schedule. `kernels` runs the
passes over a box, through `loops`, with all loads and stores in `cursor` and `interleaved`.
"""

from tilewright.cpu.ops.reduction.planner import propose

__all__ = ["propose"]
