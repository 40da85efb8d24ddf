"""Turns what callers pass into NumPy arrays, without a copy where there is memory to share."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import DTypeError, ShapeError
from tilewright.operations.dlpack import from_dlpack
from tilewright.operations.parameters import show

Array: TypeAlias = NDArray[Any]


def as_array(name: str, value: Any) -> Array:
    """`name` is what an error calls the value, such as "conv: x"."""
    if type(value) is np.ndarray:
        return value
    if hasattr(value, "_mask") and np.ma.is_masked(value):
        raise DTypeError(f"{name} has masked elements, which mean nothing here; use .filled(value)")
    try:
        if isinstance(value, np.ndarray | np.generic):
            array = np.asarray(value)
        elif hasattr(value, "__dlpack__"):
            array = from_dlpack(value)
        else:
            array = np.asarray(memoryview(value) if isinstance(value, bytes) else value)
    except DTypeError as error:
        raise DTypeError(f"{name}: {error}") from None
    except ValueError as error:
        raise ShapeError(f"{name} is not a rectangular array: {error}") from error
    except (TypeError, BufferError, RuntimeError) as error:
        raise DTypeError(f"{name} ({type(value).__name__}) cannot be read: {error}") from error
    if array.dtype.kind in "OSU":
        raise DTypeError(f"{name} must be an array of numbers, got {show(value)}")
    is_list_of_flags = isinstance(value, list | tuple) and array.dtype.kind == "b"
    return array.astype(np.int64) if is_list_of_flags else array
