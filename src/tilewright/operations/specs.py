"""Descriptions of arrays: shape, element type and memory order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import zip_longest
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from tilewright.errors import ArgumentError, DTypeError, ShapeError
from tilewright.operations.device_arrays import DeviceView
from tilewright.operations.elements import as_dtype, is_real
from tilewright.operations.intake import Array, as_any_array
from tilewright.operations.parameters import choice, integer, is_sequence, show
from tilewright.operations.quantization import Quantization, Quantized

Shape: TypeAlias = tuple[int, ...]
Order: TypeAlias = str | Sequence[int]

MOST_AXES = 32
LARGEST_BYTES = 1 << 44


@dataclass(frozen=True, init=False, repr=False)
class TensorSpec:
    """The shape, element type and memory order of an array.

    `order` is "C", "F", "channels_last" (axis 1 varies fastest), the axes from slowest to fastest,
    or "any", which leaves it to the plan. `strides`, in elements, describes a view instead.
    `tw.Quantized(spec, scale, zero_point)` describes a quantised array; its `quantization` then
    shows in the specs of an operation.
    """

    shape: Shape
    dtype: np.dtype[Any]
    strides: Shape | None  # None for "any"; 0 along an axis of one element
    quantization: Quantization | None

    def __init__(
        self,
        shape: Sequence[int],
        dtype: DTypeLike = "float32",
        order: Order = "C",
        *,
        strides: Sequence[int] | None = None,
        quantization: Quantization | None = None,
    ) -> None:
        shape, dtype = as_shape("TensorSpec: shape", shape), as_dtype("TensorSpec", dtype)
        if quantization is not None:
            if not isinstance(quantization, Quantization):
                raise ArgumentError(
                    f"TensorSpec: quantization must be another spec's, got {show(quantization)}. "
                    "Use tw.Quantized(spec, scale, zero_point)."
                )
            quantization = quantization.fitted("TensorSpec", shape, dtype)
        is_view = strides is not None
        if strides is not None:
            if not is_sequence(strides) or len(strides) != len(shape):
                raise ShapeError(f"TensorSpec: strides {show(strides)} do not fit shape {shape}")
            strides = [integer("TensorSpec: a stride", stride) for stride in strides]
        elif not (isinstance(order, str) and order == "any"):
            strides = dense_strides(shape, _as_axes(order, len(shape)))
        if strides is not None:
            empty = 0 in shape
            strides = tuple(
                0 if empty or n == 1 else s for n, s in zip(shape, strides, strict=True)
            )
        vars(self).update(shape=shape, dtype=dtype, strides=strides, quantization=quantization)
        counts = math.prod(n or 1 for n in shape), self.span if is_view else 0
        if any(count * dtype.itemsize > LARGEST_BYTES for count in counts):
            raise ShapeError(f"an array of shape {shape} and type {dtype} is over the 16 TiB limit")

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def order(self) -> Shape:
        """The axes from slowest to fastest. Where several orders fit, the most usual one."""
        axes = range(self.ndim)
        if self.strides is None:
            return tuple(axes)
        steps = [abs(stride) for stride in self.strides]
        telling = [axis for axis in axes if steps[axis]]
        by_step = sorted(telling, key=lambda axis: -steps[axis])
        for usual in _usual_orders(self.ndim).values():
            if [axis for axis in usual if steps[axis]] == by_step:
                return usual
        return tuple(by_step.pop(0) if steps[axis] else axis for axis in axes)

    @property
    def steps(self) -> Shape:
        """The strides in elements. It raises while the order is still "any"."""
        if self.strides is None:
            raise ArgumentError(f"{self} has no strides until it is planned: see plan.specs")
        return self.strides

    @property
    def span(self) -> int:
        """How many elements lie between the lowest address and the highest, both included."""
        return 1 + sum((n - 1) * abs(s) for n, s in zip(self.shape, self.steps, strict=True))

    def _changed(self, **changes: Any) -> TensorSpec:
        """A copy of the spec with some arguments changed. An `order` replaces the strides."""
        own = {"shape": self.shape, "dtype": self.dtype, "quantization": self.quantization}
        memory = {} if "order" in changes else {"order": "any", "strides": self.strides}
        arguments: dict[str, Any] = own | memory | changes
        return TensorSpec(**arguments)

    def __repr__(self) -> str:
        if self.strides is None:
            memory = ", order='any'"
        elif self == dense(self):
            memory = "" if self.order == tuple(range(self.ndim)) else f", order={self.order}"
        else:
            memory = f", strides={self.strides}"
        plain = f"TensorSpec({self.shape}, '{self.dtype}'{memory})"
        return f"Quantized({plain}, {self.quantization})" if self.quantization else plain


def as_shape(name: str, shape: Any) -> Shape:
    if getattr(shape, "ndim", 0) > 1:
        raise ShapeError(f"{name} must be a shape, such as {tuple(shape.shape)}, and not an array")
    if not is_sequence(shape) or len(shape) > MOST_AXES:
        raise ShapeError(
            f"{name} must be a sequence of at most {MOST_AXES} sizes, got {show(shape)}"
        )
    try:
        return tuple(integer("a size", size, least=0) for size in shape)
    except ArgumentError as error:
        raise ShapeError(f"{name} is {show(shape)}, but {error}") from None


def check_broadcast(name: str, shape: Shape, result: Shape, whose: str = "result's") -> None:
    pairs = zip(shape[::-1], result[::-1], strict=False)
    if len(shape) > len(result) or any(size not in (1, whole) for size, whole in pairs):
        raise ShapeError(
            f"{name} has shape {shape}, which does not broadcast to the {whose} {result}"
        )


def broadcast_shapes(*shapes: Sequence[int]) -> Shape:
    """NumPy's function of this name, for sizes that may be symbolic."""
    result: list[int] = []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
        first, *others = [size for size in sizes if size != 1] or [1]
        if first < 0 or any(size != first for size in others):
            raise ShapeError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
        result.append(first)
    return tuple(reversed(result))


def dense_strides(shape: Sequence[int], order: Sequence[int]) -> Shape:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


def dense(spec: TensorSpec, dtype: DTypeLike | None = None) -> TensorSpec:
    """The spec of a copy: the same memory order with no gaps, and perhaps a plain type."""
    order = "any" if spec.strides is None else spec.order
    return spec._changed(order=order) if dtype is None else TensorSpec(spec.shape, dtype, order)


def converted(spec: TensorSpec, dtype: np.dtype[Any]) -> TensorSpec:
    """The spec of an array after conversion to `dtype`: a dense copy, if the type changes."""
    return spec if spec.dtype == dtype else dense(spec, dtype)


def overlaps_itself(spec: TensorSpec) -> bool:
    """Whether two elements may share an address, as in a broadcast or a sliding window."""
    reach = 1
    for step, size in sorted(zip(map(abs, spec.steps), spec.shape, strict=True)):
        if size > 1 and step < reach and spec.size:
            return True
        reach += (size - 1) * step
    return False


def spec_of(name: str, array: Array | DeviceView) -> TensorSpec:
    """The spec of an array, or of a dense copy if kernels cannot read it in place."""
    if not is_real(array.dtype):
        raise DTypeError(f"{name} must hold real numbers, got type {array.dtype}")
    item = array.dtype.itemsize
    whole = all(n == 1 or s % item == 0 for n, s in zip(array.shape, array.strides, strict=True))
    spec = TensorSpec(array.shape, array.dtype, strides=[s // item for s in array.strides])
    return spec if whole and array.dtype.isnative else dense(spec)


def describe(name: str, value: Any) -> TensorSpec:
    """The spec of an operation's argument, which is a spec or an example of its arrays."""
    if isinstance(value, TensorSpec):
        return value
    if isinstance(value, Quantized):
        return describe(name, value.q)._changed(quantization=value._quantization)
    spec = spec_of(name, as_any_array(name, value))
    return dense(spec) if overlaps_itself(spec) else spec


@cache
def _usual_orders(rank: int) -> dict[str, Shape]:
    axes = tuple(range(rank))
    return {
        "C": axes,
        "channels_last": (*axes[:1], *axes[2:], *axes[1:2]),
        "last_axis_second": (*axes[:1], *axes[1:][-1:], *axes[1:-1]),
        "F": axes[::-1],
    }


def _as_axes(order: Any, rank: int) -> Shape:
    axes = tuple(range(rank))
    if not is_sequence(order):
        names = ("C", "F", "channels_last", "any")
        return _usual_orders(rank)[choice("TensorSpec: order", order, names)]
    given = tuple(integer("TensorSpec: an axis", axis) for axis in order[: rank + 1])
    if tuple(sorted(given)) != axes:
        raise ArgumentError(f"TensorSpec: order {show(order)} must name each of {rank} axes once")
    return given
