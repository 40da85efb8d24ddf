"""Samples x and dy, to tell whether Winograd's method is worth trying on the weights' gradient.

It is not where whole numbers call for exact sums or the data is about denormal, which the check of
the results would not notice. Nor is it where that check would fail most weights, because their sums
are not finite, have hardly any terms, or are dwarfed by values that the other factor masks out.
"""

from __future__ import annotations

from math import inf

import numpy as np

from tilewright.cpu.gemm.accuracy import least_magnitude
from tilewright.cpu.ops.convolution.problem import C, Problem
from tilewright.cpu.ops.convolution.winograd.second_look import MiddleTap
from tilewright.cpu.threading.program import Program
from tilewright.kernels.grids import Box, Grid
from tilewright.language.kernel import Kernel
from tilewright.language.maths import is_whole
from tilewright.language.memory import Pointer
from tilewright.language.module import F64, I64, DType
from tilewright.language.values import Number, Value, maximum, minimum, select

_SAMPLES = 256
_MOST_NOT_FINITE = _SAMPLES // 32
_LEAST_TERMS = 4  # that are not zero, in the mean sum of one split
_MOST_MASKED = 1e3  # one factor's largest value times the other's mean, over the mean product
_STEPS = np.sqrt([2, 3, 5])  # irrational, so that the samples follow no pattern of the data


def plan_probe(program: Program, problem: Problem, splits: int) -> Pointer:
    """Add the step that samples. It sets the word that this returns to 1, or else to 0."""
    p, middle = problem, MiddleTap(problem)
    counts = middle.pixels, p.groups * p.inputs, p.groups * p.outputs
    picks = (np.outer(range(_SAMPLES), _STEPS) % 1 * counts).astype(np.int64)
    names = p.source, p.target
    offsets = middle.offsets(picks[:, 0]) + picks[:, 1:] * [p.strides[name][C] for name in names]
    arrays, is_promising = tuple(map(program.array, names)), program.shared(I64, 1)
    terms = p.target_pixels / splits
    program.step(_emit, Grid.each(1), arrays, program.table(offsets), p.dtype, terms, is_promising)
    return is_promising


class _Survey:
    """What has been seen of one factor."""

    def __init__(self, k: Kernel) -> None:
        self.nonzero, self.fractions, self.not_finite, self.largest, self.total = (
            k.variable(k.constant(0, F64)) for _ in range(5)
        )

    def add(self, size: Value) -> Value:
        """Returns the same magnitude, or 0 if it is not finite."""
        self.not_finite.value += (~(size < inf)).cast(F64)
        size = select(size < inf, size, 0)
        self.nonzero.value += (size > 0).cast(F64)
        self.fractions.value += (~is_whole(size)).cast(F64)
        self.largest.value = maximum(self.largest.value, size)
        self.total.value += size
        return size


def _emit(
    k: Kernel,
    box: Box,
    arrays: tuple[Pointer, ...],
    offsets: Pointer,
    dtype: DType,
    terms: Number,
    is_promising: Pointer,
) -> None:
    k.is_hot = False
    x, dy, products = _Survey(k), _Survey(k), k.variable(k.constant(0, F64))
    with k.loop(0, 2 * _SAMPLES, 2) as i:
        a, b = (abs((arrays[n] + offsets[i + n]).read(dtype, 1)).cast(F64) for n in range(2))
        products.value += x.add(a) * dy.add(b)
    unmasked = maximum(x.largest.value * dy.total.value, dy.largest.value * x.total.value)
    is_promising[0] = (
        (x.fractions.value + dy.fractions.value > 0)
        & (minimum(x.largest.value, dy.largest.value) > least_magnitude(dtype))
        & (x.not_finite.value + dy.not_finite.value <= _MOST_NOT_FINITE)
        & (x.nonzero.value * dy.nonzero.value * terms >= _LEAST_TERMS * _SAMPLES**2)
        & (unmasked <= _MOST_MASKED * products.value)
    ).cast(I64)
