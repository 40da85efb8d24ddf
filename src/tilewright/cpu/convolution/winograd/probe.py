"""Samples x and dy, to tell whether Winograd's method is worth trying on the weights' gradient.

It is not where whole numbers call for exact sums or the data is about denormal, which the check of
the results would not notice. Nor is it where that check would fail most weights, because their sums
are not finite or have hardly any terms.
"""

from __future__ import annotations

from math import inf
from typing import NamedTuple

import numpy as np

from tilewright.cpu.accuracy import least_magnitude
from tilewright.cpu.convolution.problem import Problem
from tilewright.cpu.program import Program
from tilewright.language.kernel import Kernel
from tilewright.language.maths import is_whole
from tilewright.language.memory import Pointer
from tilewright.language.module import F64, I64, DType
from tilewright.language.values import Number, Value, maximum

_SAMPLES = 256
_MOST_NOT_FINITE = _SAMPLES // 32
_LEAST_TERMS = 4  # that are not zero, in the mean sum of one split
_STEPS = np.sqrt([2, 3, 5, 7, 11])  # irrational, so that the samples follow no pattern of the data


def plan_probe(program: Program, problem: Problem, splits: int) -> Pointer:
    """Add the step that samples. It sets the word that this returns to 1, or else to 0."""
    arrays = tuple(_Sampled.of(program, problem, n) for n in (problem.source, problem.target))
    is_promising = program.shared(I64, 1)
    program.step(_emit, 1, arrays, problem.dtype, problem.target_pixels / splits, is_promising)
    return is_promising


class _Counts(NamedTuple):
    nonzero: Value
    fractions: Value
    not_finite: Value
    largest: Value


class _Sampled(NamedTuple):
    array: Pointer
    offsets: Pointer

    @classmethod
    def of(cls, program: Program, problem: Problem, name: str) -> _Sampled:
        spec = problem.operation.inputs[name]
        shares = np.outer(range(_SAMPLES), _STEPS[: spec.ndim]) % 1
        offsets = (shares * spec.shape).astype(np.int64) @ np.array(spec.steps, np.int64)
        return cls(program.array(name), program.table(offsets))

    def survey(self, k: Kernel, dtype: DType) -> _Counts:
        counts, largest = [k.variable(0) for _ in range(3)], k.variable(k.constant(0, dtype))
        with k.loop(_SAMPLES) as i:
            size = abs((self.array + self.offsets[i]).read(dtype, 1))
            for count, holds in zip(
                counts, (size > 0, ~is_whole(size), ~(size < inf)), strict=True
            ):
                count.value += holds.cast(I64)
            largest.value = maximum(largest.value, size)
        return _Counts(*(each.value for each in (*counts, largest)))


def _emit(
    k: Kernel,
    task: Value,
    arrays: tuple[_Sampled, ...],
    dtype: DType,
    terms: Number,
    is_promising: Pointer,
) -> None:
    k.is_hot = False
    x, dy = (array.survey(k, dtype) for array in arrays)
    nonzero_terms = (x.nonzero * dy.nonzero).cast(F64) * terms / _SAMPLES**2
    is_promising[0] = (
        (x.fractions + dy.fractions > 0)
        & (x.largest > least_magnitude(dtype))
        & (dy.largest > least_magnitude(dtype))
        & (x.not_finite + dy.not_finite <= _MOST_NOT_FINITE)
        & (nonzero_terms >= _LEAST_TERMS)
    ).cast(I64)
