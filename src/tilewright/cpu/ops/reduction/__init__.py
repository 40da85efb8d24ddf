"""Reductions, norms and softmax: the loops around the passes in `tilewright.kernels`.

`planner` lists an operation's sweeps, and `blocks` lets several share a task. For each `sweep`,
`nest` chooses the vectors and the boxes, and `traffic` the prefetches and streams. `kernels` runs
its passes over a box, through `loops`, with all loads and stores in `cursor` and `interleaved`.
"""

from tilewright.cpu.ops.reduction.planner import propose

__all__ = ["propose"]
