"""The pass along the fastest axis: each vector of its result picks its taps' lanes by a table.

A vector is the sum of some steps. A step loads a window of the row, one or two registers wide, and
permutes it once for each of a few terms. Where taps lie too far apart for that, a step is a gather.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from tilewright.cpu.machine import rates
from tilewright.cpu.ops.resize.elements import write
from tilewright.cpu.threading.program import Program
from tilewright.kernels.grids import Box
from tilewright.kernels.resize import Taps
from tilewright.kernels.views import View
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel, Variable, nested
from tilewright.language.lanes import gather, permute, permuted_vectors
from tilewright.language.memory import Pointer
from tilewright.language.module import I32, DType
from tilewright.language.target import Target
from tilewright.language.values import Int, Value, ceil_div, fma, minimum
from tilewright.operations.intake import Array

_WIDEST_GATHER = 1 << 29  # its offsets are int32
_TERMS = (1, 2, 3, 4)
_SAMPLED_VECTORS = 48  # enough to tell which shape of step suits a row


class Step(NamedTuple):
    """The shape of every step of a pass."""

    registers: int  # in a window; 0 for a gather
    terms: int

    def cycles(self, lanes: int) -> float:
        if not self.registers:
            return lanes * 2 * rates.SPLIT_LOAD
        return 0.5 + rates.overlapped(self.registers * rates.SPLIT_LOAD, self.terms)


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
    """The quickest shape of step, and its cycles for each vector of the result."""
    taps = taps.first(min(taps.shape[0], _SAMPLED_VECTORS * lanes))
    most, vectors = int(taps.counts.max()), ceil_div(taps.shape[0], lanes)
    best = Step(0, 1)
    least = most * best.cycles(lanes)
    for step in map(Step._make, product(range(1, permuted_vectors(target) + 1), _TERMS[:most])):
        cycles = 0.0
        for served, _, _ in _rounds(taps, lanes, step.registers * target.lanes(dtype), step.terms):
            if (cycles := cycles + len(served) / vectors * step.cycles(lanes)) >= least:
                break
        else:
            best, least = step, cycles
    return best, least + rates.COPY


class Tables(NamedTuple):
    starts: Pointer  # the first step of each vector
    steps: Pointer  # for each, where its window starts in the row, and then its pattern
    picks: Pointer  # [pattern, term, pick], -1 for a lane with no tap
    weights: Pointer | None  # [pattern, term, lane]; None where elements are only copied
    step: Step
    width: int  # the picks in a term

    @classmethod
    def of(cls, program: Program, taps: Taps, step: Step, lanes: int, dtype: DType) -> Tables:
        """Windows stay inside a row that is long enough for one."""
        register = program.target.lanes(dtype)
        words = dtype.itemsize // I32.itemsize if step.registers else 1  # picks for each lane
        width = step.registers * register or _WIDEST_GATHER
        none = np.zeros(0, int), np.zeros(0, int), np.zeros((0, step.terms, lanes), int)
        found = zip(none, *_rounds(taps, lanes, width, step.terms), strict=True)
        vectors, bases, chosen = map(np.concatenate, found)
        if step.registers:
            bases = bases.clip(max=max(0, taps.shape[1] - width))
        chosen = np.pad(chosen, [(0, 0), (0, 0), (0, register - lanes)], constant_values=-1)
        firsts = (taps.sources[chosen] - bases[:, None, None])[..., None] * words
        picks = np.where(chosen[..., None] < 0, -1, firsts + np.arange(words)).astype(np.int32)
        weights = np.where(chosen < 0, 0, taps.weights[chosen]).astype(dtype)

        # Under a simple ratio the steps repeat, and their tables then stay in the first cache.
        both = np.hstack(
            [a.reshape(-1, prod(a.shape[1:])).view(np.uint8) for a in (picks, weights)]
        )
        _, kept, patterns = np.unique(both.view(f"V{both.shape[1]}").ravel(), True, True)
        order = np.argsort(vectors, kind="stable")
        starts = np.searchsorted(vectors[order], np.arange(ceil_div(taps.shape[0], lanes) + 1))
        return cls(
            program.table(starts),
            program.table(np.stack([bases, patterns], 1)[order]),
            program.constants(picks[kept], I32),
            program.constants(weights[kept], dtype) if dtype.kind == "f" else None,
            Step(*map(Fixed, step)),
            Fixed(register * words),
        )

    def term(self, k: Kernel, pattern: Value, number: int) -> tuple[Value, Value | None]:
        """The picks and the weights of one term of a step."""
        term = pattern * self.step.terms + number
        picks = (self.picks + term * self.width).load(self.width)
        if self.weights is None:
            return picks, None
        lanes = k.lanes(self.weights.dtype)
        return picks, (self.weights + term * lanes).load(lanes)


class AlongRows(NamedTuple):
    """The source is scratch, unless its rows have adjacent elements and hold a whole window."""

    source: View
    target: View
    tables: Tables
    outer: int  # the number of axes outside the rows; those between are one run of rows
    rows: int  # in a group; no run has fewer
    lanes: int  # of a vector of the result; no row is shorter
    dtype: DType
    ahead: Int | None  # how many elements past each window to prefetch

    def emit(self, k: Kernel, box: Box) -> None:
        planes, run = box.split(self.outer)
        height, left, right = prod(run.extent[:-1]), run.start[-1], run.start[-1] + run.extent[-1]
        loops = (k.loop(start, start + extent) for start, extent in zip(*planes, strict=True))
        pitch, stride = self.target.strides[-2:]
        with nested(loops) as index, k.loop(0, height, self.rows) as row:
            top = minimum(row, height - self.rows)  # the last group overlaps the one before
            source, target = (
                view.at(*index, *run.start[:-1]) + top * view.strides[-2]
                for view in (self.source, self.target)
            )
            with k.loop(left, right, self.lanes) as start:
                place = target + minimum(start, right - self.lanes) * stride
                for total in self._sums(k, source, start // self.lanes):
                    write(place, total.shuffle(range(self.lanes)), stride)
                    place += pitch

    def _sums(self, k: Kernel, source: Pointer, vector: Value) -> list[Value]:
        """One vector of each row of a group."""
        tables = self.tables
        sums = [Variable(k.zeros(self.dtype)) for _ in range(self.rows)]
        with k.loop(tables.starts[vector], tables.starts[vector + 1]) as step:
            row, pattern = source + tables.steps[2 * step], tables.steps[2 * step + 1]
            terms = [tables.term(k, pattern, number) for number in range(tables.step.terms)]
            for total in sums:
                window = self._window(k, row)
                for picks, weights in terms:
                    picked = permute(window, picks) if window else gather(row, picks)
                    if weights is None:  # a copied lane has one tap, and the others give 0
                        total.value |= picked
                    else:
                        total.value = fma(picked, weights, total.value)
                row += self.source.strides[-2]
        return [total.value for total in sums]

    def _window(self, k: Kernel, start: Pointer) -> list[Value]:
        lanes = k.lanes(self.dtype)
        places = [start + i * lanes for i in range(self.tables.step.registers)]
        if self.ahead is not None:
            for place in places:
                (place + self.ahead).prefetch()
        return [place.read(self.dtype, lanes) for place in places]
