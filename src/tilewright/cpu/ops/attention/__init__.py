"""Attention and its gradient, a block of scores at a time.

The queries of all the heads that share a head of k and v are the rows of one matrix, in the order
of their positions. `arrays` finds those matrices, `planner` chooses the blocks, and `forward` and
`backward` loop over them. `scores` makes and masks one, with `matrices` and `products`.
"""

from tilewright.cpu.ops.attention.planner import propose

__all__ = ["propose"]
