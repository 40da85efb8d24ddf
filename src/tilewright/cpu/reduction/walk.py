"""The loops over one task's results and elements."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.cpu.reduction.crossing import columns_of_rows
from tilewright.cpu.reduction.spots import Spot
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.module import I64, DType
from tilewright.language.values import Int, Value, ceil_div, minimum, select


class Loops(NamedTuple):
    """A `Nest`, as kernels see it. The kept axes come first."""

    sizes: tuple[Int, ...]
    steps: tuple[Int, ...]
    column: int  # the last kept axis
    by_rows: bool
    has_short_rows: bool  # which fit in one vector
    crossed_rows: int | None  # the length of rows that are shuffled into columns
    lanes: int
    group: int
    tile: Int
    replicas: Int
    replica_of: Pointer  # for each column of a wide row, which of its narrow rows that is in
    bands: Int  # how many wide rows are read before moving to their next columns
    segment: Int  # how much of a long row is one visit
    ahead: tuple[Int, ...]  # from an element to the one that is asked for in advance
    block_type: DType | None  # of the sums within one visit, if it is narrower than their own
    streams: bool  # whether elements are written past the caches


class Visit(NamedTuple):
    """Vectors whose lanes all belong to the same results: part of a row, or a few rows' columns."""

    cell: Value  # the first of those results, counted within the tile
    is_first: Value  # whether the task has not met them before
    spots: Iterable[Spot]


class Tile:
    """Results that are adjacent along the last kept axis, with a task's share of their elements."""

    def __init__(self, loops: Loops, corner: Spot, counts: Sequence[Int], width: Int) -> None:
        self.k, self.loops, self.width = corner.k, loops, width
        self._corner, self._reduced_counts = corner, counts[loops.column + 1 :]
        self._height, self._row_axis = counts[-1], len(counts) - 1

    @classmethod
    def each(cls, k: Kernel, loops: Loops, task: Int, *formulas: object) -> Iterator[Tile]:
        """Loops over the tiles of a task. Tasks count through the reduced axes first.

        The tiles' spots can read and write every view in the formulas.
        """
        origin: list[Int] = []
        counts: list[Int] = []
        for size, step in zip(loops.sizes[::-1], loops.steps[::-1], strict=True):
            pieces = ceil_div(size, step)
            origin.insert(0, task % pieces * step)
            counts.insert(0, minimum(size - origin[0], step))
            task = task // pieces
        column = loops.column
        first = Spot.origin(k, column, loops.lanes, formulas).moved(0, *origin)
        first = replace(first, streams=loops.streams).leading(loops.ahead)
        with k.loops(*counts[:column]) as outer, k.loop(0, counts[column], loops.tile) as start:
            width = minimum(counts[column] - start, loops.tile)
            yield cls(loops, first.moved(0, *outer, start), counts, width)
        if loops.streams:
            k.end_streams()

    @property
    def replicas(self) -> Int:
        """How many cells each result has in a sweep by columns."""
        return minimum(self.loops.replicas, self._height)

    def results(self) -> Iterator[tuple[Value, Spot]]:
        """Loops over the results, a group at a time, and gives the number of its first too."""
        group = replace(self._corner, lanes=self.loops.group, leads={}, streams=False)
        for cell, count in self.k.strips(self.width, group.lanes):
            yield cell, replace(group.moved(group.axis, cell), count=count)

    def visits(self, bands: Int = 1) -> Iterator[Visit]:
        """Loops over the elements, nearly in memory order."""
        with self.k.loops(*self._reduced_counts[:-1]) as outer:
            corner = self._corner.moved(self.loops.column + 1, *outer)
            is_first = sum(outer[1:], outer[0]) < 1
            if self.loops.by_rows:
                yield from self._rows(corner, is_first)
            elif self.loops.crossed_rows:
                yield from self._crossed(corner, is_first, self.loops.crossed_rows)
            else:
                yield from self._columns(corner, is_first, bands)

    def _rows(self, corner: Spot, is_first: Value) -> Iterator[Visit]:
        lane_numbers = self.k.vector(range(corner.lanes), I64)
        corner = replace(corner, axis=self._row_axis).skewed(lane_numbers)
        with self.k.loop(self.width) as cell:
            row = corner.moved(self.loops.column, cell)
            if self.loops.has_short_rows:
                yield Visit(cell, is_first, [replace(row, count=self._height)])
                return
            with self.k.loop(0, self._height, self.loops.segment) as start:
                length = minimum(self._height - start, self.loops.segment)
                spots = (spot for _, spot in _cover(row.moved(self._row_axis, start), length))
                yield Visit(cell, is_first & (start < 1), spots)

    def _crossed(self, corner: Spot, is_first: Value, length: int) -> Iterator[Visit]:
        for cell, spot in _cover(corner.skewed(self.k.integer(0)), self.width):
            yield Visit(cell, is_first, columns_of_rows(spot, self._row_axis, length))

    def _columns(self, corner: Spot, is_first: Value, bands: Int) -> Iterator[Visit]:
        """Bands of wide rows, side by side, so that each is one stream through memory.

        The narrow rows that are left over come last, as one shorter row.
        """
        k, loops = self.k, self.loops
        wide_rows, rest = self._height // loops.replicas, self._height % loops.replicas
        whole = self._height - rest
        band = ceil_div(wide_rows, bands) | 1  # odd, to keep them in different cache sets

        def down(spot: Spot, rows: Int) -> Iterator[Spot]:
            if isinstance(bands, int) and bands == 1:
                yield spot
                return
            with k.loop(0, rows, band * loops.replicas) as row:
                yield spot.moved(self._row_axis, row)

        with k.loop(minimum(band, wide_rows) + minimum(rest, 1)) as number:
            is_rest = number >= minimum(band, wide_rows)
            top = select(is_rest, whole, number * loops.replicas)
            rows = select(is_rest, rest, whole - top)
            width = minimum(rows, loops.replicas) * self.width
            for cell, spot in _cover(corner.moved(self._row_axis, top), width):
                skewed = spot.skewed((loops.replica_of + cell).load(spot.lanes))
                yield Visit(cell, is_first & (number < 1), down(skewed, rows))


def _cover(first: Spot, total: Int) -> Iterator[tuple[Value, Spot]]:
    """Like `Kernel.strips`, but the tail is always apart: masks over several registers are dear."""
    k, tail = first.k, total % first.lanes
    whole = k.integer(total - tail)
    with k.loop(0, whole, first.lanes) as start:
        yield start, first.moved(first.axis, start)
    with k.when(tail > 0):
        yield whole, replace(first.moved(first.axis, whole), count=tail)
