"""NumPy arrays that lie exactly as a spec says."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tilewright.errors import ArgumentError
from tilewright.operations.intake import Array
from tilewright.operations.specs import Shape, TensorSpec, overlaps_itself

CACHE_LINE = 64
_SMALLEST_ALIGNED_BYTES = 1 << 15  # below this, aligning costs more than it saves


def aligned_bytes(size: int, make: Callable[..., Array] = np.empty) -> Array:
    """Bytes that start on a cache line. Those of `np.zeros` cost nothing until they are used."""
    raw = make(size + CACHE_LINE, np.uint8)
    start = _to_next_line(raw)
    return raw[start : start + size]


def _to_next_line(raw: Any) -> int:
    return -ctypes.addressof(ctypes.c_char.from_buffer(raw)) % CACHE_LINE  # raw.ctypes is slow


def allocator(spec: TensorSpec) -> Callable[[], Array]:
    """A function that makes uninitialised arrays for the spec."""
    shape, dtype, size = spec.shape, spec.dtype, spec.span * spec.dtype.itemsize
    is_plain = spec.strides == TensorSpec(shape, dtype).strides
    offset, strides = (0, None) if is_plain else placement(spec)
    if size < _SMALLEST_ALIGNED_BYTES:
        if is_plain:
            return partial(np.empty, shape, dtype)
        return lambda: np.ndarray(shape, dtype, np.empty(size, np.uint8), offset, strides)

    def allocate() -> Array:
        raw = np.empty(size + CACHE_LINE, np.uint8)
        return np.ndarray(shape, dtype, raw, offset + _to_next_line(raw), strides)

    return allocate


def new_array(shape: Shape, dtype: np.dtype[Any], strides: Shape) -> Array:
    """An uninitialised dense array, whose strides are given in bytes."""
    raw = np.empty(math.prod(shape) * dtype.itemsize + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, raw, _to_next_line(raw), strides)


def view_as(spec: TensorSpec, memory: Array) -> Array:
    """An array for the spec in the given bytes, which must hold its span."""
    return np.ndarray(spec.shape, spec.dtype, memory, *placement(spec))


def memory_of(array: Array) -> tuple[Array, int]:
    """All the memory that an array spans, as a row, and the first element's offset in bytes."""
    if array.flags.c_contiguous:
        return array, 0
    pairs = list(zip(array.shape, array.strides, strict=True))
    lowest = array[*(slice(n - 1, n) if stride < 0 else slice(1) for n, stride in pairs)]
    span = 1 + sum((n - 1) * abs(stride) for n, stride in pairs) // array.itemsize
    row = np.lib.stride_tricks.as_strided(lowest, (span,), (array.itemsize,))
    return row, sum((1 - n) * stride for n, stride in pairs if stride < 0)


def placement(spec: TensorSpec) -> tuple[int, tuple[int, ...]]:
    """The offset of the first element from the lowest address, and the strides, in bytes."""
    item, pairs = spec.dtype.itemsize, list(zip(spec.shape, spec.steps, strict=True))
    offset = sum((1 - size) * stride for size, stride in pairs if stride < 0) * item
    return offset, tuple((stride if size > 1 else 1) * item for size, stride in pairs)


def lies_as(array: Array, spec: TensorSpec) -> bool:
    """Whether kernels made for the spec may use the array in place."""
    if array.shape != spec.shape or array.dtype != spec.dtype:
        return False
    item = array.itemsize
    for size, actual, wanted in zip(spec.shape, array.strides, spec.steps, strict=True):
        if actual != wanted * item and size > 1:
            return array.size == 0
    return True


def fit_test(spec: TensorSpec) -> Callable[[object], bool]:
    """`lies_as` for one spec and any value. It is quick for an array like the last that passed."""
    passed = None

    def fits(array: object) -> bool:
        nonlocal passed
        if type(array) is not np.ndarray:
            return False
        if (form := (array.shape, array.strides, array.dtype)) != passed:
            if not lies_as(array, spec):
                return False
            passed = form
        return True

    return fits


def copy_as(
    name: str, array: Array, spec: TensorSpec, out_of_range: Callable[..., object] = lambda *_: None
) -> Array:
    """A copy that lies as the spec says. `out_of_range` is called on an overflow or underflow."""
    if overlaps_itself(spec):
        raise ArgumentError(f"{name} was planned as the broadcast {spec}, and must lie just so")
    copy = allocator(spec)()
    with np.errstate(all="ignore", over="call", under="call", call=out_of_range):
        np.copyto(copy, array, casting="unsafe")
    return copy
