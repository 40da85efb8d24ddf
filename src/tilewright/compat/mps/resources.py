"""What images, matrices and vectors share."""

from __future__ import annotations

from typing import Any, Self

import numpy as np

from tilewright.operations.intake import Array, as_array
from tilewright.runtime.primitive import writable


class Resource:
    """The base of images, matrices and vectors, which view an array without a copy."""

    def __init__(self, source: Any) -> None:
        self._array = as_array(f"{type(self).__name__}: the array", source)
        self._lender = source

    @property
    def array(self) -> Array:
        return self._array

    @classmethod
    def _of(cls, name: str, value: Any, is_result: bool = False) -> Self:
        """A kernel's argument, which may be a bare array."""
        if is_result:
            writable(name, value.array if isinstance(value, cls) else value)
        if isinstance(value, cls):
            return value
        return cls(value if is_result else _numbers(name, value))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype, copy=copy)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of shape {self._array.shape} and type {self._array.dtype}>"


def _numbers(name: str, value: Any) -> Array:
    """An array that is only read. Python's integers become floats, as they do everywhere."""
    array = as_array(name, value)
    is_listed = isinstance(value, list | tuple) and array.dtype.kind == "i"
    return array.astype(np.float64) if is_listed else array
