"""Lays out the scratch of a schedule, and adds its kernel to a program."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.cpu.ops.filtering.columns import MOST_VECTORS, Fold, Method, Scan, Weigh
from tilewright.cpu.ops.filtering.kernel import Column, Filter, filter_box
from tilewright.cpu.ops.filtering.problem import Problem
from tilewright.cpu.ops.filtering.reading import Reading
from tilewright.cpu.ops.filtering.rows import RADIX, CountsAlongRow, Finalizer, Row, Runs
from tilewright.cpu.ops.filtering.schedule import ROW_SCAN_GROUP, SCAN_GROUP, Schedule
from tilewright.cpu.threading.program import Program
from tilewright.kernels.finalizers import TapCount
from tilewright.kernels.grids import round_up
from tilewright.kernels.reducers import Extreme, Sum
from tilewright.kernels.views import View, changed_in, find_in
from tilewright.language.arguments import Fixed
from tilewright.language.memory import LONGEST_SHUFFLED_STRIDE, Pointer
from tilewright.language.module import I32, I64, DType
from tilewright.operations.specs import dense_strides
from tilewright.runtime.arrays import CACHE_LINE


class Formula(NamedTuple):
    """What a filter computes, on the arrays of one program."""

    source: View
    reducer: Sum | Extreme
    finalizer: Finalizer
    item: str = "itself"
    fill: float = 0  # what padding holds that repeats nothing, as the source stores it
    weights: View | None = None
    offsets: Sequence[int] = ()  # where the weights of each line start


def view_of(program: Program, problem: Problem, name: str, base: Pointer | None = None) -> View:
    """The view of one of the operation's arrays, or of other memory with that name's strides."""
    strides = problem.strides[name]
    return View(base or program.array(name), strides).fixing(len(strides) - 1)


def add_filter(program: Program, schedule: Schedule, formula: Formula) -> None:
    p, lanes = schedule.problem, schedule.lanes
    steps = schedule.grid.steps[len(p.planes) :]
    slots, tile = schedule.slots(steps), MOST_VECTORS * lanes
    before, after = (0, 0) if p.row.wraps or p.row.up > 1 else p.row.margins
    # A scan reads on to the end of its last run, and any pass to the end of its last tile.
    run = RADIX**schedule.row.levels * p.row.dilation * p.unit
    slack = tile + run * schedule.row.scans
    margin = round_up(before * p.unit, lanes)
    pitch = _pitch(margin + (slots[-1] + after) * p.unit + slack, p.dtype)
    fill, stored_fill = program.local(p.dtype, tile), _stored_fill(program, formula, tile)
    finalizer, counted = _with_listed_counts(formula.finalizer, len(p.columns))

    joins_rows = schedule.joins_rows(steps)

    def column(i: int) -> Column:
        line, (name, block, rows, vectors, _) = p.columns[i], schedule.columns[i]
        is_dense = joins_rows and i + 1 < len(p.columns)
        sizes = [*slots[i + 1 : -1], slots[-1] * p.unit if is_dense else pitch]
        stride = _pitch(math.prod(sizes) + slack, p.dtype) if is_dense else math.prod(sizes)
        method: Method = Fold(Fixed(rows), Fixed(vectors))
        if name == "scan":
            carry = program.local(p.dtype, math.prod(sizes[-2:]) + slack if is_dense else pitch)
            method = Scan(Fixed(SCAN_GROUP), Fixed(vectors), carry)
        elif name == "weigh":
            method = Weigh(Fixed(rows), Fixed(vectors), formula.offsets[i])
        reading = Reading.of(line)
        return Column(
            reading=reading,
            method=method,
            block=block,
            table=program.local(I64, line.positions(steps[i]) + rows * line.dilation),
            fill=(fill if i else stored_fill) if reading.is_filled else None,
            scratch=program.local(p.dtype, rows * stride) + (0 if is_dense else margin),
            strides=(stride, *dense_strides(sizes, range(len(sizes)))[:-1]),
        )

    levels, scans, terms, _ = schedule.row
    positions = p.row.positions(steps[-1])
    row_pitch = _pitch(positions * p.unit + slack, p.dtype)
    scan = Scan(Fixed(ROW_SCAN_GROUP), Fixed(1), program.local(p.dtype, run)) if scans else None
    runs = Runs(Fixed(levels), scan, tuple((Fixed(level), tap) for level, tap in terms))
    row = Row(
        reading=Reading.of(p.row),
        unit=Fixed(p.unit) if p.unit <= LONGEST_SHUFFLED_STRIDE else p.unit,
        vectors=Fixed(schedule.row_vectors),
        reducer=formula.reducer,
        window=runs if terms else formula.offsets[-1],
        fill=fill,
        repeated=program.local(I64, min(positions, before + after)),
        buffers=program.local(p.dtype, (2 + levels + scans) * row_pitch),
        pitch=row_pitch,
        counted=counted,
        counts=program.local(I32, (steps[-1] * p.unit + 2 * tile) * bool(counted)),
    )
    columns = tuple(map(column, range(len(p.columns))))
    kernel = Filter(
        formula.source,
        stored_fill,
        formula.item,
        formula.weights,
        columns,
        joins_rows,
        row,
        finalizer,
    )
    program.step(filter_box, schedule.grid, kernel)


def _stored_fill(program: Program, formula: Formula, tile: int) -> Pointer:
    """A tile of padding in the source's type, at any stride that is compiled in."""
    dtype = formula.source.base.dtype
    return (
        program.constants(np.full(tile * (1 + LONGEST_SHUFFLED_STRIDE), formula.fill, dtype), dtype)
        + tile
    )


def _with_listed_counts(finalizer: Finalizer, row: int) -> tuple[Finalizer, TapCount | None]:
    """The finalizer with its count of taps along the row taken from a list; and that count."""
    counted = next((count for count in find_in(finalizer, TapCount) if count.axis == row), None)
    return changed_in(
        finalizer, lambda c: CountsAlongRow() if c is counted else c, TapCount
    ), counted


def _pitch(elements: int, dtype: DType) -> int:
    """An odd number of cache lines, so that rows spread over the cache's sets."""
    line = CACHE_LINE // dtype.itemsize
    return round_up(elements, 2 * line) + line
