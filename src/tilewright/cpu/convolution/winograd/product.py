"""Multiplies rows of a task's scratch by packed matrices of weights, a panel at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

from tilewright.cpu.convolution import costs
from tilewright.cpu.convolution.boxes import Grid, round_up
from tilewright.cpu.convolution.problem import Problem
from tilewright.cpu.convolution.sharing import share
from tilewright.cpu.convolution.source import spread_pitch
from tilewright.cpu.convolution.tile import Panels, Tile
from tilewright.cpu.convolution.winograd.pairs import EXTRAS, Pairs
from tilewright.cpu.program import Program
from tilewright.cpu.views import View
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.values import Int, Value, ceil_div, maximum, minimum
from tilewright.operations.specs import Shape
from tilewright.runtime.arrays import CACHE_LINE

LEAST_PAIRED_INPUTS = 24
# Of the time of plain products. It is 0.7 on a core of one's own, and near 1 on a shared one.
_PAIRED_SHARE = 0.8
LEAST_ROWS = 48  # of a box, if all the weights stream past it from beyond L2


@dataclass(frozen=True)
class ProductPlan:
    """For `matrices` matrices [input, output] in each group."""

    problem: Problem
    matrices: int
    depth: int  # of one running sum: a short one keeps its weights in L1 and its error small
    is_paired: bool

    @cached_property
    def panels(self) -> Panels:
        p = self.problem
        return Panels.choose(p.machine.target, p.dtype, p.outputs, self.is_paired)

    @property
    def weight_bytes(self) -> int:
        """Of one group."""
        p = self.problem
        return self.matrices * p.inputs * round_up(p.outputs, p.lanes) * p.dtype.itemsize

    @property
    def pitch(self) -> int:
        """Of a row of data."""
        return spread_pitch(self._padded + self._extras, self.problem.dtype)

    @property
    def row_bytes(self) -> int:
        """Of one row of data for each matrix."""
        return self.matrices * self.pitch * self.problem.dtype.itemsize

    @property
    def matrix_rows(self) -> int:
        return self.problem.inputs + self._extras

    @property
    def _padded(self) -> int:
        return round_up(self.problem.inputs, self.problem.lanes)

    @property
    def _extras(self) -> int:
        return EXTRAS if self.is_paired else 0

    def cycles(self, rows: int, boxes: int) -> float:
        """For that many rows of each matrix in each group, in boxes that each read the weights."""
        p = self.problem
        vectors_in, vectors_out = ceil_div(p.inputs, p.lanes), ceil_div(p.outputs, p.lanes)
        each = p.inputs * self.panels.cycles(p.outputs)
        if self.is_paired:
            sharers = 2 if rows < 2 * LEAST_ROWS else 1  # of a box, which each balance it
            each = _PAIRED_SHARE * each + 2 * vectors_out + sharers * (8 * vectors_in + 30)
        each += 2 * vectors_out * p.inputs / self.depth
        size, box = p.groups * self.weight_bytes, self.row_bytes * rows / boxes
        # The arrays and other programs share the caches with the weights, and cores share memory.
        weights = costs.traffic(p.machine, boxes * size, 2 * size)
        weights *= 1.6 if size > p.machine.caches.l3 * 0.9 else 1
        reads = p.groups * boxes * (1 + ceil_div(p.outputs, self.panels.width))
        data = costs.traffic(p.machine, reads * box, box) if box > p.machine.caches.l2 else 0
        exposed = 0.15 * data + weights * min(0.8, 0.15 + 0.7 * size / p.machine.caches.l3)
        return costs.overlapped(p.groups * self.matrices * rows * each, weights + data) + exposed

    @property
    def balancing_cycles(self) -> float:
        """What one call pays for that, if its weights are not prepared."""
        p = self.problem
        vectors = p.groups * self.weight_bytes / p.machine.target.vector_bytes
        return self.is_paired * (
            12 * vectors + costs.traffic(p.machine, p.groups * self.weight_bytes)
        )

    def share(
        self,
        cycles: float,
        cut_by: Callable[[float], Grid],
        most_rows: float,
        rows_in: Callable[[Shape], int] = prod,
    ) -> tuple[Grid, Grid]:
        """The boxes and blocks of the tasks. Those that share a box each make its rows."""
        is_near = self.weight_bytes < self.problem.machine.caches.l2
        return share(
            self.problem,
            self.panels,
            cycles,
            cut_by,
            most_rows=most_rows,
            weight_rows=3 if is_near else 16,
            reading=0.25,
            rows_in=rows_in,
        )

    @contextmanager
    def packing(self, program: Program) -> Iterator[Product]:
        """The steps added in this block fill the product's `weights`, which are then balanced."""
        p, width = self.problem, self.panels.width
        size = p.groups * round_up(p.outputs, width) * self.matrices * self.matrix_rows
        gains = self.is_paired * p.groups * self.matrices * self._padded
        last_chunk = (p.inputs - 1) % self.depth + 1
        sizes = map(Fixed, (p.inputs, self.depth, last_chunk // 3, self._padded))
        with program.packing(p.weights, p.dtype, size + gains) as packed:
            product = Product(
                panels=self.panels,
                pairs=Pairs(*sizes) if self.is_paired else None,
                inputs=Fixed(p.inputs),
                depth=Fixed(self.depth),
                outputs=p.outputs,
                matrices=Fixed(self.matrices),
                matrix_rows=Fixed(self.matrix_rows),
                fetches_rows=self.row_bytes * LEAST_ROWS > p.machine.caches.l2,
                weights=packed,
                gains=packed + size,
            )
            yield product
            if self.is_paired:
                spare = program.local(p.dtype, p.inputs)
                program.step(_emit_balancing, p.groups * self.matrices, product, spare)


class Product(NamedTuple):
    panels: Panels
    pairs: Pairs | None
    inputs: int
    depth: int
    outputs: Int
    matrices: int
    matrix_rows: int
    fetches_rows: bool
    weights: Pointer  # [group, panel, matrix, input, output]
    gains: Pointer  # [group, matrix, input], for pairs

    def matrix(self, group: Int, output: Int, number: Int) -> Pointer:
        """That of the panel which starts at an output."""
        width = self.panels.width
        panel = group * ceil_div(self.outputs, width) + output // width
        return self.weights + (panel * self.matrices + number) * (self.matrix_rows * width)

    def balance(
        self,
        k: Kernel,
        matrix: Int,
        source: Callable[[Value], Pointer],
        rows: View,
        count: Int,
        alarm: Pointer,
    ) -> None:
        """Make rows ready for a matrix, which is counted through all groups."""
        assert self.pairs is not None
        gains = self.gains + matrix * self.pairs.padded
        self.pairs.balance_rows(k, source, gains, rows, count, alarm)

    def each_tile(
        self, k: Kernel, rows: View, count: Value, matrix: Pointer, outputs: int, sums: Pointer
    ) -> Iterator[tuple[Value, Tile]]:
        """Yields the tiles of rows @ matrix after their first rows. `sums` is scratch for them."""
        width, lanes = self.panels.width, self.panels.lanes
        # The tiles share the fetching of the chunk that comes next, at an even pace.
        tiles = maximum(count // self.panels.rows, 1)
        pace = minimum(ceil_div(width, tiles), lanes)
        with k.loop(0, self.inputs, self.depth) as first:
            is_even = self.inputs % self.depth == 0
            depth = self.depth if is_even else minimum(self.inputs - first, self.depth)
            chunk, turn = matrix + first * width, k.variable(0)
            for row, height in self.panels.each_height(k, 0, count):
                tile = Tile(k, matrix.dtype, height, ceil_div(outputs, lanes))
                starts = [rows.at(row) + r * rows.strides[0] for r in range(height)]
                ahead = chunk + depth * (width + turn.value * pace)
                turn.value += 1
                if self.fetches_rows:
                    self._fetch(rows.shifted(row + height, first), height)
                self._multiply(tile, [start + first for start in starts], chunk, depth, ahead, pace)
                block = sums + row * width if self.depth < self.inputs else None
                for _ in tile.after_last_chunk(block, width, first, first + depth >= self.inputs):
                    if self.pairs:
                        self.pairs.finish(tile, starts, matrix, width)
                    yield row, tile

    def _fetch(self, rows: View, height: int) -> None:
        """One chunk of a tile's rows: runs too short for the processor to foresee."""
        for r in range(height):
            for c in range(0, self.depth, CACHE_LINE // rows.base.dtype.itemsize):
                (rows.base + (r * rows.strides[0] + c)).prefetch()

    def _multiply(
        self, tile: Tile, rows: list[Pointer], chunk: Pointer, depth: Int, ahead: Pointer, pace: Int
    ) -> None:
        k, width, done = tile.k, self.panels.width, 0
        if self.pairs:
            done = 3 * self.pairs.number
            with k.loop(self.pairs.number) as i:
                self.pairs.multiply(tile, rows, i, chunk + i * width, width)
                for line in range(3):
                    (ahead + (3 * i + line) * pace).prefetch(level=2)
        if not isinstance(depth, int) or done < depth:
            with k.loop(done, depth) as i:
                tile.add(rows, i, chunk + i * width)
                (ahead + i * pace).prefetch(level=2)


def _emit_balancing(k: Kernel, task: Value, product: Product, spare: Pointer) -> None:
    assert product.pairs is not None
    width = product.panels.width
    first = product.matrix(task // product.matrices, 0, task % product.matrices)
    matrix = View(first, (product.matrices * product.matrix_rows * width, width, 1))
    gains = product.gains + task * product.pairs.padded
    product.pairs.balance_weights(k, matrix, product.outputs, width, gains, spare)
