"""Several sweeps in one step: a task takes them all over one block, while that is in the cache."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tilewright.cpu.ops.reduction.kernels import Partials, Passes, partial_results, whole_results
from tilewright.cpu.ops.reduction.nest import Axis, Span
from tilewright.kernels.grids import Box, Grid, even_step
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel
from tilewright.language.values import Int, ceil_div

# Sizes count the bytes of all inputs. Like those in `nest`, they decide the order of sums.
_BLOCK_BYTES = 256 << 10
_RUN_BYTES = 2 << 10  # of adjacent memory in each array
_LARGEST_BYTES = 8 << 20  # of a block, past which even the last cache would not keep one a thread
_LEAST_BLOCKS = 8  # if they are larger than usual
_LEAST_DEPTH = 16  # of a block along the cut axes, to pay for sums across blocks
_MOST_TASKS = 128  # each of which leaves a set of such sums


class Blocks(NamedTuple):
    """A cut along some axes, slowest first, that leaves the others whole."""

    origins: Sequence[int]  # the operation's innermost axis within each
    grid: Grid
    tasks: Grid
    is_cached: bool  # whether a block stays in the second cache

    @classmethod
    def plan(
        cls, axes: Sequence[Axis], cut: Collection[int], itemsize: int, has_sums: bool
    ) -> Blocks | None:
        """Blocks of the merged axes, or None if they would be too large or too few."""
        outer = [axis for axis in axes if axis.members[-1] in cut]
        total = math.prod(axis.size for axis in axes) * itemsize
        size, steps, run = total // math.prod(axis.size for axis in outer), list[int](), 1
        aim = min(max(total // 16, _BLOCK_BYTES // 8), _BLOCK_BYTES)
        least = _LEAST_DEPTH if has_sums else 1
        for axis in reversed(axes):
            if axis in outer:
                wanted = max(aim // size, ceil_div(least, math.prod(steps)))
                wanted = max(wanted, _RUN_BYTES // (run * 4), 1)
                is_open = all(n == a.size for n, a in zip(steps[::-1], outer[::-1], strict=False))
                steps.insert(0, even_step(axis.size, wanted) if is_open else 1)
                size *= steps[0]
            run *= axis.size
        grid = Grid(tuple(axis.size for axis in outer) or (1,), tuple(steps) or (1,))
        if size > _LARGEST_BYTES or (size > _BLOCK_BYTES and grid.boxes < _LEAST_BLOCKS):
            return None
        together = ceil_div(grid.boxes, _MOST_TASKS) if has_sums else 1
        return cls([axis.members[-1] for axis in outer], grid, _coarser(grid, together), size <= 2 * _BLOCK_BYTES)

    def span(self, axis: Axis, shape: Sequence[int]) -> Span:
        cuts, rest, stride = [], axis.size, 1
        for member in reversed(axis.members):
            if member in self.origins:
                cuts.append((Fixed(number := self.origins.index(member)), stride))
                rest //= self.grid.sizes[number]
            stride *= shape[member]
        return Span(tuple(cuts), rest)


class Member(NamedTuple):
    """One of the sweeps that a task takes over each block."""

    passes: Passes
    spans: tuple[Span, ...]
    partials: Partials | None  # if it sums across blocks

    def box(self, block: Box) -> Box:
        starts = (sum(block.start[i] * stride for i, stride in span.cuts) for span in self.spans)
        return Box(tuple(starts), tuple(span.extent(block.extent) for span in self.spans))


def sweep_blocks(
    k: Kernel, box: Box, tasks: Grid, steps: Sequence[Int], members: Sequence[Member]
) -> None:
    with k.loop(math.prod(map(ceil_div, box.extent, steps))) as number:
        block = box.part(steps, number)
        for member in members:
            with k.outlined():
                own = member.box(block)
                own = Box(*(tuple(map(k.integer, part)) for part in own))
                if member.partials is None:
                    whole_results(k, own, member.passes)
                else:
                    part = tasks.number(box)
                    partial_results(k, own, member.passes, member.partials, part, number > 0)


def _coarser(grid: Grid, boxes: int) -> Grid:
    """The grid whose boxes each hold about so many of this one's."""
    steps = list(grid.steps)
    for axis in reversed(range(len(steps))):
        taken = min(boxes, ceil_div(grid.sizes[axis], steps[axis]))
        steps[axis], boxes = steps[axis] * taken, ceil_div(boxes, taken)
    return Grid(grid.sizes, tuple(steps))
