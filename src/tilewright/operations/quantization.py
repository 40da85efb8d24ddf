"""Integers that stand for real numbers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn, TypeAlias, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from tilewright.errors import ArgumentError, DTypeError, ShapeError
from tilewright.lazy import lazy
from tilewright.operations.elements import DType, as_dtype, is_real
from tilewright.operations.intake import Array, as_any_array, as_array
from tilewright.operations.parameters import integer, is_sequence, show

T = TypeVar("T")
# (scale, zero_point, dtype), or those and an axis.
Quantize: TypeAlias = tuple[Any, ...] | None

QUANTIZED_TYPES = tuple(map(np.dtype, ("uint8", "int8", "uint16", "int16", "int32")))
ROUNDINGS = ("half_even", "armnn", "down")

_FLOAT32 = np.finfo(np.float32)


@dataclass(frozen=True)
class Quantization:
    """real = (integer - zero_point) * scale, per tensor or for each index along `axis`.

    `of` makes one from what a caller gave. Scales are values of float32.
    """

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int | None = None

    @classmethod
    def of(cls, name: str, scale: Any, zero_point: Any, axis: Any = None) -> Quantization:
        scales, zero_points = _scales(name, scale), _zero_points(name, zero_point)
        axis = None if axis is None else integer(f"{name}: axis", axis)
        count = max(len(scales), len(zero_points))
        if {len(scales), len(zero_points)} - {1, count}:
            raise ShapeError(f"{name}: {len(scales)} scales, but {len(zero_points)} zero points")
        if count == 1:
            return cls(scales, zero_points)
        if axis is None:
            raise ArgumentError(f"{name}: {count} scales or zero points need an axis to lie along")
        return cls(scales * (count // len(scales)), zero_points * (count // len(zero_points)), axis)

    def fitted(self, name: str, shape: tuple[int, ...], dtype: DType) -> Quantization:
        """This quantisation, checked against an array and with a non-negative axis."""
        if dtype not in QUANTIZED_TYPES:
            names = ", ".join(map(str, QUANTIZED_TYPES))
            raise DTypeError(f"{name}: quantised values have one of the types {names}; got {dtype}")
        limits = np.iinfo(dtype)
        low, high = (0, 0) if dtype.itemsize > 2 else (limits.min, limits.max)
        for zero_point in (min(self.zero_points), max(self.zero_points)):
            if not low <= zero_point <= high:
                allowed = f"from {low} to {high}" if high else "0"
                raise ArgumentError(
                    f"{name}: a zero point of {dtype} must be {allowed}, got {zero_point}"
                )
        if self.axis is None:
            return self
        if not -len(shape) <= self.axis < len(shape) or shape[self.axis] != len(self.scales):
            raise ShapeError(
                f"{name}: {len(self.scales)} scales do not fit axis {self.axis} of shape {shape}"
            )
        if self.axis >= 0:
            return self
        return Quantization(self.scales, self.zero_points, self.axis + len(shape))

    def broadcast(self, rank: int) -> tuple[Array, Array]:
        """The scales and the zero points, shaped to broadcast against their array."""
        shape = [-1 if axis == self.axis else 1 for axis in range(rank)]
        return np.reshape(self.scales, shape), np.reshape(self.zero_points, shape)

    @lazy
    def _hash(self) -> int:
        return hash((self.scales, self.zero_points, self.axis is not None and self.axis + 1))

    def __hash__(self) -> int:  # every call asks, and there may be thousands of scales
        return self._hash

    def __str__(self) -> str:
        if self.axis is None:
            return f"scale={np.float32(self.scales[0])!s}, zero_point={self.zero_points[0]}"
        return f"scale={show(self.scales)}, zero_point={show(self.zero_points)}, axis={self.axis}"


class _Whole(Quantization):
    """Integers of any type that stand for themselves."""

    def fitted(self, name: str, shape: tuple[int, ...], dtype: DType) -> Quantization:
        return self


# What engines take a plain integer result for. No caller sees it, and it equals no caller's.
WHOLE: Quantization = _Whole((1.0,), (0,))


class Quantized:
    """An array of integers `q` that stands for (q - zero_point) * scale. It does not copy `q`.

    Args:
        q: Integers of 8 or 16 bits, or int32 with a zero point of 0. For an operation, a
            `TensorSpec` of them will do.
        scale: A positive number, or one for each index along `axis`. It is rounded to float32.
        zero_point: The integer that stands for 0, or one for each index along `axis`.
        axis: The axis along which the scale or the zero point varies.
    """

    __slots__ = ("_lender", "_q", "_quantization")

    def __init__(self, q: Any, scale: Any, zero_point: Any = 0, axis: int | None = None) -> None:
        is_described = isinstance(getattr(q, "dtype", None), np.dtype)
        if isinstance(q, Quantized):
            raise DTypeError("Quantized: q is quantised already; its integers are q.q")
        self._q = q if is_described else as_any_array("Quantized: q", q)
        self._lender = q  # the caller's array, for `mark_written`
        quantization = Quantization.of("Quantized", scale, zero_point, axis)
        self._quantization = quantization.fitted(
            "Quantized", self.shape, self.dtype.newbyteorder("=")
        )

    @classmethod
    def _of(cls, q: Any, quantization: Quantization) -> Quantized:
        """Wrap integers and a quantisation that is known to fit them, without any check."""
        made = cls.__new__(cls)
        made._lender, made._q, made._quantization = q, q, quantization
        return made

    @property
    def q(self) -> Any:
        return self._q

    @property
    def scale(self) -> Any:
        """The scale: a float, or with an `axis` an array of float32."""
        scales = self._quantization.scales
        return scales[0] if self.axis is None else np.array(scales, np.float32)

    @property
    def zero_point(self) -> Any:
        """The zero point: an int, or with an `axis` an array of the type of `q`."""
        zero_points = self._quantization.zero_points
        return zero_points[0] if self.axis is None else np.array(zero_points, self.dtype)

    @property
    def axis(self) -> int | None:
        return self._quantization.axis

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._q.shape)

    @property
    def dtype(self) -> DType:
        """The type of the integers."""
        return np.dtype(self._q.dtype)

    def dequantize(self) -> Array:
        """The real numbers, as float32. For a large array, `tw.elementwise` is quicker."""
        scales, zero_points = self._quantization.broadcast(len(self.shape))
        steps = np.subtract(as_array("Quantized: q", self._q), zero_points, dtype=np.float32)
        return np.asarray(steps * scales.astype(np.float32))

    def __array__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise DTypeError(
            "a Quantized is no plain array: use .dequantize() for its real numbers, "
            "or .q for its integers"
        )

    def __reduce__(self) -> tuple[type[Quantized], tuple[Any, ...]]:
        return Quantized, (self.q, self.scale, self.zero_point, self.axis)

    def __repr__(self) -> str:
        return f"Quantized({self._q!r}, {self._quantization})"


Tensor: TypeAlias = ArrayLike | Quantized


def bare(value: Any) -> Any:
    """The integers of a `Quantized`, or any other value as it is."""
    return value.q if type(value) is Quantized else value


def with_scale(array: T, quantization: Quantization | None) -> T | Quantized:
    """The inverse of `bare`, for a quantisation that is known to fit."""
    return Quantized._of(array, quantization) if quantization else array


def as_quantize(name: str, given: Any) -> tuple[DType, Quantization]:
    """The type and the quantisation that `quantize=` asks for, not yet checked against a shape."""
    if not isinstance(given, tuple | list) or len(given) not in (3, 4):
        raise ArgumentError(
            f"{name} must be (scale, zero_point, dtype), perhaps with an axis, got {show(given)}"
        )
    scale, zero_point, dtype, *axis = given
    return as_dtype(name, dtype), Quantization.of(name, scale, zero_point, *axis)


def _scales(name: str, given: Any) -> tuple[float, ...]:
    exact = _numbers(f"{name}: scale", given).astype(np.float64)
    is_valid = (exact >= _FLOAT32.smallest_normal) & (exact <= _FLOAT32.max)
    if not is_valid.all():
        raise ArgumentError(
            f"{name}: a scale must be positive, finite and in float32's normal range, "
            f"got {exact[~is_valid][0]}"
        )
    return tuple(exact.astype(np.float32).tolist())


def _zero_points(name: str, given: Any) -> tuple[int, ...]:
    numbers = _numbers(f"{name}: zero_point", given)
    if numbers.dtype.kind not in "iu":
        raise ArgumentError(f"{name}: a zero point must be an integer, got {show(given)}")
    return tuple(numbers.tolist())


def _numbers(name: str, given: Any) -> Array:
    """A number or a sequence of numbers, as a one-dimensional array."""
    is_numeric = is_sequence(given) or hasattr(given, "__float__")
    array = as_array(name, given) if is_numeric else None
    if array is None or not is_real(array.dtype) or array.ndim > 1 or not array.size:
        raise ArgumentError(f"{name} must be a number or a row of numbers, got {show(given)}")
    return array.ravel()
