"""Layers between real numbers and the integers that stand for them.

A graph's tensors are plain arrays, so scales and zero points are inputs like any other. Where they
are constant, a rewrite hands them to the kernels beside them.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

import numpy as np

from tilewright.errors import ArgumentError, DTypeError, ShapeError
from tilewright.graph.layers.base import Apply, Bound, Composite, Glue, Kernel, Specs, as_axis, like
from tilewright.graph.layers.indexing import Gather
from tilewright.graph.layers.views import Reshape
from tilewright.operations import dynamic_quantization, lookup
from tilewright.operations.elements import FLOAT32, DType, is_float
from tilewright.operations.intake import Array
from tilewright.operations.operation import Operation
from tilewright.operations.parameters import choice, integer
from tilewright.operations.promotion import Element
from tilewright.operations.quantization import QUANTIZED_TYPES, Quantization
from tilewright.operations.specs import TensorSpec
from tilewright.runtime.engine import Engine


class Quantize(Glue):
    """round(x / scale) + zero_point, in the type of the zero point and limited to its range.

    The scale and the zero point broadcast against x. Halves go to the even step, or away from
    zero if `rounding` is "armnn".
    """

    rounding: str = "half_even"

    def result(self, x: TensorSpec, scale: TensorSpec, zero_point: TensorSpec) -> TensorSpec:
        choice("rounding", self.rounding, ("half_even", "armnn"))
        _check(x, zero_point.dtype, scale, zero_point)
        return like(x, x.shape, zero_point.dtype)

    def compute(self, x: Array, scale: Array, zero_point: Array, out: Array) -> None:
        if not (is_valid := np.isfinite(scale) & (scale > 0)).all():
            raise ArgumentError(f"a scale must be positive and finite, got {scale[~is_valid][0]}")
        steps = np.empty_like(out, np.promote_types(out.dtype, _widened(scale.dtype)))
        np.divide(x, scale, out=steps, dtype=scale.dtype, casting="unsafe")
        if self.rounding == "armnn":
            almost_half = np.nextafter(steps.dtype.type(0.5), steps.dtype.type(0))
            np.trunc(steps + np.copysign(almost_half, steps), out=steps)
        np.add(np.rint(steps, out=steps), zero_point, out=steps)
        limits = np.iinfo(out.dtype)
        np.fmin(np.fmax(steps, limits.min, out=steps), limits.max, out=out, casting="unsafe")


class Dequantize(Glue):
    """(q - zero_point) * scale, in the type of the scale. Both broadcast against q."""

    def result(self, q: TensorSpec, scale: TensorSpec, zero_point: TensorSpec) -> TensorSpec:
        _check(q, q.dtype, scale, zero_point)
        return like(q, q.shape, scale.dtype)

    def compute(self, q: Array, scale: Array, zero_point: Array, out: Array) -> None:
        steps = np.subtract(q, zero_point, dtype=_widened(scale.dtype))
        np.multiply(steps, scale, out=out, casting="unsafe")


class DynamicQuantize(Kernel):
    """float32 as uint8, then the scale and the zero point that just cover its range and 0."""

    def operation(self, *inputs: Any, out: Any = None) -> Operation:
        (x,) = inputs
        return dynamic_quantization.DynamicQuantize(x, out=out)


class Lookup(Kernel, is_saved=False):
    """For bytes x and a table of 256, the entry for each."""

    def operation(self, *inputs: Any, out: Any = None) -> Operation:
        return lookup.Lookup(*inputs, out=out)


class Spread(Composite):
    """Scales or zero points, made to broadcast against the second input.

    A row lies along `axis`. With a `block`, each number serves that many places along it.
    """

    ignores_values_of = (1,)

    axis: int = 1
    block: int = 0

    def expand(self, apply: Apply, numbers: Any, x: Any) -> Any:
        if all(size == 1 for size in numbers.shape):
            return apply(Reshape(()), numbers)
        axis = as_axis(self.axis, x.ndim)
        if block := integer("block", self.block, least=0):
            return apply(Gather(axis), numbers, np.arange(x.shape[axis]) // block)
        trailing = (1,) * (x.ndim - 1 - axis) if numbers.ndim == 1 else ()
        return apply(Reshape((*numbers.shape, *trailing)), numbers)


class OnIntegers(Kernel, is_saved=False):
    """A kernel that reads some inputs as quantised, and perhaps quantises its first result."""

    kernel: Kernel
    reads: tuple[Quantization | None, ...]  # the quantisation of each input
    writes: Element | None = None
    rounding: str = "half_even"  # how the first result is rounded

    def __post_init__(self) -> None:
        """Skip the check of the fields: they are never saved, so they need not be plain."""

    def operation(self, *inputs: Any, out: Any = None) -> Operation:
        y, *others = out or self.infer(*inputs)
        y = y._changed(quantization=self.writes and self.writes.quantization)
        operation = self.kernel.operation(*self._inputs(inputs), out=(y, *others))
        is_usual = self.rounding == "half_even" or "rounding" not in operation._arguments
        return operation if is_usual else operation._replace(rounding=self.rounding)

    def infer(self, *inputs: TensorSpec) -> Specs:
        y, *others = self.kernel.infer(*self._inputs(inputs))
        return [like(y, y.shape, self.writes and self.writes.dtype), *others]

    def bind(
        self, engine: Engine, inputs: Specs, outputs: Specs, constant: Collection[int]
    ) -> Bound:
        return super().bind(engine, self._inputs(inputs), outputs, constant)

    def _inputs(self, specs: Specs) -> Specs:
        return [spec._changed(quantization=q) for spec, q in zip(specs, self.reads, strict=True)]

    def __str__(self) -> str:
        sides = {"from": any(self.reads), "to": self.writes}
        return f"{self.kernel} {' and '.join(side for side in sides if sides[side])} quantised"


def _check(x: TensorSpec, integers: DType, scale: TensorSpec, zero_point: TensorSpec) -> None:
    if integers not in QUANTIZED_TYPES or zero_point.dtype != integers:
        raise DTypeError(
            f"the integers and the zero point must share one of the types "
            f"{', '.join(map(str, QUANTIZED_TYPES))}; got {integers} and {zero_point.dtype}"
        )
    if not is_float(scale.dtype):
        raise DTypeError(f"the scale must have a floating-point type, got {scale.dtype}")
    for name, spec in (("scale", scale), ("zero point", zero_point)):
        pairs = zip(spec.shape[::-1], x.shape[::-1], strict=False)
        if spec.ndim > x.ndim or any(size not in (1, whole) for size, whole in pairs):
            raise ShapeError(f"a {name} of shape {spec.shape} does not broadcast to {x.shape}")


def _widened(dtype: DType) -> DType:
    return FLOAT32 if dtype.itemsize < FLOAT32.itemsize else dtype
