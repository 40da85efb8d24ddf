"""The arrays that a graph is given: their checks, and their conversion to its types."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilewright.errors import DTypeError, ShapeError
from tilewright.graph.structure import Input
from tilewright.operations.elements import DType, is_float
from tilewright.operations.intake import Array
from tilewright.operations.specs import Shape, TensorSpec, spec_of
from tilewright.runtime.arrays import allocator


def checked_shape(name: str, shape: Shape, declared: Input) -> Shape:
    wanted = shape if declared.shape is None else declared.shape
    pairs = zip(shape, wanted, strict=False)
    if len(shape) != len(wanted) or any(type(w) is int and w != n for n, w in pairs):
        raise ShapeError(f"input {name!r} has shape {shape}, but the model takes {declared}")
    return shape


def planned_form(name: str, array: Array, declared: Input) -> tuple[DType, Shape]:
    """The type and the memory order in which a graph reads an array, which is checked."""
    dtype: Any = array.dtype if declared.dtype is None else declared.dtype
    if array.dtype == dtype and array.flags.c_contiguous:
        order = tuple(range(array.ndim))
    else:
        given = spec_of(f"run: input {name!r}", array)
        is_integer = given.dtype.kind in "iu" and dtype.kind in "iu"
        if not (is_integer or is_float(dtype) or np.can_cast(given.dtype, dtype)):
            raise DTypeError(f"input {name!r} has type {given.dtype}, but the model takes {dtype}")
        order = given.order
    checked_shape(name, array.shape, declared)
    return dtype, order


def lies_ready(array: Array, dtype: DType, order: Shape) -> bool:
    return array.dtype == dtype and array.transpose(order).flags.c_contiguous


def converted(name: str, array: Array, dtype: DType, order: Shape) -> Array:
    """A dense copy of an input, in a type and a memory order."""
    copy = allocator(TensorSpec(array.shape, dtype, order))()
    with np.errstate(all="ignore"):
        copy[...] = array
    if not np.can_cast(array.dtype, dtype):
        lost = array[np.isinf(copy) if is_float(dtype) else array != copy]
        if (lost := lost[np.isfinite(lost)]).size:
            raise DTypeError(
                f"input {name!r} has values that the model's {dtype} cannot hold, such as {lost[0]}"
            )
    return copy
