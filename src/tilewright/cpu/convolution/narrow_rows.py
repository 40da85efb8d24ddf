"""How the kernels for narrow groups walk and read the source.

Vectors lie along the channels of both arrays. A tile is a few cells of one row, unrolled, so that
each source pixel is loaded once for all the taps that read it. In a group of more than one
channel, a shuffle spreads each input over its group's lanes.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tilewright.cpu.convolution.bands import Bands, Part
from tilewright.cpu.convolution.boxes import Box
from tilewright.cpu.convolution.problem import N, Problem, X, Y, Z
from tilewright.cpu.convolution.source import InPlace, Patch, Staged, Whole
from tilewright.cpu.program import Program
from tilewright.cpu.views import View
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.values import Int, Value


@dataclass(frozen=True)
class RowShape:
    """The x axis, as it is compiled in. Columns count from a tile's first cell."""

    cells: int  # of a whole tile; what is left of a row goes one cell at a time
    down: int
    up: int
    taps: tuple[tuple[int, int, int], ...]  # phase, offset, weight
    window: int
    group: int  # channels
    pitch: int  # elements from one column to the next
    # Columns before `safe[0]`, or from `safe[1]` on counted from the last cell, may be padding.
    safe: tuple[int, int] | None

    def uses(self, cells: int) -> dict[int, list[tuple[int, int]]]:
        """For each column: the targets that read it, and with which weight."""
        uses: dict[int, list[tuple[int, int]]] = {}
        for cell in range(cells):
            for phase, offset, weight in self.taps:
                uses.setdefault(cell * self.down + offset, []).append(
                    (cell * self.up + phase, weight)
                )
        return dict(sorted(uses.items()))

    def may_be_padding(self, column: int, cells: int) -> bool:
        return (
            self.safe is not None
            and not self.safe[0] <= column < self.safe[1] + (cells - 1) * self.down
        )


class RowTile(NamedTuple):
    """One vector of channels for a few cells. Positions count from the box's first cell."""

    cell: tuple[Value, ...]
    cells: int
    parts: tuple[Part, Part]
    channel: Value
    filled: Int  # lanes


class Rows(NamedTuple):
    """Walks a box, and reads the source for the forward kernel and for the gradient alike."""

    shape: RowShape
    source: InPlace | Staged
    origin: Int  # from a cell to its column 0
    width: Int
    bands: tuple[Bands, ...]
    ahead: tuple[Int, ...]  # from a cell to the source rows that the next row of cells adds

    @classmethod
    def of(
        cls,
        program: Program,
        problem: Problem,
        layout: Whole | Patch,
        cells: int,
        weight_pitch: int,
    ) -> Rows:
        """The weights are [tap, input, channel], with `weight_pitch` channels."""
        axis = problem.axes[X]
        taps = tuple(
            (r, *tap) for r, phase in enumerate(axis.phases) for tap in zip(*phase, strict=True)
        )
        low, high = axis.offsets[0], axis.offsets[-1]
        safe = (max(0, low), min(high + 1, axis.sources - (axis.cells - 1) * axis.down))
        pitch = layout.cell_strides[X] // axis.down
        shape = RowShape(
            cells,
            axis.down,
            axis.up,
            taps,
            axis.window,
            problem.inputs,
            pitch,
            safe if isinstance(layout, Whole) else None,
        )
        row = axis.window * problem.inputs * weight_pitch
        bands = tuple(
            Bands.of(program, problem.axes[i], partial(layout.offset, i), stride)
            for i, stride in ((Z, row * problem.axes[Y].window), (Y, row))
        )
        return cls(
            shape,
            layout.source(program),
            layout.offset(X, low) - low * pitch,
            axis.sources,
            bands,
            tuple(
                layout.cell_strides[Y] + layout.offset(Y, o)
                for o in problem.axes[Y].offsets[-problem.axes[Y].down :][-2:]
            ),
        )

    def tiles(self, k: Kernel, box: Box, channels: Int, lanes: int) -> Iterator[RowTile]:
        along_z, along_y = self.bands
        with (
            k.loop(box.extent[N]) as n,
            along_z.parts(k, box.start[Z], box.extent[Z]) as slab,
            along_y.parts(k, box.start[Y], box.extent[Y]) as band,
            k.loop(slab.first, slab.stop) as z,
            k.loop(band.first, band.stop) as y,
        ):
            done: Int = 0
            for cells in sorted({self.shape.cells, 1}, reverse=True):
                stop = box.extent[X] - box.extent[X] % cells
                with k.loop(done, stop, cells) as x:
                    for channel, count in k.strips(channels, lanes):
                        yield RowTile((n, z, y, x), cells, (slab, band), channel, count)
                done = stop

    def lines(
        self, k: Kernel, box: Box, cells: View, tile: RowTile
    ) -> Iterator[tuple[Line, Value]]:
        """Each source row under the tile, with the offset of its weights."""
        (along_z, along_y), (slab, band) = self.bands, tile.parts
        first = cells.at(*tile.cell, tile.channel) + self.origin
        left = (tile.cell[X] + box.start[X]) * self.shape.down
        if self.shape.safe is not None:
            for ahead in self.ahead:
                for column in range(tile.cells * self.shape.down):
                    (first + ahead + column * self.shape.pitch).prefetch()
        with along_z.each_tap(k, slab.taps) as (dz, wz), along_y.each_tap(k, band.taps) as (dy, wy):
            yield Line(k, self, tile, first + dz + dy, left), wz + wy


class Line(NamedTuple):
    k: Kernel
    rows: Rows
    tile: RowTile
    start: Pointer
    left: Value

    def read(self, column: int, member: int, zeros: Pointer) -> Value:
        """A column's vector, in which each lane has the given input of its own group."""
        shape, lanes = self.rows.shape, self.k.lanes(self.start.dtype)
        place = self.start + column * shape.pitch
        if shape.may_be_padding(column, self.tile.cells):
            place = place.unless(~(self.left + column).within(self.rows.width), zeros)
        value = place.load(lanes, self.tile.filled)
        if shape.group == 1:
            return value
        return value.shuffle([lane - lane % shape.group + member for lane in range(lanes)])
