"""Takes the tiles of a box from an array to their points."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from tilewright.cpu.ops.convolution.problem import N, Problem, X, Z
from tilewright.cpu.ops.convolution.source import ArrayLayout, InPlace, PatchLayout, Staged
from tilewright.cpu.ops.convolution.winograd.tiles import Tiling, Walk
from tilewright.cpu.ops.convolution.winograd.transforms import (
    acts,
    combine,
    strided,
    temporary,
    transform,
)
from tilewright.cpu.threading.program import Program
from tilewright.kernels.grids import Box, Grid
from tilewright.kernels.views import View, dot
from tilewright.kernels.windows import Windows, indices_within
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.module import I64
from tilewright.language.values import Int, Value
from tilewright.operations.intake import Array


class Reader(NamedTuple):
    source: InPlace | Staged
    walk: Walk
    origin: Int  # from a cell to its tile's first source
    windows: tuple[Windows, ...]  # along z, y and x
    strides: tuple[Int, ...]  # in elements, from one source to the next along those
    zeros: Pointer  # stands for the channels of a pixel of padding
    ahead: Int  # in elements, from a tile to the next
    fresh: int  # the columns of a tile that the one before it has not read

    @staticmethod
    def layout(problem: Problem, name: str, grid: Grid, channels: int) -> ArrayLayout | PatchLayout:
        if problem.lies_ready(name):
            return ArrayLayout(problem, name)
        return PatchLayout(problem, name, grid.steps, channels, dense=True)

    @classmethod
    def of(
        cls, program: Program, tiling: Tiling, layout: ArrayLayout | PatchLayout, channels: int
    ) -> Reader:
        axes, is_whole = tiling.problem.axes_of(layout.name), isinstance(layout, ArrayLayout)
        cells = tiling.schemes[-1].cells
        return cls(
            source=layout.source(program),
            walk=tiling.walk,
            origin=sum(layout.offset(i, axes[i].offsets[0]) for i in range(Z, X + 1)),
            windows=tuple(axis.windows for axis in axes[Z:]),
            strides=tuple(layout.cell_strides[i] // axes[i].down for i in range(Z, X + 1)),
            zeros=program.table(np.zeros(channels, np.int64)).cast(tiling.problem.dtype),
            ahead=layout.cell_strides[X] * (cells if tiling.spacings[-1] == 1 else 1),
            fresh=Fixed(cells * axes[X].down if is_whole else 0),
        )

    def reaches(self, box: Box) -> list[Int]:
        """How many positions a box's windows cover along z, y and x, on data or on padding."""
        return list(map(Windows.extent, self.windows, box.extent[Z:]))

    def data_ranges(self, box: Box) -> list[tuple[Int, Int]]:
        """Where the data starts and stops among the positions that a box's windows cover."""
        columns = zip(self.windows, box.start[Z:], self.reaches(box), strict=True)
        return [indices_within(w.bounds(start)[0], 1, n, 0, w.size) for w, start, n in columns]

    def pixel(self, cells: View, image: Int, position: Sequence[Int]) -> Pointer:
        """The channels at one of the positions that a box's windows cover."""
        return cells.at(image) + (self.origin + dot(position, self.strides))

    def read(
        self,
        k: Kernel,
        matrices: Sequence[Array],
        box: Box,
        cells: View,
        channels: Int,
        points: View,
        kept: Pointer | None = None,
    ) -> Value:
        """Fill points[point, tile, channel] from the opened source. Returns the number of tiles."""
        total = k.variable(0)
        dtype, span = points.base.dtype, [matrix.shape[1] for matrix in matrices]
        lanes, shape = k.lanes(dtype), [*span[:2], len(matrices[2])]
        with k.outlined(), self.walk.tiles(k, box, kept) as (number, cell):
            total.value = number + 1
            pixels = self._pixels(k, box, cells, cell, span)
            for c, count in k.strips(channels, lanes):
                target = strided(points.shifted(0, number, c), [len(m) for m in matrices])
                rows = temporary(k, dtype, shape) if any(map(acts, matrices[:2])) else target
                with k.loops(*span[:2]) as (i, j):
                    entries = pixels + (i * span[1] + j) * span[2]
                    places = [Pointer.at(entries[n], dtype) for n in range(span[2])]
                    # Too few loads fit in flight to hide the latency of memory.
                    for place in places[::-1][: self.fresh]:
                        (place + (c + self.ahead)).prefetch()
                    line = [(place + c).load(lanes, count) for place in places]
                    for n, value in enumerate(combine(matrices[2], line, k.zeros(dtype))):
                        rows.at(i, j, n).store(value)
                transform(k, {1: matrices[1], 0: matrices[0]}, rows, shape, target)
        return total.value

    def _pixels(
        self, k: Kernel, box: Box, cells: View, cell: Sequence[Value], span: Sequence[int]
    ) -> Pointer:
        """The address of each of a tile's sources, or of the zeros.

        What no target of the box needs counts as padding too, since a patch does not hold it.
        """
        ranges, spacings, table = (
            self.data_ranges(box),
            self.walk.spacings,
            k.stack(I64, prod(span)),
        )

        def locate(axis: int, i: Int) -> tuple[Value, Value]:
            position = cell[Z + axis] * self.windows[axis].stride + i * spacings[axis]
            return position, (position >= ranges[axis][0]) & (position < ranges[axis][1])

        columns = [locate(2, n) for n in range(span[2])]
        with k.loops(*span[:2]) as (i, j):
            (z, has_plane), (y, has_row) = locate(0, i), locate(1, j)
            row, is_data = self.pixel(cells, cell[N], (z, y, 0)), has_plane & has_row
            for n, (x, has_column) in enumerate(columns):
                place = self.zeros.unless(is_data & has_column, row + x * self.strides[2])
                table[(i * span[1] + j) * span[2] + n] = place.address
        return table
