"""Takes the tiles of a box from an array to their points."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from tilewright.cpu.convolution.axes import Axis
from tilewright.cpu.convolution.boxes import Box, Grid
from tilewright.cpu.convolution.problem import X, Z
from tilewright.cpu.convolution.source import InPlace, Patch, Staged, Whole
from tilewright.cpu.convolution.winograd.tiles import Tiling, Walk
from tilewright.cpu.convolution.winograd.transforms import (
    acts,
    combine,
    strided,
    temporary,
    transform,
)
from tilewright.cpu.program import Program
from tilewright.cpu.views import View
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.module import I64
from tilewright.language.values import Int, Value, maximum, minimum
from tilewright.operations.intake import Array


class _Along(NamedTuple):
    sources: Int
    down: Int
    low: Int  # the least offset and the greatest
    high: Int
    step: Int  # in elements, from one of a tile's sources to the next


class Reader(NamedTuple):
    source: InPlace | Staged
    walk: Walk
    origin: Int  # from a cell to its tile's first source
    axes: tuple[_Along, ...]
    zeros: Pointer  # stands for the channels of a pixel of padding
    ahead: Int  # in elements, from a tile to the next
    fresh: int  # the columns of a tile that the one before it has not read

    @classmethod
    def of(
        cls,
        program: Program,
        tiling: Tiling,
        name: str,
        axes: Sequence[Axis],
        grid: Grid,
        channels: int,
    ) -> Reader:
        problem = tiling.problem
        is_coded = problem.operation.inputs[name].quantization is not None  # its padding is not 0
        is_whole = problem.has_adjacent_channels(name) and not is_coded
        layout = (
            Whole(problem, name, axes)
            if is_whole
            else Patch(problem, name, axes, grid.steps, channels, dense=True)
        )
        along = tuple(
            _Along(
                axis.sources,
                axis.down,
                axis.offsets[0],
                axis.offsets[-1],
                stride // axis.down * apart,
            )
            for axis, stride, apart in zip(
                axes[Z:], layout.cell_strides[Z:], tiling.spacings, strict=False
            )
        )
        cells = tiling.schemes[-1].cells
        source = layout.source(program)
        return cls(
            source=source,
            walk=tiling.walk,
            origin=sum(layout.offset(i, axes[i].offsets[0]) for i in range(Z, X + 1)),
            axes=along,
            zeros=program.table(np.zeros(channels, np.int64)).cast(source.cells.base.dtype),
            ahead=layout.cell_strides[X] * (cells if tiling.spacings[-1] == 1 else 1),
            fresh=Fixed(cells * axes[X].down if is_whole else 0),
        )

    def read(
        self,
        k: Kernel,
        matrices: Sequence[Array],
        box: Box,
        channel: Int,
        channels: Int,
        points: View,
    ) -> Value:
        """Fill points[point, tile, channel], and return the number of tiles."""
        cells, total = self.source.open(k, box, channel, channels), k.variable(0)
        dtype, span = points.base.dtype, [matrix.shape[1] for matrix in matrices]
        lanes, shape = k.lanes(dtype), [*span[:2], len(matrices[2])]
        with k.apart(), self.walk.tiles(k, box) as (number, cell):
            total.value = number + 1
            pixels = self._pixels(k, box, cell, cells.at(*cell) + self.origin, span)
            for c, count in k.strips(channels, lanes):
                target = strided(points.shifted(0, number, c), [len(m) for m in matrices])
                rows = temporary(k, dtype, shape) if any(map(acts, matrices[:2])) else target
                with k.loops(*span[:2]) as (i, j):
                    entries = pixels + (i * span[1] + j) * span[2]
                    places = [Pointer.at(entries[n], self.zeros.dtype) for n in range(span[2])]
                    # Too few loads fit in flight to hide the latency of memory.
                    for place in places[::-1][: self.fresh]:
                        (place + (c + self.ahead)).prefetch()
                    line = [(place + c).read(dtype, lanes, count) for place in places]
                    for n, value in enumerate(combine(matrices[2], line, k.zeros(dtype))):
                        rows.at(i, j, n).store(value)
                transform(k, {1: matrices[1], 0: matrices[0]}, rows, shape, target)
        return total.value

    def _pixels(
        self, k: Kernel, box: Box, cell: Sequence[Value], first: Pointer, span: Sequence[int]
    ) -> Pointer:
        """The address of each of a tile's sources, or of the zeros.

        What no target of the box needs counts as padding too, since a patch does not hold it.
        """

        def is_data(axis: int, position: Int) -> Value:
            along, start, extent = self.axes[axis], box.start[Z + axis], box.extent[Z + axis]
            stop = minimum(along.sources, (start + extent - 1) * along.down + along.high + 1)
            index = (cell[Z + axis] + start) * along.down + along.low
            return (index + position * self.walk.spacings[axis]).within(maximum(stop, 0))

        table = k.stack(I64, prod(span))
        columns = [is_data(2, n) for n in range(span[2])]
        with k.loops(*span[:2]) as (i, j):
            has_row = is_data(0, i) & is_data(1, j)
            row = first + i * self.axes[0].step + j * self.axes[1].step
            for n, has_column in enumerate(columns):
                place = self.zeros.unless(has_row & has_column, row + n * self.axes[2].step)
                table[(i * span[1] + j) * span[2] + n] = place.address
        return table
