"""Changes of element type that round and saturate. Booleans count as the integers 0 and 1."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilewright.functions.elementwise import elementwise
from tilewright.operations.elements import DType, is_float, nearest_integer, range_of
from tilewright.operations.intake import Array, is_dask


def converted(x: Any, dtype: DType, out: Array | None = None) -> Any:
    """A NumPy or Dask array in a type, which is `x` itself if it has that. It may use `out`."""
    if x.dtype == dtype:
        return x
    if dtype.kind == "b":
        return x > 0.5
    if is_float(x.dtype) or is_float(dtype):
        return elementwise(x, dtype=dtype.name, out=out)  # only a name makes the call remembered
    if not np.can_cast(x.dtype, dtype):  # not by way of float64, which would round 64 bits
        (low, high), (own_low, own_high) = range_of(dtype), range_of(x.dtype)
        x = x.clip(max(low, own_low), min(high, own_high))
    return x.astype(dtype)


def nearest(number: float, dtype: DType) -> float:
    """What a number becomes in a type. Among integers, NaN becomes the lowest."""
    if is_float(dtype):
        with np.errstate(all="ignore"):
            return float(dtype.type(number))
    return nearest_integer(number, dtype)


def as_complex(real: Any, imag: Any, dtype: DType) -> Any:
    """The complex array with these parts. `real + 1j * imag` would turn an infinity into NaN."""
    if is_dask(real):
        meta = np.empty((0,) * real.ndim, dtype)
        return real.map_blocks(as_complex, imag.rechunk(real.chunks), dtype, meta=meta)
    joined = np.empty(real.shape, dtype)
    joined.real, joined.imag = real, imag
    return joined
