"""A filter's `input` and `output`, in all the forms that SciPy takes."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from tilewright.compat.ndimage.errors import FilterError
from tilewright.errors import ArgumentError, DTypeError, ShapeError
from tilewright.operations.elements import DType, is_real
from tilewright.operations.intake import Array, as_array, dask_array_in, is_dask
from tilewright.operations.parameters import show
from tilewright.runtime.primitive import writable


def as_input(name: str, value: Any) -> Any:
    """The input as a NumPy or a Dask array."""
    if type(value) is np.ndarray:
        return value
    if (lazy := dask_array_in(value)) is not None:
        if np.isnan(lazy.shape).any():
            raise ShapeError(
                f"{name}: input has the unknown shape {lazy.shape}: "
                "call its compute_chunk_sizes() first"
            )
        return lazy
    array = as_array(f"{name}: input", value)
    # `as_array` takes a list of flags for numbers.
    return np.asarray(value) if isinstance(value, list | tuple) else array


def as_output(name: str, x: Any, output: Any) -> tuple[Array | None, DType]:
    """The array to fill, if the caller gave one, and the type of the result."""
    if output is None:
        return None, _result_type(name, x.dtype, None)
    if isinstance(output, type | np.dtype | str):
        return None, _result_type(name, x.dtype, _named_type(name, output))
    if type(output) is not np.ndarray and dask_array_in(output) is not None:
        raise ArgumentError(f"{name}: output cannot be a Dask array, which has no memory to fill")
    if is_dask(x):
        raise ArgumentError(
            f"{name}: the result for a Dask array is lazy, so output can only be a type. "
            "Use dask.array.store(result, output)."
        )
    target = writable(f"{name}: output", output)
    if target.shape != x.shape:
        raise FilterError(f"{name}: output has shape {target.shape}, but input has {x.shape}")
    return target, _result_type(name, x.dtype, target.dtype)


def _named_type(name: str, output: Any) -> DType:
    try:
        dtype: DType = np.dtype(output)
    except (TypeError, ValueError, SyntaxError):
        raise DTypeError(f"{name}: output {show(output)} is not a type") from None
    return dtype


@lru_cache(maxsize=256)
def _result_type(name: str, own: DType, asked: DType | None) -> DType:
    result = own.newbyteorder("=") if asked is None else asked
    for label, dtype in (("input", own), ("output", result)):
        if not (dtype.char in "FD" or (is_real(dtype) and dtype.itemsize <= 8)):
            raise DTypeError(f"{name}: {label} must hold numbers of at most 64 bits, got {dtype}")
    if (own.kind == "c") != (result.kind == "c"):
        raise FilterError(
            f"{name}: input and output must be both real or both complex, got {own} and {result}"
        )
    return result
