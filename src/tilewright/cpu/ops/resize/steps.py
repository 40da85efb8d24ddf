"""The tables by which a vector picks its taps from a row.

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
from tilewright.cpu.threading.program import Program
from tilewright.kernels.resize import TAPS_AT_A_TIME, Taps
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel
from tilewright.language.lanes import permuted_vectors
from tilewright.language.memory import Pointer
from tilewright.language.module import I32, DType
from tilewright.language.target import Target
from tilewright.language.values import Value, ceil_div
from tilewright.operations.intake import Array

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
        found = zip(none, *_rounds(part, lanes, width, terms), strict=True)
        vectors, bases, chosen = map(np.concatenate, found)
        order = np.argsort(vectors, kind="stable")
        bases, chosen = bases[order], chosen[order]
        if width < _WIDEST_GATHER:
            bases = bases.clip(max=max(0, length - width))
        picks = np.where(chosen < 0, -1, part.sources[chosen] - bases[:, None, None])
        weights = np.where(chosen < 0, 0, part.weights[chosen])
        yield np.bincount(vectors, minlength=ceil_div(part.shape[0], lanes)), bases, picks, weights


class _Patterns(dict[bytes, int]):
    """The distinct arrays among many, numbered as they come."""

    def numbers(self, arrays: Array) -> list[int]:
        size = prod(arrays.shape[1:]) * arrays.itemsize
        keys = np.frombuffer(arrays.tobytes(), f"V{size}").tolist()
        return [self.setdefault(key, len(self)) for key in keys]

    def table(self, program: Program, dtype: DType) -> Pointer:
        return program.constants(np.frombuffer(b"".join(self), dtype), dtype)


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
        window = step.registers * register or _WIDEST_GATHER
        unused = (0, 0), (0, 0), (0, register - lanes)
        counts, steps, all_picks, all_weights = [np.zeros(1, int)], [], _Patterns(), _Patterns()
        for count, bases, picks, weights in _steps(taps, lanes, window, step.terms):
            picks = np.pad(picks, unused, constant_values=-1)[..., None]
            picks = np.where(picks < 0, -1, picks * words + np.arange(words)).astype(I32)
            weights = np.pad(weights, unused).astype(dtype)
            patterns = all_picks.numbers(picks), all_weights.numbers(weights)
            steps.append(np.array([bases, *patterns], int).T)
            counts.append(count)
        return cls(
            program.table(np.concatenate(counts).cumsum()),
            program.table(np.concatenate(steps)),
            all_picks.table(program, I32),
            all_weights.table(program, dtype) if dtype.kind == "f" else None,
            Step(*map(Fixed, step)),
            Fixed(register * words),
            sum(map(len, steps)),
        )

    def base(self, step: Value) -> Value:
        return self.steps[3 * step]

    def term(self, k: Kernel, step: Value, number: int) -> tuple[Value, Value | None]:
        """The picks and the weights of one term of a step."""
        first, second = (self.steps[3 * step + i] * self.step.terms + number for i in (1, 2))
        picks = (self.picks + first * self.width).load(self.width)
        if self.weights is None:
            return picks, None
        lanes = k.lanes(self.weights.dtype)
        return picks, (self.weights + second * lanes).load(lanes)
