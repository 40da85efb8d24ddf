"""Resampling, one axis at a time: each output is a weighted sum of a few inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from tilewright.errors import ArgumentError, ShapeError
from tilewright.graph.layers.arithmetic import Arithmetic, Cast, SaturatingCast, typed_like
from tilewright.graph.layers.base import (
    Apply,
    Bound,
    Composite,
    Kernel,
    Layer,
    Specs,
    as_axes,
    like,
)
from tilewright.graph.layers.indexing import Gather
from tilewright.graph.limits import require_memory
from tilewright.operations.elements import is_float
from tilewright.operations.intake import Array
from tilewright.operations.operation import Operation
from tilewright.operations.parameters import choice, integer
from tilewright.operations.resample import Resample
from tilewright.operations.specs import Shape, TensorSpec
from tilewright.planning.lookup import CPU
from tilewright.runtime.engine import Engine


class _Axis(NamedTuple):
    size: int
    outputs: int
    scale: float
    region: tuple[float, float] = (0.0, 1.0)

    @property
    def width(self) -> float:
        """The number of outputs before it was rounded."""
        return self.size * self.scale


def _half_pixel(o: Array, axis: _Axis) -> Array:
    return (o + 0.5) / axis.scale - 0.5


def _cropped(o: Array, axis: _Axis) -> Array:
    start, end = axis.region
    share = o / (axis.outputs - 1) if axis.outputs > 1 else o + 0.5
    return (start + share * (end - start)) * (axis.size - 1)


# Where each output lies in the input.
_COORDINATES: Mapping[str, Callable[[Array, _Axis], Array]] = {
    "half_pixel": _half_pixel,
    "half_pixel_symmetric": lambda o, a: _half_pixel(o, a) + a.size / 2 * (1 - a.outputs / a.width),
    "pytorch_half_pixel": lambda o, a: _half_pixel(o, a) if a.outputs > 1 else o,
    "align_corners": lambda o, a: o * (a.size - 1) / (a.outputs - 1) if a.outputs > 1 else o,
    "asymmetric": lambda o, a: o / a.scale,
    "tf_half_pixel_for_nn": lambda o, a: (o + 0.5) / a.scale,
    "tf_crop_and_resize": _cropped,
}
_ROUNDINGS: Mapping[str, Callable[[Array, _Axis], Array]] = {
    "round_prefer_floor": lambda at, _: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at, _: np.floor(at + 0.5),
    "floor": lambda at, _: np.floor(at),
    "ceil": lambda at, _: np.ceil(at),
    "floor_when_enlarging": lambda at, a: np.floor(at) if a.scale >= 1 else np.ceil(at),
}
# Places are rounded to these before a decision, so that errors cannot push one across a boundary.
_DECIMALS = 9
_LARGEST_DENOMINATOR = 1000
_RADII = {"nearest": 0, "linear": 1, "cubic": 2}
_POLICIES = {"stretch": None, "not_larger": min, "not_smaller": max}


@dataclass(frozen=True)
class _Resample(Kernel, is_saved=False):
    axis: int

    def operation(self, *inputs: Any, out: Any = None) -> Operation:
        x, indices, weights = inputs
        return Resample(x, indices, weights, self.axis, out=out)

    def bind(
        self, engine: Engine, inputs: Specs, outputs: Specs, constant: Collection[int]
    ) -> Bound:
        return super().bind(CPU, inputs, outputs, constant)  # no other engine has this kernel


@dataclass(frozen=True)
class Resize(Composite):
    """x at other `sizes` or `scales` along `axes`. The words and rules are those of ONNX."""

    mode: str = "nearest"
    sizes: Sequence[int] | None = None
    scales: Sequence[float] | None = None
    axes: Sequence[int] | None = None
    coordinates: str = "half_pixel"
    rounding: str = "round_prefer_floor"
    cubic_coefficient: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False
    aspect_ratio: str = "stretch"
    region: Sequence[float] | None = None  # all the starts, then all the ends
    outside_value: float = 0.0

    def infer(self, *inputs: TensorSpec) -> Specs:
        (x,) = inputs
        axes = self._axes(x.shape)
        return [like(x, [axes[i].outputs if i in axes else n for i, n in enumerate(x.shape)])]

    def expand(self, apply: Apply, x: Any) -> Any:
        y, masks = x, []
        # Shrink first, and enlarge the innermost axis while there is still little to move.
        axes = sorted(self._axes(x.shape).items(), key=lambda item: (item[1].scale, -item[0]))
        for number, axis in axes:
            places = _COORDINATES[self.coordinates](np.arange(float(axis.outputs)), axis)
            if np.array_equal(places, np.arange(axis.size)):
                continue
            y = self._resample(apply, y, number, axis, places)
            if self.coordinates == "tf_crop_and_resize":
                along = (-1, *[1] * (x.ndim - number - 1))
                at = places.round(_DECIMALS)
                masks.append(((at < 0) | (at > axis.size - 1)).reshape(along))
        y = _stored_like(apply, y, x)
        for is_outside in masks:
            value = _stored_like(_evaluated, np.array(float(self.outside_value)), x)
            y = apply(Arithmetic("where"), is_outside, value, y)
        return y

    def _resample(self, apply: Apply, x: Any, number: int, axis: _Axis, places: Array) -> Any:
        has_kernel = x.dtype in (np.float32, np.float64)
        if self.mode == "nearest":
            indices = _ROUNDINGS[self.rounding](places.round(_DECIMALS), axis)[None]
            weights = np.ones_like(indices)
        else:
            indices, weights = self._taps(axis, places)
            is_used = weights.any(1) | ~weights.any()
            indices, weights = indices[is_used], weights[is_used]
            # A tap without weight must not bring in a NaN or an infinity of its own.
            heaviest = np.take_along_axis(indices, weights.argmax(0)[None], 0)
            indices = np.where(weights == 0, heaviest, indices)
        indices = indices.clip(0, axis.size - 1).astype(np.int64)
        if self.mode == "nearest" and not has_kernel:
            return apply(Gather(number), x, indices[0])
        if not has_kernel:
            x = apply(Cast("float32" if x.dtype.itemsize <= 2 else "float64"), x)
        return apply(_Resample(number), x, indices, weights.astype(x.dtype))

    def _taps(self, axis: _Axis, places: Array) -> tuple[Array, Array]:
        """The index and the weight of each tap for each output."""
        squeeze = min(axis.scale, 1) if self.antialias else 1
        reach = math.ceil(_RADII[self.mode] / squeeze)
        indices = np.floor(places) + np.arange(1 - reach, 1 + reach)[:, None]
        distance, a = abs(indices - places) * squeeze, self.cubic_coefficient
        if self.mode == "linear":
            weights = np.maximum(1 - distance, 0)
        else:
            near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
            far = a * (((distance - 5) * distance + 8) * distance - 4)
            weights = np.select([distance <= 1, distance < 2], [near, far])
        if self.exclude_outside:
            weights *= (indices >= 0) & (indices < axis.size)
        totals = weights.sum(0)
        return indices, weights / np.where(totals == 0, 1, totals)

    def _axes(self, shape: Shape) -> dict[int, _Axis]:
        choice("mode", self.mode, _RADII)
        choice("coordinates", self.coordinates, _COORDINATES)
        choice("rounding", self.rounding, _ROUNDINGS)
        numbers = range(len(shape)) if self.axes is None else as_axes(self.axes, len(shape))
        given, count = self.sizes or self.scales or (), len(numbers)
        if len(given) != count:
            raise ArgumentError(f"it needs {count} sizes or scales for shape {shape}, got {given}")
        lengths = [shape[number] for number in numbers]
        region = self.region if self.region and self.coordinates == "tf_crop_and_resize" else None
        region = region and [_as_meant(edge) for edge in region]
        starts, ends = (
            (region[:count], region[count:]) if region else ([0.0] * count, [1.0] * count)
        )
        columns = zip(numbers, lengths, *self._extents(lengths), starts, ends, strict=True)
        axes = {i: _Axis(n, outputs, scale, (a, b)) for i, n, outputs, scale, a, b in columns}
        for number, axis in axes.items():
            require_memory(f"resizing axis {number} to {axis.outputs}", axis.outputs * 256)
            if axis.outputs and not axis.size:
                raise ShapeError(f"axis {number} of shape {shape} has nothing to resize")
        return axes

    def _extents(self, lengths: Sequence[int]) -> tuple[Sequence[int], Sequence[float]]:
        """The number of outputs and the scale along each axis."""
        if not self.sizes:
            scales = self.scales or ()
            if not all(0 < scale < math.inf for scale in scales):
                raise ArgumentError(f"scales must be positive and finite, got {scales}")
            # Scales are float32, and so is their product: 0.7 of 10 must be 7.
            sizes = [int(np.float32(s) * n) for s, n in zip(scales, lengths, strict=True)]
            return sizes, [_as_meant(scale) for scale in scales]
        sizes = [integer("a size", size, least=0) for size in self.sizes]
        scales = [size / n if size and n else 1.0 for size, n in zip(sizes, lengths, strict=True)]
        if (pick := _POLICIES[choice("aspect_ratio", self.aspect_ratio, _POLICIES)]) is None:
            return sizes, scales
        return [int(pick(scales) * n + 0.5) for n in lengths], [pick(scales)] * len(lengths)


def _as_meant(number: float) -> float:
    """The simple fraction that a float32 stands for, such as 1/3, or else the number itself."""
    fraction = float(Fraction(number).limit_denominator(_LARGEST_DENOMINATOR))
    return fraction if float(np.float32(fraction)) == number else number


def _stored_like(apply: Apply, y: Any, x: Any) -> Any:
    """y in the type of x. A cubic overshoots, so integers saturate."""
    if is_float(y.dtype) and not is_float(x.dtype):
        return apply(SaturatingCast(x.dtype.name), y)
    return typed_like(apply, y, x)


def _evaluated(layer: Layer, array: Array) -> Array:
    return layer.evaluate(CPU, array)[0]
