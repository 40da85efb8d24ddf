"""Multiplies rows of a task's scratch by packed matrices of weights, a panel at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tilewright.cpu.gemm.panels import Panels, padded_pitch
from tilewright.cpu.gemm.product import Block, PartialSums, Prefetch, batch_reduce
from tilewright.cpu.gemm.sharing import share
from tilewright.cpu.machine import rates
from tilewright.cpu.ops.convolution.problem import Problem
from tilewright.kernels.grids import Grid, round_up
from tilewright.kernels.views import View
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.values import Int, Value, ceil_div, maximum, minimum
from tilewright.operations.specs import Shape
from tilewright.runtime.arrays import CACHE_LINE

LEAST_ROWS = 48  # in a box, if all the weights stream past it from beyond L2


@dataclass(frozen=True)
class ProductPlan:
    """The choices for the products with `matrices` matrices [input, output] in each group."""

    problem: Problem
    matrices: int
    depth: int  # terms in a running sum; a short one keeps its weights in L1 and its error small

    @cached_property
    def panels(self) -> Panels:
        p = self.problem
        return Panels.choose(p.machine.target, p.dtype, p.outputs)

    @property
    def weight_bytes(self) -> int:
        """The size of one group's transformed weights."""
        p = self.problem
        return self.matrices * p.inputs * round_up(p.outputs, p.lanes) * p.dtype.itemsize

    @property
    def pitch(self) -> int:
        """The number of elements from one row of data to the next."""
        return padded_pitch(round_up(self.problem.inputs, self.problem.lanes), self.problem.dtype)

    @property
    def row_bytes(self) -> int:
        """The size of one row of data for each matrix."""
        return self.matrices * self.pitch * self.problem.dtype.itemsize

    def cycles(self, rows: int, boxes: int) -> float:
        """The cycles for so many rows of each matrix, in boxes that each read the weights."""
        p = self.problem
        each = p.inputs * self.panels.cycles(p.outputs)
        each += rates.PARTIAL_SUM * ceil_div(p.outputs, p.lanes) * p.inputs / self.depth
        size, box = p.groups * self.weight_bytes, self.row_bytes * rows / boxes
        # The arrays and other programs share the caches with the weights, and cores share memory.
        weights = rates.traffic(p.machine, boxes * size, 2 * size)
        weights *= 1.6 if size > p.machine.caches.l3 * 0.9 else 1
        reads = p.groups * boxes * (1 + ceil_div(p.outputs, self.panels.width))
        data = rates.traffic(p.machine, reads * box, box) if box > p.machine.caches.l2 else 0
        exposed = 0.15 * data + weights * min(0.8, 0.15 + 0.7 * size / p.machine.caches.l3)
        return rates.overlapped(p.groups * self.matrices * rows * each, weights + data) + exposed

    def share(
        self,
        cycles: float,
        cut_by: Callable[[float], Grid],
        most_rows: float,
        rows_in: Callable[[Shape], int],
    ) -> tuple[Grid, Grid]:
        """The boxes and blocks of the tasks. Those that share a box each make its rows."""
        is_near = self.weight_bytes < self.problem.machine.caches.l2
        return share(
            self.problem.machine,
            self.panels,
            cycles,
            cut_by,
            (self.problem.groups, self.problem.outputs),
            most_rows=most_rows,
            weight_rows=3 if is_near else 16,
            reading=0.25,
            rows_in=rows_in,
        )

    def product(self, weights: Pointer) -> Product:
        p = self.problem
        return Product(
            panels=self.panels,
            inputs=Fixed(p.inputs),
            depth=Fixed(self.depth),
            outputs=p.outputs,
            matrices=Fixed(self.matrices),
            fetches_rows=self.row_bytes * LEAST_ROWS > p.machine.caches.l2,
            weights=weights,
        )


class Product(NamedTuple):
    panels: Panels
    inputs: int
    depth: int
    outputs: Int
    matrices: int
    fetches_rows: bool
    weights: Pointer  # [group, panel, matrix, input, output]

    def matrix(self, group: Int, output: Int, number: Int) -> Pointer:
        """One matrix of the panel that starts at an output."""
        width = self.panels.width
        panel = group * ceil_div(self.outputs, width) + output // width
        return self.weights + (panel * self.matrices + number) * (self.inputs * width)

    def multiply(
        self, k: Kernel, rows: View, count: Value, matrix: Pointer, outputs: int, sums: Pointer
    ) -> None:
        """sums = rows @ matrix, for `count` rows and one panel of so many outputs."""
        width = self.panels.width
        # The tiles share the prefetching of the chunk that comes next, at an even pace.
        pace = minimum(ceil_div(width, maximum(count // self.panels.rows, 1)), self.panels.lanes)
        with k.loop(0, self.inputs, self.depth) as first:
            is_even = self.inputs % self.depth == 0
            depth = self.depth if is_even else minimum(self.inputs - first, self.depth)
            chunk, tiles = matrix + first * width, k.variable(0)

            def blocks(row: Value, height: int) -> Iterator[Block]:
                starts = [rows.at(row) + r * rows.strides[0] + first for r in range(height)]
                ahead = Prefetch(chunk + depth * (width + tiles.value * pace), pace)
                tiles.value += 1
                if self.fetches_rows:
                    self._fetch(rows.shifted(row + height, first), height)
                yield Block(starts, chunk, depth, (1, width), prefetches=[ahead])

            partial = PartialSums(sums, width, is_started=self.depth < self.inputs and first > 0)
            batch_reduce(k, self.panels, sums.dtype, (0, count), outputs, blocks, partial)

    def _fetch(self, rows: View, height: int) -> None:
        """Prefetch one chunk of a tile's rows, whose runs are too short for the hardware to."""
        for r in range(height):
            for c in range(0, self.depth, CACHE_LINE // rows.base.dtype.itemsize):
                (rows.base + (r * rows.strides[0] + c)).prefetch()
