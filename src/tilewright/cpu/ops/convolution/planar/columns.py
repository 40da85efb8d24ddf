"""A window as columns: taps that read neighbouring rows of a patch, at one place in the row."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tilewright.cpu.machine import rates
from tilewright.cpu.ops.convolution.planar.patch import RowPatch
from tilewright.cpu.ops.convolution.problem import Problem, X, Y, Z
from tilewright.kernels.windows import Phase
from tilewright.language.values import ceil_div
from tilewright.operations.intake import Array
from tilewright.symbolic.arrays import integers


def longest_column(problem: Problem) -> int:
    """The most taps that one column could have."""
    axis = problem.axes[Y]
    taps = max((phase.offsets for phase in axis.phases), key=len)
    apart, rest = divmod(axis.down, taps.step)
    return 1 if rest or not taps else ceil_div(len(taps), apart)


def column_uses(rows: int, taps: int) -> Iterator[list[tuple[int, int]]]:
    """For each source row under a tile: the rows of targets that read it, each with its tap."""
    for source in range(rows + taps - 1):
        yield [(source - tap, tap) for tap in range(taps) if 0 <= source - tap < rows]


def column_cycles(outputs: int, rows: int, taps: int, wide: int, other_loads: int) -> float:
    """The cycles to take `wide` columns side by side down some rows."""
    arithmetic = max(outputs * rows * wide, rates.SUMS_IN_FLIGHT) * taps * rates.FMA
    loads = (rows + taps - 1) * wide * rates.SPLIT_LOAD + other_loads * rates.LOAD
    # Unrolled loads hide behind the FMAs better than traffic hides behind a whole kernel.
    return 0.85 * rates.overlapped(arithmetic, loads) + rates.LOOP / 2


@dataclass(frozen=True)
class Columns:
    """A patch's window, cut into columns of at most `longest` taps."""

    patch: RowPatch
    longest: int

    @cached_property
    def counts(self) -> dict[int, int]:
        """The number of columns of each length, over all phases."""
        axes = self.patch.problem.axes
        found = Counter(len(taps.offsets) for phase in axes[Y].phases for taps in self._cut(phase))
        return {length: found[length] * axes[Z].taps * axes[X].taps for length in sorted(found)}

    @cached_property
    def weight_step(self) -> int:
        """The stride in the weights from one tap of a column to the next."""
        p = self.patch.problem
        cuts = (taps for phase in p.axes[Y].phases for taps in self._cut(phase))
        step = next((taps.weights.step for taps in cuts if len(taps.weights) > 1), 0)
        return step * p.weight_strides[1]

    def table(self, phase: Sequence[int], length: int) -> Array:
        """The offsets in the patch and in the weights of the columns of one length and phase."""
        p = self.patch.problem
        z, y, x = (axis.phases[r] for axis, r in zip(p.axes[Z:], phase, strict=True))
        tops = [(c.offsets[0], c.weights[0]) for c in self._cut(y) if len(c.offsets) == length]
        total = np.zeros((1, 2), np.int64)
        for axis, taps in (Z, zip(*z, strict=True)), (Y, tops), (X, zip(*x, strict=True)):
            stride = p.weight_strides[axis - Z]
            along = [(self.patch.offset(axis, offset), tap * stride) for offset, tap in taps]
            total = (total[:, None] + integers(along).reshape(-1, 2)).reshape(-1, 2)
        return total

    def _cut(self, phase: Phase) -> list[Phase]:
        """Cut the taps along y into columns of near-equal lengths."""
        (offsets, weights), runs = phase, self.patch.patch_axes[Y]
        apart, rest = divmod(runs.step, offsets.step)  # how many taps on lies the next row
        if rest or len(runs.starts) > apart:
            apart = len(offsets)
        columns = []
        for first in range(min(apart, len(offsets))):
            chain = Phase(offsets[first::apart], weights[first::apart])
            size, parts = len(chain.offsets), ceil_div(len(chain.offsets), self.longest)
            for part in range(parts):
                taps = slice(part * size // parts, (part + 1) * size // parts)
                columns.append(Phase(chain.offsets[taps], chain.weights[taps]))
        return columns
