"""Splits filters into one factor for each axis, where that changes no weight beyond rounding."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np

from tilewright.operations.intake import Array

_ROUNDINGS = 24  # by which a weight may differ: the tails of a Gaussian made in float32 need most
_CORNERS_SLACK = 4 * _ROUNDINGS * float(np.finfo(np.float32).eps)


def factorize(filters: Array, axes: Sequence[int]) -> list[Array]:
    """Factors of filters[group, ...] along the given axes, in their type. There may be none.

    Whole weights have exact factors. All factors but the last have an L1 norm of at most 1, so that
    no pass before it can overflow.
    """
    slack = _ROUNDINGS * float(np.finfo(filters.dtype).eps)
    w = filters.astype(np.float64)
    is_whole = bool((w == np.rint(w)).all() and abs(w).max() < 2**53)
    places = np.unravel_index(abs(w).reshape(len(w), -1).argmax(1), w.shape[1:])
    pivots = dict(enumerate((np.reshape(p, (-1, *[1] * (w.ndim - 1))) for p in places), start=1))

    def through_pivots(array: Array, across: Sequence[int]) -> Array:
        return reduce(
            lambda part, axis: np.take_along_axis(part, pivots[axis], axis), across, array
        )

    *factors, last = (through_pivots(w, [a for a in axes if a != axis]) for axis in axes)
    with np.errstate(all="ignore"):
        for factor, axis in zip(factors, axes, strict=False):
            if is_whole:
                factor /= np.gcd.reduce(factor.astype(np.int64), axis, keepdims=True)
            factor /= np.exp2(np.ceil(np.log2(abs(factor).sum(axis, keepdims=True))))
            last /= through_pivots(factor, [axis])
        factors = [factor.astype(filters.dtype) for factor in (*factors, last)]
        product = reduce(np.multiply, factors, np.ones(1))
        fits = (abs(product - w) <= (0 if is_whole else slack) * abs(w)).all()
    return factors if fits else []


def may_factorize(filters: Array, axis: int) -> bool:
    """A test of four weights, which turns most filters away in a microsecond or two."""
    first, last = [0] * filters.ndim, [0, *[-1] * (filters.ndim - 1)]
    diagonal = filters.item(*first) * filters.item(*last)
    first[axis], last[axis] = -1, 0
    other = filters.item(*first) * filters.item(*last)
    return bool(abs(other - diagonal) <= _CORNERS_SLACK * abs(diagonal))
