"""Applies small constant matrices along the axes of a tile of vectors."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations
from math import prod

import numpy as np

from tilewright.kernels.views import View
from tilewright.language.kernel import Kernel
from tilewright.language.module import DType
from tilewright.language.values import Int, Value, fma
from tilewright.operations.intake import Array
from tilewright.operations.specs import dense_strides


def combine(matrix: Array, values: Sequence[Value], zero: Value) -> list[Value]:
    """matrix @ values. Two columns, or two rows, that differ only in signs share their work."""
    matrix, values = matrix.copy(), list(values)
    for i, j in _twins(matrix.T):
        is_alike = matrix[:, i] == matrix[:, j]
        matrix[:, j], matrix[:, i] = matrix[:, i] * ~is_alike, matrix[:, i] * is_alike
        values[i], values[j] = values[i] + values[j], values[i] - values[j]
    results = {}
    for i, j in _twins(matrix):
        even = _dot((matrix[i] + matrix[j]) / 2, values, zero)
        odd = (matrix[i] - matrix[j]) / 2
        scale = float(odd[np.flatnonzero(odd)[-1]])
        rest = _dot(odd / scale, values, zero)
        results[i], results[j] = _plus(even, scale, rest), _plus(even, -scale, rest)
    return [results[i] if i in results else _dot(row, values, zero) for i, row in enumerate(matrix)]


def _twins(rows: Array) -> list[tuple[int, int]]:
    pairs: list[tuple[int, int]] = []
    for i, j in combinations(range(len(rows)), 2):
        a, b = rows[i], rows[j]
        is_free = not any(i in pair or j in pair for pair in pairs)
        if is_free and (abs(a) == abs(b)).all() and (a * b > 0).any() and (a * b < 0).any():
            pairs.append((i, j))
    return pairs


def _dot(row: Array, values: Sequence[Value], zero: Value) -> Value:
    terms = [(float(factor), value) for factor, value in zip(row, values, strict=True) if factor]
    if not terms:
        return zero
    (factor, value), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = value if factor == 1 else value * factor
    for factor, value in rest:
        total = _plus(total, factor, value)
    return total


def _plus(total: Value, factor: float, value: Value) -> Value:
    if abs(factor) == 1:
        return total + value if factor > 0 else total - value
    return fma(value, factor, total)


def temporary(k: Kernel, dtype: DType, shape: Sequence[int]) -> View:
    """A tile of vectors on the stack, indexed [z, y, x]."""
    lanes = k.lanes(dtype)
    return View(k.stack(dtype, prod(shape) * lanes), dense_strides((*shape, lanes), range(4))[:3])


def strided(base: View, shape: Sequence[int]) -> View:
    """A tile whose vectors, in row-major order, lie along the first axis of `base`."""
    return View(base.base, tuple(n * base.strides[0] for n in dense_strides(shape, range(3))))


def acts(matrix: Array) -> bool:
    return not np.array_equal(matrix, np.eye(len(matrix)))


def transform(
    k: Kernel,
    matrices: dict[int, Array],
    source: View,
    shape: Sequence[int],
    target: View | None = None,
) -> View:
    """Apply a matrix along each of some axes, in turn. Gives `target`, or a temporary."""
    dtype, shape = source.base.dtype, list(shape)
    lanes, zero = k.lanes(dtype), k.zeros(dtype)
    passes = [(axis, matrix) for axis, matrix in matrices.items() if acts(matrix)]
    for number, (axis, matrix) in enumerate(passes, start=1):
        shape[axis] = len(matrix)
        result = target if target and number == len(passes) else temporary(k, dtype, shape)
        lines: list[Int] = [1 if other == axis else size for other, size in enumerate(shape)]
        with k.loops(*lines) as index:
            start, goal = source.at(*index), result.at(*index)
            line = [(start + i * source.strides[axis]).load(lanes) for i in range(matrix.shape[1])]
            for i, value in enumerate(combine(matrix, line, zero)):
                (goal + i * result.strides[axis]).store(value)
        source = result
    return source
