"""The resizing of ONNX and TFLite, in terms of `tw.resize`."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from tilewright.errors import ArgumentError
from tilewright.graph.layers.arithmetic import Arithmetic, Elementwise, SaturatingCast, typed_like
from tilewright.graph.layers.base import Apply, Bound, Composite, Kernel, Layer, Specs, as_axes
from tilewright.operations import resize
from tilewright.operations.elements import is_float
from tilewright.operations.intake import Array
from tilewright.operations.parameters import choice, integer
from tilewright.operations.resize.conventions import CONVENTIONS
from tilewright.operations.resize.geometry import DECIMALS
from tilewright.operations.specs import Shape, TensorSpec
from tilewright.planning.lookup import CPU
from tilewright.runtime.engine import Engine
from tilewright.symbolic.sizes import call
from tilewright.symbolic.traces import is_symbolic, pinned

_LARGEST_DENOMINATOR = 1000
_EXACT_IN_FLOAT32 = 1 << 24
# The places and roundings under which output j, at a whole scale, is input j // scale.
_REPEATING = {
    ("asymmetric", "floor"),
    ("half_pixel", "round_prefer_floor"),
    ("half_pixel", "round_prefer_ceil"),
}
_POLICIES = {"stretch": None, "not_larger": min, "not_smaller": max}


class ResizeKernel(Kernel, is_saved=False):
    """`tw.resize` under a convention. Under ONNX's, its places are exact."""

    size: Sequence[int]
    axes: Sequence[int]
    scales: Sequence[float] | None = None
    region: Sequence[Sequence[float]] | None = None
    mode: str = "nearest"
    coordinates: str = "half_pixel"
    nearest: str | None = "round_prefer_floor"
    cubic_coefficient: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False
    convention: str = "onnx"

    def operation(self, *inputs: Any, out: Any = None) -> resize.Resize:
        (x,) = inputs
        arithmetic = "exact" if self.convention == "onnx" else None
        return resize.Resize(
            x, **vars(self), index_arithmetic=arithmetic, rounding="half_even", out=out
        )

    def bind(
        self, engine: Engine, inputs: Specs, outputs: Specs, constant: Collection[int]
    ) -> Bound:
        """A resize is planned for each size, so one that only repeats elements is a copy."""
        (x,), (y,) = inputs, outputs
        if not (is_symbolic(x) and is_float(x.dtype) and (repeats := self._repeats())):
            return super().bind(engine, inputs, outputs, constant)
        axes = []  # the size, the stride in x and the stride in y of each
        for axis, (size, read, written) in enumerate(zip(x.shape, x.steps, y.steps, strict=True)):
            times = repeats.get(axis, 1)
            axes += [(size, read, written * times), *[(times, 0, written)] * (times > 1)]
        shape, *strides = zip(*axes, strict=True)
        x, y = (TensorSpec(shape, x.dtype, strides=steps) for steps in strides)
        return Elementwise().bind(engine, [x], [y], ())

    def _repeats(self) -> dict[int, int] | None:
        """How often each element is repeated along each axis, if that is all that it does."""
        is_plain = self.mode == "nearest" and (self.coordinates, self.nearest) in _REPEATING
        if is_plain and self.scales and all(scale % 1 == 0 for scale in self.scales):
            return dict(zip(self.axes, map(int, self.scales), strict=True))
        return None


class Resize(Composite):
    """x at other `sizes` or `scales` along `axes`. The words and rules are those of ONNX.

    Under another `convention` of `tw.resize`, places are rounded as that system rounds them. A
    `rounding` of None takes the pixel that a sample lies in.
    """

    mode: str = "nearest"
    sizes: Sequence[int] | None = None
    scales: Sequence[float] | None = None
    axes: Sequence[int] | None = None
    coordinates: str = "half_pixel"
    rounding: str | None = "round_prefer_floor"
    cubic_coefficient: float = -0.75
    antialias: bool = False
    exclude_outside: bool = False
    aspect_ratio: str = "stretch"
    region: Sequence[float] | None = None  # all the starts, then all the ends
    outside_value: float = 0.0
    convention: str = "onnx"

    def expand(self, apply: Apply, x: Any) -> Any:
        kernel = self._kernel(x.shape)
        axes = kernel.operation(TensorSpec(x.shape, x.dtype)).geometry.axes
        if all(axis.is_unchanged for axis in axes):
            return x
        y = _stored_like(apply, apply(kernel, x), x)
        for axis in axes if kernel.region else ():
            places = axis.places().round(DECIMALS).reshape(-1, *[1] * (x.ndim - axis.number - 1))
            if (is_outside := (places < 0) | (places > axis.size - 1)).any():
                value = _stored_like(_evaluated, np.array(float(self.outside_value)), x)
                y = apply(Arithmetic("where"), is_outside, value, y)
        return y

    def _kernel(self, shape: Shape) -> ResizeKernel:
        axes = range(len(shape)) if self.axes is None else as_axes(self.axes, len(shape))
        given, count = self.sizes or self.scales or (), len(axes)
        if len(given) != count:
            raise ArgumentError(f"it needs {count} sizes or scales for shape {shape}, got {given}")
        region = None
        if self.region and self.coordinates == "tf_crop_and_resize":
            edges = [_as_meant(edge) for edge in self.region]
            region = list(zip(edges[:count], edges[count:], strict=True))
        sizes, scales = self._extents([shape[axis] for axis in axes])
        return ResizeKernel(
            sizes,
            axes,
            scales,
            region,
            self.mode,
            self.coordinates,
            self.rounding,
            self.cubic_coefficient,
            bool(self.antialias) and self.mode != "nearest",
            bool(self.exclude_outside),
            self.convention,
        )

    def _extents(self, lengths: Sequence[int]) -> tuple[Sequence[int], Sequence[float] | None]:
        """The number of outputs along each axis, and the scales unless they follow from those."""
        if not self.sizes:
            scales = pinned(self.scales) or ()
            if not all(0 < scale < math.inf for scale in scales):
                raise ArgumentError(f"scales must be positive and finite, got {scales}")
            sizes = list(map(_scaled_size, lengths, scales))
            return sizes, [_as_meant(scale) for scale in scales]
        sizes = [integer("a size", size, least=0) for size in self.sizes]
        if (pick := _POLICIES[choice("aspect_ratio", self.aspect_ratio, _POLICIES)]) is None:
            return sizes, None
        scale = pick(
            size / n if size and n else 1.0 for size, n in zip(sizes, lengths, strict=True)
        )
        return [int(scale * n + 0.5) for n in lengths], [scale] * len(lengths)


def _scaled_size(size: int, scale: float) -> int:
    """The number of outputs. A whole scale gives a formula that rewrites can see through."""
    if scale % 1 == 0 and size * int(scale) <= _EXACT_IN_FLOAT32:
        return size * int(scale)
    return call(CONVENTIONS["onnx"].scaled_size, size, scale)


def _as_meant(number: float) -> float:
    """The simple fraction that a float32 stands for, such as 1/3, or else the number itself."""
    fraction = float(Fraction(number).limit_denominator(_LARGEST_DENOMINATOR))
    return fraction if float(np.float32(fraction)) == number else number


def _stored_like(apply: Apply, y: Any, x: Any) -> Any:
    """y in the type of x. Integers saturate."""
    if is_float(y.dtype) and x.dtype.kind in "iu":
        return apply(SaturatingCast(x.dtype.name), y)
    return typed_like(apply, y, x)


def _evaluated(layer: Layer, array: Array) -> Array:
    return layer.evaluate(CPU, array)[0]
