"""Pooling, one axis at a time and one tap at a time. A box window allows that."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from functools import reduce
from itertools import product

import numpy as np

from tilewright.operations.intake import Array
from tilewright.operations.pooling import Pooling
from tilewright.operations.pooling.geometry import REPEATING_MODES, Axis, PoolGeometry, neutral
from tilewright.reference.post_ops import apply_post_ops

_NOWHERE = -1


def forward(operation: Pooling, inputs: Mapping[str, Array]) -> list[Array]:
    geometry = operation.geometry
    x, extras = geometry.layout.view(inputs["x"]), []
    if geometry.is_extreme:
        y, indices = _extremes(geometry, x)
        extras = [_physical(geometry, indices)] if "indices" in operation.outputs else []
    elif operation._imitates_armnn:
        y = _as_armnn(geometry, x)
    elif geometry.kind == "average":
        y = _sums(geometry, x) / _divisors(geometry)
    else:
        y = np.sqrt(_sums(geometry, x * x) / _divisors(geometry))
    y = np.where(_has_data(geometry), y, _nearest(geometry.empty, y.dtype))
    return [apply_post_ops(_physical(geometry, y), operation.post_ops, inputs), *extras]


def backward(operation: Pooling, inputs: Mapping[str, Array]) -> list[Array]:
    geometry = operation.geometry
    arrays = {name: geometry.layout.view(array) for name, array in inputs.items()}
    dy, divisors = arrays["dy"], _divisors(geometry)
    if geometry.is_extreme:
        indices = arrays["indices"] if "indices" in arrays else _extremes(geometry, arrays["x"])[1]
        dx = _scatter_to_indices(geometry, dy, indices)
    elif geometry.kind == "average":
        dx = _scatter_sums(geometry, dy / divisors)
    else:
        x = arrays["x"]
        y = np.sqrt(_sums(geometry, x * x) / divisors)
        shares = _scatter_sums(geometry, np.where(y == 0, 0, dy / (divisors * y)))
        dx = np.where(shares == 0, 0, x * shares)  # an unread NaN has no gradient
    return [_physical(geometry, dx)]


def _positions(axis: Axis) -> Iterator[tuple[Array, Array]]:
    """For each tap: where it lies in each window, and which windows have such a tap."""
    outputs = np.arange(axis.outputs)
    for tap in range(axis.taps):
        if axis.is_adaptive:
            positions = outputs * axis.size // axis.outputs + tap
            yield positions, positions < -(-(outputs + 1) * axis.size // axis.outputs)
        else:
            yield outputs * axis.stride + tap * axis.dilation - axis.before, outputs >= 0


def _taps(axis: Axis, mode: str) -> Iterator[tuple[Array, Array]]:
    """For each tap: the inputs that it reads, and which outputs they feed."""
    for positions, exists in _positions(axis):
        positions = _repeated(positions, axis.stop, mode)
        reads = exists & (positions >= 0) & (positions < axis.stop)
        yield positions[reads], reads


def _repeated(positions: Array, size: int, mode: str) -> Array:
    """The element that each position holds a copy of, if the mode makes copies."""
    if mode not in REPEATING_MODES or not size:
        return positions
    if mode == "edge":
        return positions.clip(0, size - 1)
    forth = np.arange(size)
    back = {"wrap": forth[:0], "symmetric": forth[::-1], "reflect": forth[-2:0:-1]}[mode]
    cycle = np.concatenate([forth, back])
    elements: Array = cycle[positions % len(cycle)]
    return elements


def _tap_counts(geometry: PoolGeometry, divisor: str) -> Array:
    def along(axis: Axis) -> Array:
        low, high = {
            "valid": (0, axis.stop),
            "padded": (-axis.counted[0], axis.stop + axis.counted[1]),
            "kernel": (-math.inf, math.inf),
        }[divisor]
        counts = np.zeros(axis.outputs)
        for positions, exists in _positions(axis):
            counts += exists & (positions >= low) & (positions < high)
        return counts

    return reduce(np.multiply.outer, map(along, geometry.axes))


def _has_data(geometry: PoolGeometry) -> Array:
    return _tap_counts(geometry, "valid" if geometry.padding_mode == "ignore" else "kernel") > 0


def _divisors(geometry: PoolGeometry) -> Array | float:
    """What each window's sum, of values or of squares, is divided by."""
    if geometry.is_extreme or (geometry.kind == "l2" and geometry.l2 == "sum"):
        return 1.0
    counts = _tap_counts(geometry, geometry.divisor)
    return counts / _tap_counts(geometry, "kernel") if geometry.l2 == "rescaled" else counts


def _sums(geometry: PoolGeometry, x: Array) -> Array:
    for axis in reversed(geometry.axes):
        sums = np.zeros((*x.shape[:-1], axis.outputs))
        for positions, reads in _taps(axis, geometry.padding_mode):
            sums[..., reads] += x[..., positions]
        x = np.moveaxis(sums, -1, 2)
    return x


def _as_armnn(geometry: PoolGeometry, x: Array) -> Array:
    """An average or a norm in float32, summed in row-major order. That decides near ties."""
    x = x.astype(np.float32)
    terms = x if geometry.kind == "average" else x * x
    sums = np.zeros((*x.shape[:2], *(axis.outputs for axis in geometry.axes)), np.float32)
    for tap in product(*(list(_taps(axis, geometry.padding_mode)) for axis in geometry.axes)):
        positions, reads = zip(*tap, strict=True)
        sums[..., *np.ix_(*reads)] += terms[..., *np.ix_(*positions)]
    means = np.divide(sums, _divisors(geometry), dtype=np.float32)
    return np.asarray(means if geometry.kind == "average" else np.sqrt(means), np.float64)


def _scatter_sums(geometry: PoolGeometry, dy: Array) -> Array:
    """For each input, the sum of dy over the windows that read it: the adjoint of `_sums`."""
    for axis in reversed(geometry.axes):
        shares = np.zeros((*dy.shape[:-1], axis.size))
        for positions, reads in _taps(axis, geometry.padding_mode):
            np.add.at(shares.T, positions, dy.T[reads])
        dy = np.moveaxis(shares, -1, 2)
    return dy


def _extremes(geometry: PoolGeometry, x: Array) -> tuple[Array, Array]:
    """Each window's maximum or minimum, and the least flat position that holds it."""
    worst = _nearest(neutral(geometry.kind), x.dtype)
    better = np.greater if geometry.is_max else np.less

    def beats(a: Array, b: Array) -> Array:
        wins: Array = better(a, b) | (np.isnan(a) & ~np.isnan(b))
        return wins

    if geometry.nan == "skip":
        x = np.where(np.isnan(x), worst, x)
    plane = np.arange(math.prod(x.shape[2:])).reshape(x.shape[2:])
    places: Array = np.broadcast_to(plane, x.shape)
    for axis in reversed(geometry.axes):
        shape = (*x.shape[:-1], axis.outputs)
        best, winners = np.full(shape, worst), np.full(shape, _NOWHERE)
        for positions, reads in _taps(axis, geometry.padding_mode):
            new, old, holder = x[..., positions], best[..., reads], winners[..., reads]
            place = places[..., positions]
            wins = (holder == _NOWHERE) | beats(new, old) | (~beats(old, new) & (place < holder))
            best[..., reads] = np.where(wins, new, old)
            winners[..., reads] = np.where(wins, place, holder)
        x, places = np.moveaxis(best, -1, 2), np.moveaxis(winners, -1, 2)

    bound = _nearest(geometry.initial, x.dtype)
    if geometry.padding_mode == "zeros":
        is_padded = _tap_counts(geometry, "valid") < _tap_counts(geometry, "kernel")
        zero = np.zeros_like(bound)
        bound = np.where(is_padded & ~better(bound, zero), zero, bound)
    loses = better(bound, x)
    return np.where(loses, bound, x), np.where(loses, _NOWHERE, places)


def _scatter_to_indices(geometry: PoolGeometry, dy: Array, indices: Array) -> Array:
    """An extreme's gradient: dy added at its indices. One outside its window adds nothing."""
    sizes = [axis.size for axis in geometry.axes]
    dx = np.zeros((*dy.shape[:2], math.prod(sizes)))
    in_plane = (indices >= 0) & (indices < dx.shape[2])
    images, channels, *windows = np.nonzero(in_plane)
    places, shares = indices[in_plane], dy[in_plane]
    for axis, window, place in zip(
        geometry.axes, windows, np.unravel_index(places, sizes), strict=True
    ):
        is_read = np.zeros(len(places), bool)
        for positions, reads in _taps(axis, geometry.padding_mode):
            read_by = np.full(axis.outputs, _NOWHERE)
            read_by[reads] = positions
            is_read |= read_by[window] == place
        shares = np.where(is_read, shares, 0)
    np.add.at(dx, (images, channels, places), shares)
    return dx.reshape(*dy.shape[:2], *sizes)


def _nearest(number: float, dtype: np.dtype[np.generic]) -> Array:
    """The value of the type that is nearest to a number."""
    if dtype.kind == "f":
        return np.array(number, dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype.str).min, np.iinfo(dtype.str).max)
    return np.array(round(min(max(number, low), high)), dtype)


def _physical(geometry: PoolGeometry, logical: Array) -> Array:
    """An array with logical axes, viewed in the layout's own: the inverse of `layout.view`."""
    if geometry.layout.name == "spatial":
        return logical.reshape(logical.shape[2:])
    return logical.transpose(geometry.layout.physical(range(logical.ndim)))
