"""The types of elements, and the types that arithmetic on them is done in."""

from __future__ import annotations

import importlib
import math
from typing import Any, TypeAlias

import numpy as np

from tilewright.errors import DTypeError
from tilewright.operations.parameters import show

DType: TypeAlias = np.dtype[Any]

FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
INT32: DType = np.dtype(np.int32)


def bfloat16() -> DType:
    """The bfloat16 type, from ml_dtypes, since NumPy has none."""
    try:
        dtype: DType = np.dtype(importlib.import_module("ml_dtypes").bfloat16)
    except ImportError:
        raise DTypeError("bfloat16 needs ml_dtypes: pip install ml_dtypes") from None
    return dtype


def is_bfloat16(dtype: DType) -> bool:
    return dtype.type.__name__ == "bfloat16"


def is_half(dtype: DType) -> bool:
    """Whether a type is float16 or bfloat16."""
    return dtype.itemsize == 2 and is_float(dtype)


def is_float(dtype: DType) -> bool:
    return dtype.char in "efdg" or is_bfloat16(dtype)


def is_real(dtype: DType) -> bool:
    return dtype.kind in "biu" or is_float(dtype)


def as_dtype(name: str, value: Any) -> DType:
    """The real type that a caller's value names, in the machine's byte order."""
    if isinstance(value, str) and value == "bfloat16":
        return bfloat16()
    try:
        dtype: DType = np.dtype(value)
    except (TypeError, ValueError, SyntaxError):
        raise DTypeError(f"{name}: {show(value)} is not a type") from None
    if not is_real(dtype):
        raise DTypeError(f"{name}: the type must be one of real numbers, got {dtype}")
    return bfloat16() if is_bfloat16(dtype) else np.dtype(f"{dtype.kind}{dtype.itemsize}")


def compute_type(name: str, dtype: DType) -> DType:
    """The type that an operation works in when its first input has this one."""
    if dtype.itemsize > FLOAT64.itemsize:
        raise DTypeError(f"{name} has type {dtype}; convert it to float32 or float64")
    return FLOAT32 if dtype.itemsize <= 2 or dtype == FLOAT32 else FLOAT64


def range_of(dtype: DType) -> tuple[float, float]:
    """The least and the greatest number of a type."""
    if is_float(dtype):
        return -math.inf, math.inf
    return (0, 1) if dtype.kind == "b" else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def nearest_integer(number: float, dtype: DType) -> int:
    """The integer of a type that is nearest to a number. NaN gives the lowest."""
    low, high = range_of(dtype)
    return round(low if math.isnan(number) else min(max(number, low), high))


def lowest(dtype: DType) -> float:
    """The least finite value of a floating-point type."""
    return -(2 - 2.0**-7) * 2.0**127 if is_bfloat16(dtype) else float(np.finfo(dtype).min)
