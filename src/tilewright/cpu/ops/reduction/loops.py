"""The loops over one box's results and elements."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.cpu.ops.reduction.cursor import Cursor
from tilewright.cpu.ops.reduction.interleaved import columns_of_rows
from tilewright.kernels.grids import Box
from tilewright.kernels.views import View
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.module import I64
from tilewright.language.values import Int, Value, ceil_div, minimum, select

SHORT_BLOCK = 48  # terms, whose sum in float32 is within 2e-6 even at worst
LONG_BLOCK = 1024  # terms of any other type


class Band(NamedTuple):
    """Wide rows that are reduced together, so that each update of a state takes in several."""

    rows: Int
    # Whether the next band is prefetched from end to end. Memory serves that faster than rows side
    # by side, but the whole band must then wait in the first cache.
    is_one_run: bool
    # The prefetch distance in elements: past the band's end if it is one run, else along each row.
    lead: Int


class Schedule(NamedTuple):
    """How a task walks its box, whose kept axes come first."""

    column: int  # the number of the last kept axis
    by_rows: bool  # whether vectors lie along the last reduced axis, or else the last kept one
    has_short_rows: bool  # whether such a row fits in one vector
    has_long_rows: bool  # whether it may need several blocks
    interleaved_rows: int | None  # the length of rows that are shuffled into columns
    lanes: int  # in a vector of elements; several registers hide the latency of a sum
    group: int  # the lanes in a vector of results
    tile: int  # how many adjacent results are worked on at once
    replicas: int  # how many narrow rows are read as one wide row

    @property
    def wide_row(self) -> int:
        """The number of elements in a wide row of a whole tile."""
        return self.tile * self.replicas


class Loops(NamedTuple):
    """A schedule with what follows from the caches and the formulas."""

    schedule: Schedule
    replica_of: Pointer  # for each column of a wide row, which of its narrow rows that is in
    band: Band
    segment: Int  # the most elements of a long row in one block
    ahead: tuple[Int, ...]  # the prefetch distance along each axis
    streams: bool  # whether elements are written past the caches


class Block(NamedTuple):
    """Vectors whose lanes all belong to the same results: part of a row, or a few rows' columns."""

    slot: Value  # the first of those results, counted within the tile
    is_first: Value  # whether the task has not met them before
    cursors: Iterable[Cursor]


class ResultTile:
    """Results that are adjacent along the last kept axis, with a box's share of their elements."""

    def __init__(self, loops: Loops, corner: Cursor, counts: Sequence[Int], width: Int) -> None:
        self.k, self.loops, self.schedule, self.width = corner.k, loops, loops.schedule, width
        self._corner, self._reduced_counts = corner, counts[self.schedule.column + 1 :]
        self._height, self._row_axis = counts[-1], len(counts) - 1

    @classmethod
    def each(cls, k: Kernel, loops: Loops, box: Box, *formulas: object) -> Iterator[ResultTile]:
        """Loops over the tiles of a box.

        The tiles' cursors can read and write every view in the formulas.
        """
        (origin, counts), schedule, column = box, loops.schedule, loops.schedule.column
        first = Cursor.origin(k, column, schedule.lanes, formulas).moved(0, *origin)
        first = replace(first, streams=loops.streams).prefetching(loops.ahead)
        with k.loops(*counts[:column]) as outer, k.loop(0, counts[column], schedule.tile) as start:
            width = minimum(counts[column] - start, schedule.tile)
            yield cls(loops, first.moved(0, *outer, start).as_corner(), counts, width)
        if loops.streams:
            k.end_streams()

    @property
    def replicas(self) -> Int:
        """The number of slots that each result has, where vectors lie along a kept axis."""
        return minimum(self.schedule.replicas, self._height)

    def run_in(self, view: View) -> tuple[Pointer, Int]:
        """The start and the length of the tile's elements, in a view whose rows lie end to end."""
        return self._corner.places[view], self.width * self._height

    def results(self) -> Iterator[tuple[Value, Cursor]]:
        """Loops over the results, a group at a time, and gives the number of its first too."""
        group = replace(self._corner, lanes=self.schedule.group, prefetches={}, streams=False)
        for slot, count in self.k.strips(self.width, group.lanes):
            yield slot, replace(group.moved(group.axis, slot), count=count)

    def blocks(self, band: Band | None = None) -> Iterator[Block]:
        """Loops over the elements, nearly in memory order."""
        with self.k.loops(*self._reduced_counts[:-1]) as outer:
            corner = self._corner.moved(self.schedule.column + 1, *outer)
            is_first = sum(outer[1:], outer[0]) < 1
            if self.schedule.by_rows:
                yield from self._rows(corner, is_first)
            elif self.schedule.interleaved_rows:
                yield from self._interleaved(corner, is_first, self.schedule.interleaved_rows)
            else:
                yield from self._columns(corner, is_first, band)

    def _rows(self, corner: Cursor, is_first: Value) -> Iterator[Block]:
        lane_numbers = self.k.vector(range(corner.lanes), I64)
        corner = replace(corner, axis=self._row_axis).skewed(lane_numbers)
        with self.k.loop(self.width) as slot:
            row = corner.moved(self.schedule.column, slot)
            if self.schedule.has_short_rows:
                yield Block(slot, is_first, [replace(row, count=self._height)])
                return
            if not self.schedule.has_long_rows:
                yield Block(slot, is_first, (cursor for _, cursor in _cover(row, self._height)))
                return
            with self.k.loop(0, self._height, self.loops.segment) as start:
                length = minimum(self._height - start, self.loops.segment)
                cursors = (cursor for _, cursor in _cover(row.moved(self._row_axis, start), length))
                yield Block(slot, is_first & (start < 1), cursors)

    def _interleaved(self, corner: Cursor, is_first: Value, length: int) -> Iterator[Block]:
        for slot, cursor in _cover(corner.skewed(self.k.integer(0)), self.width):
            yield Block(slot, is_first, columns_of_rows(cursor, self._row_axis, length))

    def _columns(self, corner: Cursor, is_first: Value, band: Band | None) -> Iterator[Block]:
        """Loops over a band of wide rows at a time, or just one row, from left to right.

        The narrow rows that are left over come last, as one shorter row.
        """
        k, schedule = self.k, self.schedule
        rest, pitch = (
            self._height % schedule.replicas,
            schedule.replicas * (band.rows if band else 1),
        )
        whole = self._height - rest
        bands = ceil_div(whole, pitch)
        with k.loop(bands + minimum(rest, 1)) as number:
            is_rest = number >= bands
            top = select(is_rest, whole, number * pitch)
            rows = select(is_rest, rest, minimum(whole - top, pitch))
            width = minimum(rows, schedule.replicas) * self.width
            for slot, cursor in _cover(corner.moved(self._row_axis, top), width):
                first = cursor.skewed((self.loops.replica_of + slot).load(cursor.lanes))
                cursors = self._down(first, slot, rows, band) if band else [first]
                yield Block(slot, is_first & (number < 1), cursors)

    def _down(self, first: Cursor, slot: Value, rows: Int, band: Band) -> Iterator[Cursor]:
        schedule = self.schedule
        width = schedule.replicas * self.width

        def prefetching(columns: Int, rows: Int) -> Cursor:
            between = [0] * (self._row_axis - schedule.column - 1)
            return first.prefetching([*[0] * schedule.column, columns, *between, rows])

        if not band.is_one_run:  # what lies past a row's end is at its start in the next band
            wraps = (slot + band.lead >= width).cast(I64)
            first = prefetching(band.lead - wraps * width, wraps * (band.rows * schedule.replicas))
        lead = self.k.variable(band.rows * (width + slot) - slot + band.lead)
        with self.k.loop(0, rows, schedule.replicas) as row:
            yield (prefetching(lead.value, 0) if band.is_one_run else first).moved(
                self._row_axis, row
            )
            lead.value += first.lanes - width


def _cover(first: Cursor, total: Int) -> Iterator[tuple[Value, Cursor]]:
    """Like `Kernel.strips`, but only the tail has a mask: masks over several registers are slow."""
    k, tail = first.k, total % first.lanes
    whole = k.integer(total - tail)
    with k.loop(0, whole, first.lanes) as start:
        yield start, first.moved(first.axis, start)
    with k.when(tail > 0):
        yield whole, replace(first.moved(first.axis, whole), count=tail)
