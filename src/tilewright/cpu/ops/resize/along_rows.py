"""The pass along the fastest axis: each vector of its result picks its taps' lanes by a table.

A vector is the sum of some steps. A step loads a window of the row, one or two registers wide, and
permutes it once for each of a few terms. Where taps lie too far apart for that, a step is a gather.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from tilewright.cpu.machine import rates
from tilewright.cpu.ops.resize.elements import write
from tilewright.cpu.threading.program import Program
from tilewright.kernels.grids import Box
from tilewright.kernels.resize import TAPS_AT_A_TIME, Taps
from tilewright.kernels.views import View, dot
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel, Variable, nested
from tilewright.language.lanes import gather, permute, permuted_vectors
from tilewright.language.memory import Pointer
from tilewright.language.module import BYTE, I32, DType
from tilewright.language.target import Target
from tilewright.language.values import Int, Value, ceil_div, fma, minimum, select
from tilewright.operations.intake import Array
from tilewright.runtime.arrays import CACHE_LINE

_WIDEST_GATHER = 1 << 29  # its offsets are int32
_TERMS = (1, 2, 3, 4)
_SAMPLED_VECTORS = 48  # enough to tell which shape of step suits a row


class Step(NamedTuple):
    """The shape of every step of a pass."""

    registers: int  # in a window; 0 for a gather
    terms: int

    def cycles(self, lanes: int, blended: int = 1) -> float:
        """The cycles for one row, whose elements are the sums of so many rows of the source."""
        if not self.registers:
            return blended * lanes * 3 * rates.LOAD
        loads = blended * self.registers * rates.SPLIT_LOAD + (blended > 1) * blended * rates.LOAD
        return 0.5 + rates.overlapped(loads, self.terms)


def most_rows(target: Target) -> int:
    """The rows that share each load of the tables. Their sums take a quarter of the registers."""
    return target.registers // 4


def _rounds(taps: Taps, lanes: int, width: int, terms: int) -> Iterator[tuple[Array, Array, Array]]:
    """The first step of every vector, then the second, and so on.

    A window starts at its vector's least source that is left, and each lane takes its next taps
    there. Yields the vectors, their windows' starts, and taps as [vector, term, lane], or else -1.
    """
    size, starts = taps.shape[0], taps.starts
    targets = np.minimum(np.arange(0, size, lanes), size - lanes)[:, None] + np.arange(lanes)
    vectors, nexts, stops = np.arange(len(targets)), starts[targets], starts[targets + 1]
    while (has_more := (nexts < stops).any(1)).any():
        vectors, nexts, stops = vectors[has_more], nexts[has_more], stops[has_more]
        chosen = nexts[:, None] + np.arange(terms)[:, None]
        is_left = chosen < stops[:, None]
        sources = np.where(is_left, taps.sources.take(chosen, mode="clip"), taps.shape[1])
        bases = sources.min((1, 2))
        is_taken = is_left & (sources < bases[:, None, None] + width)
        nexts += is_taken.sum(1)
        yield vectors, bases, np.where(is_taken, chosen, -1)


def best_step(taps: Taps, lanes: int, target: Target, dtype: DType) -> tuple[Step, float]:
    """The quickest shape of step, and the number of steps for each vector of the result."""
    taps = taps.part(0, min(taps.shape[0], _SAMPLED_VECTORS * lanes))
    most, vectors = int(taps.counts.max()), ceil_div(taps.shape[0], lanes)
    best = Step(0, 1), float(most)
    for step in map(Step._make, product(range(1, permuted_vectors(target) + 1), _TERMS[:most])):
        count, limit = 0.0, best[1] * best[0].cycles(lanes) / step.cycles(lanes)
        for served, _, _ in _rounds(taps, lanes, step.registers * target.lanes(dtype), step.terms):
            if (count := count + len(served) / vectors) >= limit:
                break
        else:
            best = step, count
    return best


def _steps(
    taps: Taps, lanes: int, width: int, terms: int
) -> Iterator[tuple[Array, Array, Array, Array]]:
    """The steps of a row in order, some at a time.

    Yields the number of each vector's steps, their windows' starts, and picks and weights as
    [step, term, lane]. Windows stay inside a row that is long enough for one.
    """
    size, length = taps.shape
    span = lanes * ceil_div(TAPS_AT_A_TIME * size, lanes * max(len(taps.weights), size))
    for first in range(0, size, span):
        part = taps.part(min(first, size - lanes), min(first + span, size))
        none = np.zeros(0, int), np.zeros(0, int), np.zeros((0, terms, lanes), int)
        vectors, bases, chosen = map(
            np.concatenate, zip(none, *_rounds(part, lanes, width, terms), strict=True)
        )
        order = np.argsort(vectors, kind="stable")
        bases, chosen = bases[order], chosen[order]
        if width < _WIDEST_GATHER:
            bases = bases.clip(max=max(0, length - width))
        picks = np.where(chosen < 0, -1, part.sources[chosen] - bases[:, None, None])
        weights = np.where(chosen < 0, 0, part.weights[chosen])
        yield np.bincount(vectors, minlength=ceil_div(part.shape[0], lanes)), bases, picks, weights


def _numbered(patterns: Array, known: dict[bytes, int]) -> list[int]:
    """The number of each pattern among those that are known, which new ones join."""
    size = prod(patterns.shape[1:]) * patterns.itemsize
    keys = np.frombuffer(patterns.tobytes(), f"V{size}").tolist()
    return [known.setdefault(key, len(known)) for key in keys]


class Tables(NamedTuple):
    """Steps share their patterns, which under a simple ratio then stay in the first cache."""

    starts: Pointer  # the first step of each vector
    steps: Pointer  # for each, where its window starts in the row, and its two patterns
    picks: Pointer  # [pattern, term, pick], -1 for a lane with no tap
    weights: Pointer | None  # [pattern, term, lane]; None where elements are only copied
    step: Step
    width: int  # the picks in a term
    length: int  # the steps in a row

    @classmethod
    def of(cls, program: Program, taps: Taps, step: Step, lanes: int, dtype: DType) -> Tables:
        register = program.target.lanes(dtype)
        words = dtype.itemsize // I32.itemsize if step.registers else 1  # picks for each lane
        window, unused = step.registers * register or _WIDEST_GATHER, (0, register - lanes)
        counts, steps, all_picks, all_weights = (
            [np.zeros(1, int)],
            [],
            dict[bytes, int](),
            dict[bytes, int](),
        )
        for count, bases, picks, weights in _steps(taps, lanes, window, step.terms):
            picks = np.pad(picks, [(0, 0), (0, 0), unused], constant_values=-1)[..., None]
            picks = np.where(picks < 0, -1, picks * words + np.arange(words)).astype(I32)
            weights = np.pad(weights, [(0, 0), (0, 0), unused]).astype(dtype)
            counts.append(count)
            steps.append(
                np.column_stack(
                    [bases, _numbered(picks, all_picks), _numbered(weights, all_weights)]
                )
            )
        return cls(
            program.table(np.concatenate(counts).cumsum()),
            program.table(np.concatenate(steps)),
            program.constants(np.frombuffer(b"".join(all_picks), I32), I32),
            program.constants(np.frombuffer(b"".join(all_weights), dtype), dtype)
            if dtype.kind == "f"
            else None,
            Step(*map(Fixed, step)),
            Fixed(register * words),
            sum(map(len, steps)),
        )

    def term(self, k: Kernel, step: Value, number: int) -> tuple[Value, Value | None]:
        """The picks and the weights of one term of a step."""
        first, second = (self.steps[3 * step + i] * self.step.terms + number for i in (1, 2))
        picks = (self.picks + first * self.width).load(self.width)
        if self.weights is None:
            return picks, None
        lanes = k.lanes(self.weights.dtype)
        return picks, (self.weights + second * lanes).load(lanes)


class Blend(NamedTuple):
    """The taps of the axis outside the rows, where the pass applies them to each window it loads.

    That saves a pass through scratch, and reads nothing but the windows.
    """

    offsets: Pointer  # [row, tap], in the source
    weights: Pointer | None  # likewise; None where each row is a copy of one
    taps: int
    has_gaps: bool  # rows with no taps, whose weights are 0

    @classmethod
    def of(cls, program: Program, taps: Taps, pitch: int, dtype: DType) -> Blend:
        sources, weights = taps.padded()
        copies = sources.shape[1] == 1 and (weights == 1).all()
        beyond = [(0, most_rows(program.target)), (0, 0)]  # for prefetching
        return cls(
            program.table(np.pad(sources * pitch, beyond, "edge")),
            None if copies else program.constants(weights, dtype),
            Fixed(sources.shape[1]),
            not taps.counts.all(),
        )


class _Row(NamedTuple):
    start: Pointer
    weight: Pointer | None = None
    ahead: Pointer | None = None  # the row to prefetch in


class Stream(NamedTuple):
    """Prefetches that go through a dense array in order, while a pass goes along several rows."""

    ahead: Int  # the elements from the start of a group's first row to the first prefetch
    pace: Int  # the bytes for each step

    def emit(self, k: Kernel, row: Pointer, step: Value) -> None:
        start = (row + self.ahead).cast(BYTE) + step * self.pace
        with k.loop(0, self.pace, CACHE_LINE) as offset:
            (start + offset).prefetch()


class AlongRows(NamedTuple):
    """The source is scratch, unless its rows have adjacent elements and hold a whole window."""

    source: View
    target: View
    tables: Tables
    blend: Blend | None
    outer: int  # the number of axes outside the rows; those between are one run of rows
    rows: int  # in a group; no run has fewer
    lanes: int  # of a vector of the result; no row is shorter
    dtype: DType
    ahead: Int | None  # how many elements past each window to prefetch
    streams: tuple[Stream | None, ...]  # through the source, and through the target

    def emit(self, k: Kernel, box: Box) -> None:
        planes, run = box.split(self.outer)
        height, left, right = prod(run.extent[:-1]), run.start[-1], run.start[-1] + run.extent[-1]
        loops = (k.loop(start, start + extent) for start, extent in zip(*planes, strict=True))
        pitch, stride = self.target.strides[-2:]
        with nested(loops) as index, k.loop(0, height, self.rows) as row:
            top = minimum(row, height - self.rows)  # the last group overlaps the one before
            source, target = (view.at(*index) for view in (self.source, self.target))
            rows = [self._source_rows(source, run, top + i) for i in range(self.rows)]
            target += dot(run.start[:-1], self.target.strides[self.outer :]) + top * pitch
            with k.loop(left, right, self.lanes) as start:
                place = target + minimum(start, right - self.lanes) * stride
                for total in self._sums(k, rows, target, start // self.lanes):
                    write(place, total.shuffle(range(self.lanes)), stride)
                    place += pitch

    def _source_rows(self, plane: Pointer, run: Box, number: Value) -> list[_Row]:
        """The rows of the source that one row of a run is made from."""
        if self.blend is None:
            strides = self.source.strides[self.outer :]
            start = plane + dot(run.start[:-1], strides) + number * strides[-2]
            return [_Row(start, ahead=None if self.ahead is None else start + self.ahead)]
        offsets, weights, count, _ = self.blend
        return [
            _Row(
                plane + offsets[tap],
                weights and weights + tap,
                None if self.ahead is None else plane + offsets[tap + self.rows * count],
            )
            for tap in ((run.start[0] + number) * count + rank for rank in range(count))
        ]

    def _sums(
        self, k: Kernel, group: Sequence[Sequence[_Row]], target: Pointer, vector: Value
    ) -> list[Value]:
        """One vector of each row of a group."""
        tables, lanes = self.tables, k.lanes(self.dtype)
        sums = [Variable(k.zeros(self.dtype)) for _ in group]
        with k.loop(tables.starts[vector], tables.starts[vector + 1]) as step:
            base = tables.steps[3 * step]
            terms = [tables.term(k, step, number) for number in range(tables.step.terms)]
            for stream, row in zip(self.streams, (group[0][0].start, target), strict=True):
                if stream:
                    stream.emit(k, row, step)
            for total, rows in zip(sums, group, strict=True):
                columns = (base + i * lanes for i in range(tables.step.registers))
                window = [self._read(k, rows, column) for column in columns]
                for picks, weights in terms:
                    picked = permute(window, picks) if window else self._read(k, rows, base, picks)
                    if weights is None:  # a copied lane has one tap, and the others give 0
                        total.value |= picked
                    else:
                        total.value = fma(picked, weights, total.value)
        return [total.value for total in sums]

    def _read(
        self, k: Kernel, rows: Sequence[_Row], column: Value, picks: Value | None = None
    ) -> Value:
        """A register of the rows' weighted sum from a column on, or the elements at some picks."""
        total = None
        for start, weight, ahead in rows:
            place = start + column
            stored = place.load(k.lanes(self.dtype)) if picks is None else gather(place, picks)
            value = place.decode(stored, self.dtype)
            if weight is not None:
                value = value * weight[0] if total is None else fma(value, weight[0], total)
            total = value
            if ahead is not None:
                (ahead + column).prefetch()
        assert total is not None
        if weight is not None and self.blend and self.blend.has_gaps:  # 0 times a NaN is not 0
            return select(weight[0].broadcast(total.lanes).equals(0), 0, total)
        return total
