"""How the kernels walk a box and read the source.

A tile is a few cells of one row, unrolled, so that a source pixel is loaded once for a whole row of
the window. Padding is never read: tables leave out its rows, and branches its columns.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from tilewright.cpu.ops.convolution.bands import Bands, Part
from tilewright.cpu.ops.convolution.depthwise.groups import Groups
from tilewright.cpu.ops.convolution.problem import N, Problem, X, Y, Z
from tilewright.cpu.ops.convolution.source import ArrayLayout, InPlace, PatchLayout, Staged
from tilewright.cpu.threading.program import Program
from tilewright.kernels.grids import Box
from tilewright.kernels.views import View, dot
from tilewright.kernels.windows import Axis
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.module import I64
from tilewright.language.quantizer import Quantizer
from tilewright.language.values import Int, Value, ceil_div, minimum
from tilewright.operations.specs import Shape
from tilewright.runtime.arrays import CACHE_LINE

_LINE_WORDS = 2
_MOST_FETCHED_ROWS = 2


class Tap(NamedTuple):
    offset: int
    weight: int
    phase: int


@dataclass(frozen=True)
class RowShape:
    """The x axis, as it is compiled in. Columns count from a tile's first cell."""

    tiles: tuple[int, ...]  # their cells; each takes what the one before leaves of a row
    down: int
    up: int
    parts: tuple[tuple[Tap, ...], ...]  # of the window, each with as many taps as registers allow
    pitch: int  # elements from one column to the next
    # Columns before `safe[0]`, or from `safe[1]` on counted from the last cell, may be padding.
    safe: tuple[int, int]

    @classmethod
    def of(cls, axis: Axis, tiles: tuple[int, ...], most_taps: int, pitch: int) -> RowShape:
        phases = enumerate(axis.phases)
        taps = sorted(Tap(*tap, r) for r, phase in phases for tap in zip(*phase, strict=True))
        count = ceil_div(len(taps), most_taps)
        parts = (taps[i * len(taps) // count : (i + 1) * len(taps) // count] for i in range(count))
        low, high = axis.offsets[0], axis.offsets[-1]
        safe = (max(0, low), min(high + 1, axis.sources - (axis.cells - 1) * axis.down))
        return cls(tiles, axis.down, axis.up, tuple(map(tuple, parts)), pitch, safe)

    def uses(self, cells: int, taps: Sequence[Tap]) -> dict[int, list[tuple[int, int]]]:
        """For each column: the targets that read it, and with which weight."""
        uses: dict[int, list[tuple[int, int]]] = {}
        for cell in range(cells):
            for offset, weight, phase in taps:
                column = cell * self.down + offset
                uses.setdefault(column, []).append((cell * self.up + phase, weight))
        return dict(sorted(uses.items()))

    def is_safe(self, column: int, cells: int) -> bool:
        return self.safe[0] <= column < self.safe[1] + (cells - 1) * self.down


class Pixels(NamedTuple):
    """One vector of each of some neighbours in a row."""

    start: Pointer
    pitch: int
    number: int


class RowTile(NamedTuple):
    """One vector of groups for a few cells. Positions count from the box's first cell."""

    cell: tuple[Value, ...]
    cells: int
    phases: tuple[Value, Value]  # along z and y
    vector: Value
    groups: int  # that the vector holds
    channel: Value  # its first in the target
    source: Pointer  # column 0, before the offset of a line
    left: Value  # where column 0 is in its row
    lines: Value  # how many are listed


class Rows(NamedTuple):
    shape: RowShape
    groups: Groups
    source: InPlace | Staged
    zero_point: int | None  # of a source whose sums count steps
    origin: Int  # from a cell to its column 0
    width: Int
    bands: tuple[Bands, ...]
    lines: Pointer  # for each row of the window that falls on data: offsets of source and weights
    usual_lines: int  # how many those are, away from the edges
    ahead: tuple[Int, ...]  # from a cell to the source rows to prefetch

    @classmethod
    def of(
        cls,
        program: Program,
        problem: Problem,
        groups: Groups,
        shape: RowShape,
        layout: ArrayLayout | PatchLayout,
        lead: Shape | None,
    ) -> Rows:
        """`lead` says how many cells ahead to prefetch."""
        _, depth, height, width = problem.axes
        row, sums = width.window * groups.lanes, problem.operation.sums
        later = dot(lead or (), layout.cell_strides)
        added = height.offsets[-min(height.down, _MOST_FETCHED_ROWS) :] if lead else []
        return cls(
            shape=shape,
            groups=groups,
            source=layout.source(program),
            zero_point=None if sums is None else sums.x_zero_point or Fixed(0),
            origin=layout.offset(X, width.offsets[0]) - width.offsets[0] * shape.pitch,
            width=width.sources,
            bands=(
                Bands.of(program, depth, partial(layout.offset, Z), row * height.window),
                Bands.of(program, height, partial(layout.offset, Y), row),
            ),
            lines=program.local(I64, depth.window * height.window * _LINE_WORDS),
            usual_lines=Fixed(max(1, depth.taps * height.taps // (depth.up * height.up))),
            ahead=tuple(later + layout.offset(Y, offset) for offset in added),
        )

    def open(self, k: Kernel, box: Box, first: Int, groups: Int) -> View:
        """The source of a box and a block of groups, by the cells' columns 0."""
        inputs = self.groups.inputs
        cells = self.source.open(k, box, first * inputs, groups * inputs).moved(self.origin)
        if self.zero_point is None:
            return cells
        return cells._replace(base=cells.base.quantized(Quantizer(None, self.zero_point)))

    def tiles(self, k: Kernel, box: Box, cells: View, groups: Int) -> Iterator[RowTile]:
        (along_z, along_y), shape, per_vector = self.bands, self.shape, self.groups.per_vector
        with (
            k.loop(box.extent[N]) as n,
            along_z.parts(k, box.start[Z], box.extent[Z]) as slab,
            along_y.parts(k, box.start[Y], box.extent[Y]) as band,
        ):
            lines, phases = self._list_lines(k, slab, band), (slab.phase, band.phase)
            with k.loop(slab.first, slab.stop) as z, k.loop(band.first, band.stop) as y:
                row = cells.at(n, z, y)
                for x, size in self._cover(k, box.extent[X]):
                    start = row + x * (shape.down * shape.pitch)
                    left = (x + box.start[X]) * shape.down
                    for vector, held in self.groups.vectors(k, groups):
                        yield RowTile(
                            cell=(n, z, y, x),
                            cells=size,
                            phases=phases,
                            vector=vector,
                            groups=held,
                            channel=vector * (per_vector * self.groups.outputs),
                            source=start + vector * (per_vector * self.groups.inputs),
                            left=left,
                            lines=lines,
                        )

    def each_line(
        self, k: Kernel, tile: RowTile, turn: Value, wanted: Sequence[Pixels]
    ) -> Iterator[tuple[Pointer, Value]]:
        """Each source row under the tile, with the offset of its weights.

        Meanwhile it prefetches what is `wanted`, and the source of later cells.
        """
        pitch, columns = self.shape.pitch, tile.cells * self.shape.down
        wanted = [*wanted, *(Pixels(tile.source + row, pitch, columns) for row in self.ahead)]
        with k.loop(tile.lines) as line:
            for pixels in wanted:
                self._prefetch_share(pixels, tile.vector, turn, line)
            entry = self.lines + line * _LINE_WORDS
            yield tile.source + entry[0], entry[1]

    def columns(
        self, k: Kernel, tile: RowTile, line: Pointer, taps: Sequence[Tap]
    ) -> Iterator[tuple[Value, list[tuple[int, int]]]]:
        """Each column of a line that holds data, with its uses."""
        shape, groups = self.shape, self.groups
        for column, uses in shape.uses(tile.cells, taps).items():
            is_safe = shape.is_safe(column, tile.cells)
            with k.when(is_safe or (tile.left + column).within(self.width)):
                yield groups.read(k, line + column * shape.pitch, tile.groups, groups.inputs), uses

    def _prefetch_share(self, pixels: Pixels, vector: Value, turn: Value, line: Value) -> None:
        """A burst would stall, so each line, turn and vector of a cache line asks for some."""
        turns, size = self.groups.turns, self.groups.lanes * pixels.start.dtype.itemsize
        sharing = max(1, CACHE_LINE // size)
        share = ceil_div(pixels.number, sharing * turns * self.usual_lines)
        step = (vector % sharing * turns + turn) * self.usual_lines + line
        first = pixels.start + minimum(step * share, pixels.number - share) * pixels.pitch
        for pixel in range(share):
            (first + pixel * pixels.pitch).prefetch()

    def _list_lines(self, k: Kernel, slab: Part, band: Part) -> Value:
        (along_z, along_y), listed = self.bands, k.variable(0)
        with along_z.each_tap(k, slab.taps) as (dz, wz), along_y.each_tap(k, band.taps) as (dy, wy):
            entry = self.lines + listed.value * _LINE_WORDS
            entry[0], entry[1] = dz + dy, wz + wy
            listed.value += 1
        return listed.value

    def _cover(self, k: Kernel, cells: Int) -> Iterator[tuple[Value, int]]:
        """Tiles along a row, as their first cell and their size."""
        done = k.variable(0)
        for size in self.shape.tiles:
            with k.loop(done.value, cells - (size - 1), size) as x:
                yield x, size
                done.value = x + size
