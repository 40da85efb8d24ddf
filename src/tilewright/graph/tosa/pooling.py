"""Pooling. TOSA has the maximum and the average of dense windows, and leaves padding out of both.

So padding that counts becomes data, windows that are not dense are gathered, a minimum is the
maximum of the numbers in reverse order, and L2 is the root of an average of squares.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from tilewright.errors import UnsupportedError
from tilewright.graph.layers.pooling import Pool
from tilewright.graph.tosa import mlir
from tilewright.graph.tosa.arithmetic import sqrt
from tilewright.graph.tosa.movement import pad, take
from tilewright.graph.tosa.tensors import Tensor, cast, elementwise, where
from tilewright.graph.tosa.windows import from_channels_last, overhang, to_channels_last
from tilewright.kernels.padding import repeated_elements
from tilewright.operations.elements import nearest_integer
from tilewright.operations.intake import Array
from tilewright.operations.layouts import MOST_WINDOWS
from tilewright.operations.pooling.geometry import Axis, PoolGeometry
from tilewright.operations.windows import extent, flat


def lower_pool(layer: Pool, x: Tensor) -> Tensor:
    if layer.return_indices:
        raise UnsupportedError("TOSA's pooling gives no indices")
    operation = layer.operation_with(x.spec)
    geometry = operation.geometry
    if len(geometry.axes) > MOST_WINDOWS:
        raise UnsupportedError(
            f"pooling is exported with up to {MOST_WINDOWS} spatial axes, "
            f"but x {x.shape} has {len(geometry.axes)}"
        )
    x = to_channels_last(cast(x, operation.outputs["y"].dtype), geometry.layout)
    if geometry.is_extreme and x.dtype.name in ("bool", "int32"):
        raise UnsupportedError(f"TOSA has no {geometry.kind} pooling of {x.dtype}")
    if geometry.is_extreme:
        y = _maxima(x, geometry) if geometry.is_max else _minima(x, geometry)
    elif geometry.kind == "average":
        y = _averages(x, geometry)
    else:
        wide = cast(x, np.float32)
        y = sqrt(_averages(wide * wide, geometry))
    if geometry.padding_mode == "ignore":
        has_data = _per_pixel([_counts(axis, "valid") for axis in geometry.axes]) > 0
        y = y if has_data.all() else where(has_data, y, _nearest(geometry.empty, y))
    return from_channels_last(y, geometry.layout)


def _minima(x: Tensor, geometry: PoolGeometry) -> Tensor:
    if x.dtype.kind == "f":
        return -_maxima(-x, replace(geometry, kind="max", initial=-geometry.initial))
    ends = np.iinfo(x.dtype).min + np.iinfo(x.dtype).max  # negation would overflow

    def reverse(values: Tensor) -> Tensor:
        return cast(-cast(values, np.int32) + ends, x.dtype)

    mirror = replace(geometry, kind="max", initial=ends - geometry.initial)
    return reverse(_maxima(reverse(x), mirror))


def _maxima(x: Tensor, geometry: PoolGeometry) -> Tensor:
    nan_mode = mlir.nan_mode(skips=geometry.nan == "skip")
    filler = 0 if geometry.padding_mode == "zeros" else _nearest(-math.inf, x)
    y = _pooled("max_pool2d", *_arranged(x, geometry, filler), nan_mode=nan_mode)
    floor = _nearest(geometry.initial, x)
    if x.dtype.kind != "f":
        is_lowest = floor == _nearest(-math.inf, x)
        return (
            y if is_lowest else elementwise("maximum", cast(y, np.int32), floor, nan_mode=nan_mode)
        )
    if geometry.nan == "skip" or floor > -math.inf:  # TOSA gives NaN for a window of NaN alone
        y = elementwise("maximum", y, floor, nan_mode=nan_mode)
    return y


def _averages(x: Tensor, geometry: PoolGeometry) -> Tensor:
    """Each window's sum over whatever the pooling divides it by."""
    x, windows = _arranged(x, geometry, 0)
    y = _pooled("avg_pool2d", x, windows, x.like([0]), x.like([0]), acc_type="f32")
    pairs = zip(windows, geometry.axes, strict=True)
    # TOSA has divided each sum by the number of taps on data.
    factors = _per_pixel([_counts(own, "valid") / _divisors(axis, geometry) for own, axis in pairs])
    if (factors != factors.flat[0]).any():
        return y * factors
    return y if factors.flat[0] == 1 else y * factors.flat[0]


def _arranged(x: Tensor, geometry: PoolGeometry, filler: float) -> tuple[Tensor, list[Axis]]:
    """The data with its windows laid out as TOSA can take them."""
    widths, picks, windows = [(0, 0)], {}, []
    for number, axis in enumerate(geometry.axes, start=1):
        if axis.is_adaptive or axis.dilation > 1 or geometry.repeats_data:
            places, exists = _taps(axis)
            if geometry.repeats_data:
                places = repeated_elements(places, axis.stop, geometry.padding_mode)
            reads = exists & (places >= 0) & (places < axis.stop)
            picks[number] = np.where(reads, places, axis.size).ravel()
            widths.append((0, int(not reads.all())))
            windows.append(Axis(places.size, axis.outputs, axis.taps, axis.taps))
        else:
            added, window = _dense(axis, geometry)
            widths.append(added)
            windows.append(window)
    # Cells that negative padding cuts off must not be read, even by a window that hangs over.
    cuts = [0 if n in picks else a.stop - a.size for n, a in enumerate(geometry.axes, start=1)]
    x = pad(x, [(0, 0), *((0, cut) for cut in cuts), (0, 0)])
    x = pad(x, [*widths, (0, 0)], filler)
    for number, places in picks.items():
        x = take(x, number, places)
    return x, windows


def _dense(axis: Axis, geometry: PoolGeometry) -> tuple[tuple[int, int], Axis]:
    """How much padding must become data, and the window that has the rest of it."""
    before, after = axis.before, overhang(axis, axis.stop)
    own = max(0, before - axis.counted[0]), max(0, after - axis.counted[1])
    is_all_data = geometry.divisor == "kernel" or geometry.padding_mode == "zeros"
    if is_all_data or not _counts(axis, "valid").all():
        own = (0, 0)
    size = extent(axis.outputs, axis.stride, axis.taps) - sum(own)
    window = axis._replace(size=size, before=own[0], after=own[1])
    return (before - own[0], after - own[1]), window


def _pooled(
    name: str, x: Tensor, windows: Sequence[Axis], *operands: Tensor, **attributes: str
) -> Tensor:
    """Pool over the last two spatial axes. A volume's depth then takes a second step."""
    shape = (x.shape[0], *(window.outputs for window in windows), x.shape[-1])
    if len(windows) == 3:
        planes = x.reshape((x.shape[0] * x.shape[1], *x.shape[2:]))
        x = _pooled(name, planes, windows[1:], *operands, **attributes).reshape(
            (*x.shape[:2], math.prod(shape[2:]))
        )
        windows = windows[:1]
    if len(windows) == 1:
        x, windows = x.reshape((x.shape[0], 1, *x.shape[1:])), [Axis(1, 1, 1), *windows]
    attributes["kernel"] = mlir.integers([window.taps for window in windows])
    attributes["stride"] = mlir.integers([window.stride for window in windows])
    attributes["pad"] = mlir.integers(flat((window.before, window.after) for window in windows))
    outputs = [window.outputs for window in windows]
    y = x.apply(name, (x.shape[0], *outputs, x.shape[-1]), *operands, dtype=None, **attributes)
    return y.reshape(shape)


def _taps(axis: Axis) -> tuple[Array, Array]:
    """For each output and tap: where it lies, and whether the window has such a tap."""
    outputs, taps = np.arange(axis.outputs)[:, None], np.arange(axis.taps)
    if axis.is_adaptive:
        places = outputs * axis.size // axis.outputs + taps
        return places, places * axis.outputs < (outputs + 1) * axis.size
    places = outputs * axis.stride + taps * axis.dilation - axis.before
    return places, np.ones(places.shape, bool)


def _counts(axis: Axis, divisor: str) -> Array:
    places, counted = _taps(axis)
    if divisor != "kernel":
        before, after = axis.counted if divisor == "padded" else (0, 0)
        counted &= (places >= -before) & (places < axis.stop + after)
    counts: Array = counted.sum(1)
    return counts


def _divisors(axis: Axis, geometry: PoolGeometry) -> Array | float:
    if geometry.kind == "l2" and geometry.l2 == "sum":
        return 1
    counts = np.maximum(_counts(axis, geometry.divisor), 1)
    return counts / _counts(axis, "kernel") if geometry.l2 == "rescaled" else counts


def _per_pixel(per_axis: Sequence[Array]) -> Array:
    """The product of a number for each output of each axis, to broadcast over the channels."""
    return reduce(np.multiply.outer, per_axis)[..., None]


def _nearest(number: float, x: Tensor) -> float:
    return number if x.dtype.kind == "f" else nearest_integer(number, x.dtype)
