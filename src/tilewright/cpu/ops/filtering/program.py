"""Lays out the scratch of a schedule, and adds its kernel to a program."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.cpu.ops.filtering.columns import MOST_VECTORS, Fold, Method, Scan, Weigh
from tilewright.cpu.ops.filtering.kernel import Column, Filter, filter_box
from tilewright.cpu.ops.filtering.problem import Problem, stages_copies
from tilewright.cpu.ops.filtering.reading import Reading
from tilewright.cpu.ops.filtering.results import Finalizer, ListedCounts
from tilewright.cpu.ops.filtering.rows import RADIX, Row, Runs
from tilewright.cpu.ops.filtering.schedule import ROW_SCAN_GROUP, SCAN_GROUP, Schedule
from tilewright.cpu.threading.program import Program
from tilewright.kernels.finalizers import TapCount
from tilewright.kernels.grids import round_up
from tilewright.kernels.reducers import Extreme, Sum
from tilewright.kernels.views import View, changed_in
from tilewright.language.arguments import Fixed
from tilewright.language.memory import LONGEST_SHUFFLED_STRIDE, Pointer
from tilewright.language.module import I32, I64
from tilewright.operations.specs import dense_strides
from tilewright.runtime.arrays import CACHE_LINE


class Formula(NamedTuple):
    """What a filter computes, on the arrays of one program."""

    source: View
    reducer: Sum | Extreme
    finalizer: Finalizer
    item: str = "itself"  # as for a `Filter`
    fill: float = 0  # what padding holds that repeats nothing, as the source stores it
    weights: View | None = None
    offsets: Sequence[int] = ()  # where the weights of each line start


def view_of(program: Program, problem: Problem, name: str, base: Pointer | None = None) -> View:
    """The view of one of the operation's arrays, or of other memory with that name's strides."""
    strides = problem.strides[name]
    return View(base or program.array(name), strides).fixing(len(strides) - 1)


def add_filter(program: Program, schedule: Schedule, formula: Formula) -> None:
    program.step(filter_box, schedule.grid, _Layout(program, schedule, formula).kernel())


class _Layout:
    """Reserves the scratch of each part of the kernel, as it describes that part."""

    def __init__(self, program: Program, schedule: Schedule, formula: Formula) -> None:
        self._program, self._schedule, self._formula = program, schedule, formula
        self._problem = p = schedule.problem
        self._steps = schedule.grid.steps[len(p.planes) :]
        self._slots = schedule.slots(self._steps)
        self._joins_rows = schedule.joins_rows(self._steps)
        self._margins = (0, 0) if stages_copies(p.row) or p.row.up > 1 else p.row.margins
        self._tile = MOST_VECTORS * schedule.lanes
        self._run = RADIX**schedule.row.levels * p.row.dilation * p.unit * schedule.row.scans
        self._fill = program.local(p.dtype, self._tile)
        # A source is read at any stride that is compiled in, and so is its padding.
        dtype, length = formula.source.base.dtype, self._tile * (1 + LONGEST_SHUFFLED_STRIDE)
        stored = program.constants(np.full(length, formula.fill, dtype), dtype)
        self._stored_fill = stored + self._tile

    def kernel(self) -> Filter:
        formula = self._formula
        return Filter(
            source=formula.source,
            fill=self._stored_fill,
            item=formula.item,
            weights=formula.weights,
            columns=tuple(map(self._column, range(len(self._problem.columns)))),
            joins_rows=self._joins_rows,
            row=self._row(),
            finalizer=changed_in(formula.finalizer, self._listing, TapCount),
        )

    def _column(self, i: int) -> Column:
        p, program, slots = self._problem, self._program, self._slots
        line, (name, block, rows, vectors, _) = p.columns[i], self._schedule.columns[i]
        if self._joins_rows and i + 1 < len(p.columns):
            margin, sizes = 0, [*slots[i + 1 : -1], slots[-1] * p.unit]
            stride, longest = self._pitch(math.prod(sizes)), self._pitch(math.prod(sizes[-2:]))
        else:
            margin = round_up(self._margins[0] * p.unit, self._schedule.lanes)
            longest = self._pitch(margin + (slots[-1] + self._margins[1]) * p.unit)
            sizes = [*slots[i + 1 : -1], longest]
            stride = math.prod(sizes)
        method: Method = Fold(Fixed(rows), Fixed(vectors))
        if name == "scan":
            method = Scan(Fixed(SCAN_GROUP), Fixed(vectors), program.local(p.dtype, longest))
        elif name == "weigh":
            method = Weigh(Fixed(rows), Fixed(vectors), self._formula.offsets[i])
        reading = Reading.of(line)
        return Column(
            reading=reading,
            method=method,
            block=block,
            table=program.local(I64, line.positions(self._steps[i]) + rows * line.dilation),
            fill=(self._fill if i else self._stored_fill) if reading.is_filled else None,
            scratch=program.local(p.dtype, rows * stride) + margin,
            strides=(stride, *dense_strides(sizes, range(len(sizes)))[:-1]),
        )

    def _row(self) -> Row:
        p, program = self._problem, self._program
        positions = p.row.positions(self._steps[-1])

        def buffer() -> Pointer:
            return program.local(p.dtype, self._pitch(positions * p.unit))

        levels, scans, terms, _ = self._schedule.row
        scan = Scan(Fixed(ROW_SCAN_GROUP), Fixed(1), program.local(p.dtype, self._run))
        runs = Runs(
            levels=tuple(buffer() for _ in range(levels)),
            scan=(scan, buffer()) if scans else None,
            terms=tuple((Fixed(level), tap) for level, tap in terms),
        )
        return Row(
            reading=Reading.of(p.row),
            unit=Fixed(p.unit) if p.unit <= LONGEST_SHUFFLED_STRIDE else p.unit,
            vectors=Fixed(self._schedule.row_vectors),
            reducer=self._formula.reducer,
            window=runs if terms else self._formula.offsets[-1],
            fill=self._fill,
            repeated=program.local(I64, min(positions, sum(self._margins))),
            spread=buffer() if p.row.up > 1 else None,
            picked=buffer() if p.row.stride > 1 else None,
        )

    def _listing(self, count: TapCount) -> TapCount | ListedCounts:
        p, lanes = self._problem, self._schedule.lanes
        if count.axis < len(p.columns):
            return count
        listed = self._program.local(I32, self._steps[-1] * p.unit + lanes)
        return ListedCounts(count, listed, Fixed(lanes))

    def _pitch(self, elements: int) -> int:
        """The room for a row. Passes go on to the end of their last tile, and a scan of its run.

        It is an odd number of cache lines, so that rows spread over the cache's sets.
        """
        line = CACHE_LINE // self._problem.dtype.itemsize
        return round_up(elements + self._tile + self._run, 2 * line) + line
