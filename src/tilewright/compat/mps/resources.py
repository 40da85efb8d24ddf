"""What images, matrices and vectors share."""

from __future__ import annotations

import math
import mmap
from itertools import accumulate
from operator import mul
from typing import Any, Self

import numpy as np

from tilewright.compat.mps.devices import MTLBuffer
from tilewright.errors import ShapeError
from tilewright.operations.elements import DType
from tilewright.operations.intake import Array, as_array
from tilewright.operations.specs import Shape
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
        if isinstance(value, cls):
            return value
        if is_result:
            writable(name, value)
        return cls(value if is_result else _numbers(name, value))

    def synchronize(self, command_buffer: object) -> None:
        """Do nothing, since the array is in the host's memory whenever no kernel is running."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.array, dtype, copy=copy)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} of shape {self._array.shape} and type {self._array.dtype}>"


def numbers_in(name: str, value: Any, dtype: DType, shape: Shape | None = None) -> Array:
    """What MPS takes as a pointer, in a shape or else flat: an array, or bytes of a type.

    Neighbouring axes of an array may be merged. Any other shape would mean another layout.
    """
    if isinstance(value, MTLBuffer):
        value = value.contents().data
    if isinstance(value, bytes | bytearray | mmap.mmap) or _is_view_of_bytes(value):
        shape = shape or (len(value) // dtype.itemsize,)
        if len(value) != (size := math.prod(shape) * dtype.itemsize):
            raise ShapeError(f"{name} has {len(value)} bytes, but {shape} of {dtype} takes {size}")
        value = np.frombuffer(value, dtype)
    array = as_array(name, value)
    shape = shape or (array.size,)
    ends = {1, *accumulate(shape, mul)}
    if array.size != math.prod(shape) or not ends.issuperset(accumulate(array.shape, mul)):
        raise ShapeError(
            f"{name} has shape {array.shape}, but must have {shape}, or be flat in that order"
        )
    return array.reshape(shape)


def _is_view_of_bytes(value: object) -> bool:
    return isinstance(value, memoryview) and (value.itemsize, value.strides) == (1, (1,))


def _numbers(name: str, value: Any) -> Array:
    """An array that is only read. Python's integers become floats, as they do everywhere."""
    array = as_array(name, value)
    is_listed = isinstance(value, list | tuple) and array.dtype.kind == "i"
    return array.astype(np.float64) if is_listed else array
