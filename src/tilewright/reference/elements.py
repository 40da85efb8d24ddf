"""From stored elements to the numbers that they stand for, and back."""

from __future__ import annotations

import numpy as np

from tilewright.operations.elements import DType
from tilewright.operations.intake import Array
from tilewright.operations.quantization import WHOLE
from tilewright.operations.specs import TensorSpec


def decode(stored: Array, spec: TensorSpec) -> Array:
    """The real numbers that stored elements stand for, as float64."""
    numbers = np.asarray(stored).astype(np.float64, copy=False)
    if spec.quantization is None:
        return numbers
    scales, zero_points = spec.quantization.broadcast(spec.ndim)
    return np.asarray((numbers - zero_points) * scales)


def encode(numbers: Array, spec: TensorSpec, rounding: str) -> Array:
    """The elements of the spec's type nearest to some numbers.

    Integers saturate, and NaN gives the lowest.
    """
    numbers, dtype = np.asarray(numbers), spec.dtype
    with np.errstate(all="ignore"):
        if spec.quantization is None and (dtype.kind not in "iu" or numbers.dtype.kind != "f"):
            return numbers.astype(dtype, copy=False)
        steps, zero_points = numbers.astype(np.float64, copy=False), np.array(0)
        if spec.quantization and spec.quantization != WHOLE:
            scales, zero_points = spec.quantization.broadcast(spec.ndim)
            is_narrow = rounding == "armnn" and dtype.itemsize <= 2
            steps = np.divide(steps, scales, dtype=np.float32 if is_narrow else np.float64)
        return _saturated(_rounded(steps.astype(np.float64), rounding) + zero_points, dtype)


def _rounded(numbers: Array, rounding: str) -> Array:
    if rounding == "armnn":
        whole = np.trunc(numbers)
        return np.asarray(whole + np.sign(numbers) * (abs(numbers - whole) >= 0.5))
    return np.asarray((np.floor if rounding == "down" else np.rint)(numbers))


def _saturated(whole: Array, dtype: DType) -> Array:
    limits = np.iinfo(dtype)
    is_over = whole >= float(limits.max)  # which for 64 bits is one past the greatest integer
    inside = np.where(is_over, 0, np.fmax(whole, float(limits.min))).astype(dtype)
    return np.where(is_over, dtype.type(limits.max), inside)
