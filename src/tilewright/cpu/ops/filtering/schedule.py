"""Chooses the method for each axis and the boxes, and estimates what they cost."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tilewright.cpu.machine import rates
from tilewright.cpu.machine.processor import Machine
from tilewright.cpu.ops.filtering.problem import Problem, most_slots, stages_copies
from tilewright.cpu.ops.filtering.rows import RADIX
from tilewright.cpu.threading.balance import balanced
from tilewright.kernels.grids import Grid, even_step, round_up, runs
from tilewright.kernels.lines import Line
from tilewright.language.memory import LONGEST_SHUFFLED_STRIDE
from tilewright.language.module import F32, F64, I64
from tilewright.language.values import ceil_div
from tilewright.operations.specs import TensorSpec

SCAN_GROUP, ROW_SCAN_GROUP = 4, 8
MOST_CARRIES = 256  # in a sum of float32, so that its error does not grow with the window
_MOST_TERMS = 16
_STREAMED_LOAD = 0.8 * rates.SPLIT_LOAD  # one with nothing but its FMA to wait for
_HALOS_PER_BOX = 4  # so that at most a quarter of an earlier pass is done twice
_MOST_BYTES = 32 << 20  # for each thread; to keep to this, boxes give up that ratio
_LEAST_RUN_BYTES = 2 << 10  # shorter rows stream badly
_TASK_CYCLES = 8 * rates.LEAST_TASK
_MOST_GROWTH, _ALWAYS_AFFORDABLE = 64, 1 << 20  # elements of a thread's scratch, over the arrays'


def for_long_sums(problem: Problem) -> Problem:
    """The problem in a type that suits sums with no weights. A row can do with more levels."""
    is_long = max(line.taps for line in problem.columns) > MOST_CARRIES * SCAN_GROUP
    return problem._replace(dtype=F64) if is_long and problem.dtype == F32 else problem


class ColumnPass(NamedTuple):
    """How one of the slow axes is taken."""

    method: str  # "weigh", "fold" or "scan"
    block: int  # the outputs that are computed together
    rows: int  # of scratch that they take
    vectors: int
    cycles: float  # for each vector of an output


class RowPass(NamedTuple):
    """How the row is taken. With no terms, its taps are weighed."""

    levels: int
    scans: bool
    terms: tuple[tuple[int, int], ...]
    cycles: float


@dataclass(frozen=True)
class Schedule:
    """Only the finest cut into tasks follows the threads, and no sum's order follows that."""

    problem: Problem
    kind: str  # "weighted", "sum" or "extreme"
    source: TensorSpec
    target: TensorSpec
    machine: Machine

    @property
    def lanes(self) -> int:
        return self.machine.target.lanes(self.problem.dtype)

    @property
    def stored_zero(self) -> float:
        """The element of the source that stands for 0."""
        quantization = self.source.quantization
        return quantization.zero_points[0] if quantization else 0

    @property
    def row_vectors(self) -> int:
        """The width of the row's tile. Long chains of FMAs need enough of them side by side."""
        is_long = self.kind == "weighted" and self.problem.row.taps > rates.SUMS_IN_FLIGHT + 1
        return rates.SUMS_IN_FLIGHT if is_long else rates.SUMS_IN_FLIGHT // 2

    @cached_property
    def columns(self) -> list[ColumnPass]:
        reads = [self._reading_cycles, *[rates.LOAD] * len(self.problem.columns)]
        options = map(self._column_passes, self.problem.columns, reads)
        return [min(each, key=lambda option: option.cycles) for each in options]

    @cached_property
    def row(self) -> RowPass:
        return min(self._row_passes(), key=lambda option: option.cycles)

    @cached_property
    def steps(self) -> list[int]:
        """The outputs of a box along each line. Only the first column is free of halos."""
        p = self.problem
        steps = [line.outputs for line in p.lines]
        for most_bytes, halos in (self.machine.caches.l2 / 2, _HALOS_PER_BOX), (_MOST_BYTES, 0.5):
            while self._footprint(steps) > most_bytes:
                room = {i: steps[i] / self._least_step(i, halos) for i in range(1, len(steps))}
                if room[axis := max(room, key=room.__getitem__)] < 2:
                    break
                steps[axis] = round_up(ceil_div(steps[axis], 2), self._granules[axis])
        first, each = p.columns[0], self._box_cycles(steps) / steps[0]
        most = max(_TASK_CYCLES / each, 2 * first.span / first.stride)
        steps[0] = even_step(steps[0], most, self._granules[0])
        return steps

    @cached_property
    def grid(self) -> Grid:
        p = self.problem
        planes = runs(p.planes, max(1, int(_TASK_CYCLES / self._box_cycles(self.steps))))
        space = Grid(tuple(line.outputs for line in p.lines), tuple(self.steps))
        granules = [*[1] * len(p.planes), self._granules[0]]
        for line, granule in zip(p.lines[1:], self._granules[1:], strict=True):
            granules.append(round_up(ceil_div(line.span, line.stride), granule))
        if self.row.scans:  # its blocks start where a box does, and even a max tells -0 by them
            granules.pop()
        return balanced(planes.times(space), self.machine, self.cycles, granules)

    @cached_property
    def cycles(self) -> float:
        p = self.problem
        boxes = (line.outputs / step for line, step in zip(p.lines, self.steps, strict=True))
        work = math.prod(p.planes) * math.prod(boxes) * self._box_cycles(self.steps)
        return work + rates.traffic(self.machine, self.source.nbytes + self.target.nbytes)

    @property
    def obstacle(self) -> str | None:
        """Why the kernel cannot serve the problem, if it cannot."""
        p = self.problem
        most = _MOST_GROWTH * (self.source.size + self.target.size) + _ALWAYS_AFFORDABLE
        longest = max(line.positions(line.outputs) + line.span for line in p.lines) * p.unit
        if longest > most or self._footprint(self.steps) > most * p.dtype.itemsize:
            return "the padding would dwarf the data"
        return None

    @property
    def details(self) -> dict[str, object]:
        row = self.row
        along = f"{len(row.terms)} runs from {row.levels} levels" if row.terms else "weigh"
        methods = [f"{column.method} {column.block} rows" for column in self.columns]
        return {
            "passes": ", ".join([*methods, along + " and a scan" * row.scans]),
            "box": " x ".join(map(str, self.grid.steps)),
        }

    def slots(self, steps: Sequence[int]) -> list[int]:
        return list(map(most_slots, self.problem.lines, steps))

    def joins_rows(self, steps: Sequence[int]) -> bool:
        """Whether boxes of these steps stage whole rows that adjoin in the source."""
        p, row = self.problem, self.problem.row
        *_, between, within = next(iter(p.strides.values()))
        spare = row.positions(row.outputs) - row.size * row.up
        is_whole = steps[-1] == row.outputs and 0 <= row.before <= spare
        adjoin = between == within * row.size * p.unit and not any(map(stages_copies, p.lines[-2:]))
        return len(p.columns) > 1 and is_whole and adjoin

    def _column_passes(self, line: Line, read: float) -> Iterator[ColumnPass]:
        registers, taps = self.machine.target.registers, line.taps
        tallest = 8 if registers >= 32 else 6
        # Strided outputs do not share their rows in step. Each height is a kernel, so some go.
        rows = 1 if line.stride > 1 else tallest if taps >= tallest else min(taps, 5)
        vectors, reads = min((registers - 2) // (rows + 1), 4), (taps + rows - 1) / rows
        if self.kind == "weighted" and taps > 1:
            cycles = rates.overlapped(taps * rates.FMA, reads * read) + rates.COPY
            yield ColumnPass("weigh", rows, rows, vectors, cycles)
            return
        cycles = reads * (read + self._merging_cycles) + rates.COPY
        yield ColumnPass("fold", rows, rows, vectors, cycles)
        if line.stride < taps and 1 in (line.stride, line.dilation):
            block = ceil_div(taps, line.stride)
            cycles = line.stride * (2 * read + 3 * self._merging_cycles + 3 * rates.COPY)
            rows = min(taps, line.outputs * line.stride)
            yield ColumnPass("scan", block, rows, registers // 8, cycles)

    def _row_passes(self) -> Iterator[RowPass]:
        p, taps = self.problem, self.problem.row.taps
        term = max(rates.SPLIT_LOAD, self._merging_cycles)
        if self.kind == "weighted" and taps > 1:
            yield RowPass(0, False, (), taps * _STREAMED_LOAD)
            return
        lengths = [RADIX**level for level in range(taps.bit_length()) if RADIX**level <= taps]
        for levels, run in enumerate(lengths):
            cycles, runs = levels * (RADIX * term + rates.COPY), taps // run
            if runs <= _MOST_TERMS:
                terms = self._cover(lengths[: levels + 1])
                yield RowPass(levels, False, terms, cycles + len(terms) * term)
            is_whole = run * p.row.dilation * p.unit % self.lanes == 0
            is_accurate = self.kind != "sum" or runs <= MOST_CARRIES * ROW_SCAN_GROUP
            if is_whole and is_accurate and runs > ROW_SCAN_GROUP:
                terms = self._cover([*lengths[: levels + 1], runs * run])
                cycles += 3 * self._merging_cycles + 3 * rates.COPY + 4 * rates.NEST / runs
                yield RowPass(levels, True, terms, cycles + len(terms) * term)

    def _cover(self, lengths: Sequence[int]) -> tuple[tuple[int, int], ...]:
        """The level and first tap of the fewest runs that make a window. An extreme's overlap."""
        taps, terms, done = self.problem.row.taps, list[tuple[int, int]](), 0
        for level, length in reversed(list(enumerate(lengths))):
            while done + length <= taps:
                terms.append((level, done))
                done += length
            if self.kind == "extreme" and done < taps:
                return (*terms, (level, taps - length))
        return tuple(terms)

    @property
    def _merging_cycles(self) -> float:
        """The cycles to combine two vectors. Floats are tested for NaN, and keys in parts."""
        is_slow = self.kind == "extreme" and self.problem.dtype in (F32, F64, I64)
        return rates.ALU * (3 if is_slow else 1)

    @property
    def _reading_cycles(self) -> float:
        is_converted = self.source.dtype != self.problem.dtype
        source = next(iter(self.problem.strides.values()))
        return rates.SPLIT_LOAD * self._spread(source[-1]) + 2 * rates.ALU * is_converted

    def _spread(self, stride: int) -> float:
        """By how much a stride slows the access to a vector."""
        return max(abs(stride), 1) if -1 <= stride <= LONGEST_SHUFFLED_STRIDE else 2 * self.lanes

    @cached_property
    def _granules(self) -> list[int]:
        """What the steps are multiples of, so that every cut has the same blocks."""
        p = self.problem
        blocks = (c.block * line.dilation for c, line in zip(self.columns, p.columns, strict=True))
        return [*blocks, self.row_vectors * self.lanes // math.gcd(p.unit, self.lanes)]

    def _least_step(self, axis: int, halos: float) -> float:
        p, line = self.problem, self.problem.lines[axis]
        if line.wraps and not stages_copies(line):  # a smaller box would stage as much
            return line.outputs
        pixel_bytes = p.unit * self.source.dtype.itemsize
        run = _LEAST_RUN_BYTES / pixel_bytes / _HALOS_PER_BOX if line is p.row else 0
        return max(halos * max(line.span, run) / line.stride, self._granules[axis])

    def _footprint(self, steps: Sequence[int]) -> int:
        """The bytes that a task comes back to."""
        p, slots = self.problem, self.slots(steps)
        sizes = [math.prod(slots[i + 1 :]) * p.unit for i in range(len(p.columns))]
        scratch = sum(column.rows * size for column, size in zip(self.columns, sizes, strict=True))
        scratch += (self.row.levels + self.row.scans) * p.row.positions(steps[-1]) * p.unit
        rows = min(p.columns[0].taps + self.columns[0].rows - 1, p.columns[0].size)
        return scratch * p.dtype.itemsize + rows * sizes[0] * self.source.dtype.itemsize

    def _box_cycles(self, steps: Sequence[int]) -> float:
        p, slots, cycles = self.problem, self.slots(steps), 0.0

        def vectors(pixels: int) -> int:
            return ceil_div(pixels * p.unit, self.lanes)

        for i, column in enumerate(self.columns):
            rows = math.prod(steps[: i + 1]) * math.prod(slots[i + 1 : -1])
            each = vectors(slots[-1]) * column.cycles + 2 * rates.NEST / column.block
            if i + 1 < len(p.columns) and self.joins_rows(steps):
                each = slots[-1] * p.unit / self.lanes * column.cycles
            cycles += rows * each
        positions, line = p.row.positions(steps[-1]), p.row
        copied = min(sum(line.margins), positions) * line.repeats_data
        copied += steps[-1] * (line.stride > 1) + slots[-1] * (line.up > 1)
        store = rates.COPY * self._spread(list(p.strides.values())[1][-1]) + 4 * rates.ALU
        each = vectors(positions) * self.row.cycles + vectors(steps[-1]) * store
        each += copied * rates.LOOP * vectors(1) + rates.NEST * (3 + self.row.levels)
        return cycles + math.prod(steps[:-1]) * each
