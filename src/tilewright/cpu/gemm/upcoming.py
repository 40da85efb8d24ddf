"""Prefetches the large arrays of a product's post-ops, one band of rows ahead.

Tiles visit a band panel by panel, which memory serves slowly. So while they sum, they sweep the
next band row by row. They do so evenly, since a burst of prefetches stalls the core.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tilewright.cpu.gemm.product import Prefetch
from tilewright.cpu.machine.processor import Machine
from tilewright.cpu.threading.program import Program
from tilewright.kernels.views import View
from tilewright.language.values import Int, ceil_div, maximum, minimum
from tilewright.operations.post_ops import operands
from tilewright.operations.products import SumOfProducts
from tilewright.operations.specs import Shape
from tilewright.runtime.arrays import CACHE_LINE
from tilewright.symbolic.traces import nominal


def large_operands(
    operation: SumOfProducts, strides: Mapping[str, Shape], machine: Machine
) -> dict[str, Shape]:
    """The strides [..., row, column] of the post-ops' arrays that lie by rows and outgrow L2."""
    return {
        name: strides[name]
        for name, spec in operands(operation.post_ops).items()
        if nominal(spec.nbytes) > machine.caches.l2
        and nominal(strides[name][-1]) == 1
        and nominal(strides[name][-2]) != 0
    }


class Upcoming(NamedTuple):
    arrays: tuple[View, ...] = ()  # [..., row, column]
    columns: Int = 0  # of the band
    swept: Int = 0  # the elements that the tiles of earlier panels have fetched

    @classmethod
    def of(cls, program: Program, strides: Mapping[str, Shape]) -> Upcoming:
        return cls(tuple(View(program.array(name), each) for name, each in strides.items()))

    def for_panel(self, corner: Sequence[Int], rows: Int, columns: Int, column: Int) -> Upcoming:
        """What the panel at a column fetches, in the band that starts at a corner."""
        following = (*corner[:-2], corner[-2] + rows, corner[-1])
        arrays = (View(array.at(*following), array.strides[-2:]) for array in self.arrays)
        return Upcoming(tuple(arrays), columns, column * rows)

    def for_tile(self, row: Int, height: int, width: int, rounds: Int) -> list[Prefetch]:
        """The share of the tile that starts at a row, and whose loop has so many rounds."""
        if not self.arrays:
            return []
        first, pace = self.swept + row * width, ceil_div(height * width, maximum(rounds, 1))
        index = first // self.columns, first % self.columns
        return [
            Prefetch(array.at(*index), minimum(pace, CACHE_LINE // array.base.dtype.itemsize))
            for array in self.arrays
        ]
