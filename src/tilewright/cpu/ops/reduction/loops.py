"""The loops over one task's results and elements."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.cpu.ops.reduction.cursor import Cursor
from tilewright.cpu.ops.reduction.interleaved import columns_of_rows
from tilewright.kernels.reducers import Reducer
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.module import I64
from tilewright.language.values import Int, Value, ceil_div, minimum, select


class Band(NamedTuple):
    """Wide rows that are gathered together, so that each visit to a state takes in several."""

    rows: Int
    # Whether the next band is prefetched from end to end. Memory serves that faster than rows side
    # by side, but the whole band must then wait in the first cache.
    is_one_run: bool
    lead: Int  # in elements: past the end of the band if it is one run, else along each row


class Loops(NamedTuple):
    """A `Nest`, as kernels see it. The kept axes come first."""

    sizes: tuple[Int, ...]
    steps: tuple[Int, ...]
    column: int  # the last kept axis
    by_rows: bool
    has_short_rows: bool  # which fit in one vector
    interleaved_rows: int | None  # the length of rows that are shuffled into columns
    lanes: int
    group: int
    tile: Int
    replicas: Int
    replica_of: Pointer  # for each column of a wide row, which of its narrow rows that is in
    band: Band
    segment: Int  # how much of a long row is one visit
    ahead: tuple[Int, ...]  # from an element to the one that is asked for in advance
    block: Reducer | None  # for the terms of one block, in a type that may be narrower
    streams: bool  # whether elements are written past the caches


class Block(NamedTuple):
    """Vectors whose lanes all belong to the same results: part of a row, or a few rows' columns."""

    cell: Value  # the first of those results, counted within the tile
    is_first: Value  # whether the task has not met them before
    cursors: Iterable[Cursor]


class ResultTile:
    """Results that are adjacent along the last kept axis, with a task's share of their elements."""

    def __init__(self, loops: Loops, corner: Cursor, counts: Sequence[Int], width: Int) -> None:
        self.k, self.loops, self.width = corner.k, loops, width
        self._corner, self._reduced_counts = corner, counts[loops.column + 1 :]
        self._height, self._row_axis = counts[-1], len(counts) - 1

    @classmethod
    def each(cls, k: Kernel, loops: Loops, task: Int, *formulas: object) -> Iterator[ResultTile]:
        """Loops over the tiles of a task. Tasks count through the reduced axes first.

        The tiles' cursors can read and write every view in the formulas.
        """
        origin: list[Int] = []
        counts: list[Int] = []
        for size, step in zip(loops.sizes[::-1], loops.steps[::-1], strict=True):
            pieces = ceil_div(size, step)
            origin.insert(0, task % pieces * step)
            counts.insert(0, minimum(size - origin[0], step))
            task = task // pieces
        column = loops.column
        first = Cursor.origin(k, column, loops.lanes, formulas).moved(0, *origin)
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

    def results(self) -> Iterator[tuple[Value, Cursor]]:
        """Loops over the results, a group at a time, and gives the number of its first too."""
        group = replace(self._corner, lanes=self.loops.group, leads={}, streams=False)
        for cell, count in self.k.strips(self.width, group.lanes):
            yield cell, replace(group.moved(group.axis, cell), count=count)

    def blocks(self, band: Band | None = None) -> Iterator[Block]:
        """Loops over the elements, nearly in memory order."""
        with self.k.loops(*self._reduced_counts[:-1]) as outer:
            corner = self._corner.moved(self.loops.column + 1, *outer)
            is_first = sum(outer[1:], outer[0]) < 1
            if self.loops.by_rows:
                yield from self._rows(corner, is_first)
            elif self.loops.interleaved_rows:
                yield from self._interleaved(corner, is_first, self.loops.interleaved_rows)
            else:
                yield from self._columns(corner, is_first, band)

    def _rows(self, corner: Cursor, is_first: Value) -> Iterator[Block]:
        lane_numbers = self.k.vector(range(corner.lanes), I64)
        corner = replace(corner, axis=self._row_axis).skewed(lane_numbers)
        with self.k.loop(self.width) as cell:
            row = corner.moved(self.loops.column, cell)
            if self.loops.has_short_rows:
                yield Block(cell, is_first, [replace(row, count=self._height)])
                return
            with self.k.loop(0, self._height, self.loops.segment) as start:
                length = minimum(self._height - start, self.loops.segment)
                cursors = (cursor for _, cursor in _cover(row.moved(self._row_axis, start), length))
                yield Block(cell, is_first & (start < 1), cursors)

    def _interleaved(self, corner: Cursor, is_first: Value, length: int) -> Iterator[Block]:
        for cell, cursor in _cover(corner.skewed(self.k.integer(0)), self.width):
            yield Block(cell, is_first, columns_of_rows(cursor, self._row_axis, length))

    def _columns(self, corner: Cursor, is_first: Value, band: Band | None) -> Iterator[Block]:
        """A band of wide rows at a time, or just one, from left to right.

        The narrow rows that are left over come last, as one shorter row.
        """
        k, loops = self.k, self.loops
        rest, pitch = self._height % loops.replicas, loops.replicas * (band.rows if band else 1)
        whole = self._height - rest
        bands = ceil_div(whole, pitch)
        with k.loop(bands + minimum(rest, 1)) as number:
            is_rest = number >= bands
            top = select(is_rest, whole, number * pitch)
            rows = select(is_rest, rest, minimum(whole - top, pitch))
            width = minimum(rows, loops.replicas) * self.width
            for cell, cursor in _cover(corner.moved(self._row_axis, top), width):
                first = cursor.skewed((loops.replica_of + cell).load(cursor.lanes))
                cursors = self._down(first, cell, rows, band) if band else [first]
                yield Block(cell, is_first & (number < 1), cursors)

    def _down(self, first: Cursor, cell: Value, rows: Int, band: Band) -> Iterator[Cursor]:
        loops = self.loops
        width = loops.replicas * self.width

        def leading(columns: Int, rows: Int) -> Cursor:
            between = [0] * (self._row_axis - loops.column - 1)
            return first.leading([*[0] * loops.column, columns, *between, rows])

        if not band.is_one_run:  # what lies past a row's end is at its start in the next band
            wraps = (cell + band.lead >= width).cast(I64)
            first = leading(band.lead - wraps * width, wraps * (band.rows * loops.replicas))
        lead = self.k.variable(band.rows * (width + cell) - cell + band.lead)
        with self.k.loop(0, rows, loops.replicas) as row:
            yield (leading(lead.value, 0) if band.is_one_run else first).moved(self._row_axis, row)
            lead.value += first.lanes - width


def _cover(first: Cursor, total: Int) -> Iterator[tuple[Value, Cursor]]:
    """Like `Kernel.strips`, but the tail is always apart: masks over several registers are dear."""
    k, tail = first.k, total % first.lanes
    whole = k.integer(total - tail)
    with k.loop(0, whole, first.lanes) as start:
        yield start, first.moved(first.axis, start)
    with k.when(tail > 0):
        yield whole, replace(first.moved(first.axis, whole), count=tail)
