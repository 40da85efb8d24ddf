"""Arrays between unmapped pages, so that touching anything outside them kills the test."""

import ctypes
import mmap
import sys

import numpy as np

from tilewright.runtime.arrays import view_as


def guarded_bytes(size, at_end=True):
    """`size` bytes that end, or else start, at a guard page. All their bits are set: NaN."""
    if sys.platform == "win32":
        return np.full(size, 255, np.uint8)
    page = mmap.PAGESIZE
    inner = size + -size % page
    whole = np.frombuffer(mmap.mmap(-1, inner + 2 * page), np.uint8)
    whole[:] = 255
    protect = ctypes.CDLL(None).mprotect
    for start in (0, page + inner):
        assert protect(ctypes.c_void_p(whole.ctypes.data + start), ctypes.c_size_t(page), 0) == 0
    start = page + (inner - size if at_end else 0)
    return whole[start : start + size]


def guarded(spec, values=None, at_end=True):
    """An array for the spec, beside a guard page. Its gaps, and it too without values, hold NaN."""
    array = view_as(spec, guarded_bytes(spec.span * spec.dtype.itemsize, at_end))
    if values is not None:
        array[...] = values
    return array
