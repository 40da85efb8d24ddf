"""Resizing along one axis as a sparse matrix. Its gradient is the transposed matrix."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tilewright.operations.intake import Array
from tilewright.operations.resize import ResizeBackward, Resizing
from tilewright.operations.resize.geometry import DECIMALS, Filter, ResizedAxis

TAPS_AT_A_TIME = 1 << 14  # while tables are made, so that NumPy's temporaries stay in the caches
_TINY = 0.5 * 10.0**-DECIMALS
_TIE = 1e-6  # ONNX Runtime takes a place this near to a half for a tie


class Taps(NamedTuple):
    """result[targets[t]] += weights[t] * source[sources[t]], for each tap t.

    Taps are sorted by target, then by source. None has a weight of 0, which would bring in a NaN.
    """

    targets: Array
    sources: Array
    weights: Array
    shape: tuple[int, int]  # the number of targets, and of sources

    @property
    def counts(self) -> Array:
        """The number of taps of each target."""
        return np.bincount(self.targets, minlength=self.shape[0])

    @property
    def starts(self) -> Array:
        """The first tap of each target, and then the number of taps."""
        return np.concatenate([[0], self.counts.cumsum()])

    @property
    def is_identity(self) -> bool:
        is_square = self.shape[0] == self.shape[1] == len(self.weights)
        return is_square and bool(((self.targets == self.sources) & (self.weights == 1)).all())

    def transposed(self) -> Taps:
        order = np.argsort(self.sources, kind="stable")
        return Taps(self.sources[order], self.targets[order], self.weights[order], self.shape[::-1])

    @classmethod
    def identity(cls, size: int) -> Taps:
        return cls(np.arange(size), np.arange(size), np.ones(size), (size, size))

    def times(self, inner: Taps) -> Taps:
        """The Kronecker product: the taps for this axis and the next, flattened into one."""
        targets, sources = (
            np.add.outer(self[side] * inner.shape[side], inner[side]).ravel() for side in (0, 1)
        )
        weights = np.outer(self.weights, inner.weights).ravel()
        order = np.argsort(targets, kind="stable")
        shape = self.shape[0] * inner.shape[0], self.shape[1] * inner.shape[1]
        return Taps(targets[order], sources[order], weights[order], shape)

    def padded(self) -> tuple[Array, Array]:
        """The sources and the weights as [target, tap], with as many taps for every target.

        A target with fewer splits its last tap, since a weight of 0 would bring in a NaN.
        """
        counts, starts = self.counts[:, None], self.starts[:, None]
        ranks = np.arange(counts.max())
        chosen = np.minimum(starts[:-1] + ranks, starts[1:] - 1)
        shares = np.where(ranks + 1 < counts, 1, len(ranks) + 1 - counts)
        return self.sources[chosen], self.weights[chosen] * (counts > 0) / shares

    def part(self, first: int, stop: int) -> Taps:
        """The taps of a range of the targets, which are numbered from 0 again."""
        taps, shape = (
            slice(*self.targets.searchsorted([first, stop])),
            (stop - first, self.shape[1]),
        )
        return Taps(self.targets[taps] - first, self.sources[taps], self.weights[taps], shape)


def taps_by_axis(operation: Resizing) -> dict[int, Taps]:
    """The taps from the operation's input to its result, along each axis that it changes."""
    found = {}
    for axis in operation.geometry.axes:
        taps = _forward_taps(axis, operation.geometry.filter)
        if not taps.is_identity:
            found[axis.number] = taps.transposed() if type(operation) is ResizeBackward else taps
    return found


def _forward_taps(axis: ResizedAxis, filter_: Filter) -> Taps:
    shape = axis.outputs, axis.size
    if filter_.mode == "nearest":
        picked = _nearest(axis, filter_).clip(0, axis.size - 1).astype(np.int64)
        return Taps.identity(axis.outputs)._replace(sources=picked, shape=shape)
    places, width = axis.places(), math.ceil(2 * filter_.reach(axis))
    columns = [np.empty(axis.outputs * width, kind) for kind in (np.int64, np.int64, np.float64)]
    count, outputs = 0, max(1, TAPS_AT_A_TIME // width)
    for first in range(0, axis.outputs, outputs):
        targets, *others = _taps_around(places[first : first + outputs, None], axis, filter_)
        for column, part in zip(columns, (targets + first, *others), strict=True):
            column[count : count + len(part)] = part
        count += len(targets)
    targets, sources, weights = (column[:count] for column in columns)
    return Taps(targets, sources, weights, shape)


def _taps_around(places: Array, axis: ResizedAxis, filter_: Filter) -> tuple[Array, Array, Array]:
    """The targets, sources and weights for a column of samples."""
    reach, last = filter_.reach(axis), axis.size - 1
    sources = np.floor(places - reach) + np.arange(1, math.ceil(2 * reach) + 1)
    weights = _weights(abs(sources - places), axis, filter_)
    if filter_.exclude_outside:
        weights *= (sources >= 0) & (sources <= last)
    totals = weights.sum(1)

    # The taps past an edge join the one on it.
    sources = sources.clip(0, last).astype(np.int64)
    is_new = np.diff(sources, prepend=-1) != 0
    weights = np.add.reduceat(weights.ravel(), np.flatnonzero(is_new))
    targets, used = is_new.nonzero()[0], weights != 0
    weights /= np.where(totals == 0, 1, totals)[targets]
    return targets[used], sources[is_new][used], weights[used]


def _weights(distances: Array, axis: ResizedAxis, filter_: Filter) -> Array:
    if filter_.antialias == "area":
        overlaps = np.minimum(filter_.reach(axis) - distances, min(axis.step, 1))
        return np.where(overlaps > _TINY, overlaps, 0)
    d = distances / (max(axis.step, 1) if filter_.antialias else 1)
    d = np.where(abs(d - d.round()) <= _TINY, d.round(), d)
    if filter_.mode == "lanczos":  # `sinc` is not exactly 0 at whole numbers
        return np.where((d < 3) & ((d % 1 > 0) | (d == 0)), np.sinc(d) * np.sinc(d / 3), 0)
    if (a := filter_.cubic_coefficient) is None:
        return np.maximum(1 - d, 0)
    return (d - 1) * np.where(d < 1, ((a + 2) * d - 1) * d - 1, a * np.minimum(d - 2, 0) ** 2)


def _nearest(axis: ResizedAxis, filter_: Filter) -> Array:
    shift, inputs, outputs, origin = axis.samples
    counted, tie = np.arange(axis.outputs) + shift, 0.0
    match filter_.index_arithmetic:
        case "float32_step":
            places = counted.astype(np.float32) * np.float32(inputs / outputs) + np.float64(origin)
        case "float64_step" if inputs:
            places = counted * (1 / (outputs / inputs)) + origin
        case "float32_scale" if (inputs, outputs) == axis.ratio:
            places = counted.astype(np.float32) / np.float32(outputs / inputs) + np.float64(origin)
            tie = _TIE
        case _:
            places = axis.places().round(DECIMALS)
    rule = filter_.nearest
    if rule == "floor_when_enlarging":
        rule = "floor" if axis.step <= 1 else "ceil"
    offset = {"round_prefer_floor": -0.5 - tie, "round_prefer_ceil": 0.5 + tie}.get(str(rule), 0)
    picked: Array = (np.ceil if rule in ("ceil", "round_prefer_floor") else np.floor)(
        places + offset
    )
    return picked
