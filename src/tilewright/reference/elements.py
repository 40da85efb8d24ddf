"""From stored elements to the numbers that they stand for, and back."""

from __future__ import annotations

import numpy as np

from tilewright.operations.intake import Array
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

    Quantised ones saturate, and NaN gives the lowest.
    """
    with np.errstate(all="ignore"):
        if spec.quantization is None:
            return np.asarray(numbers).astype(spec.dtype, copy=False)
        scales, zero_points = spec.quantization.broadcast(spec.ndim)
        if rounding == "armnn":
            dtype = np.float32 if spec.dtype.itemsize <= 2 else np.float64
            steps = np.divide(numbers, scales, dtype=dtype).astype(np.float64)
            whole = np.trunc(steps)
            steps = whole + np.sign(steps) * (abs(steps - whole) >= 0.5)
        else:
            steps = (np.floor if rounding == "down" else np.rint)(numbers / scales)
        limits = np.iinfo(spec.dtype)
        return np.asarray(np.fmax(steps + zero_points, limits.min).clip(max=limits.max), spec.dtype)
