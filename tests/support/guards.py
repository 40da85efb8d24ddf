"""Arrays between unmapped pages, so that touching anything outside them kills the test."""

import ctypes
import mmap
import sys

import numpy as np

from tilewright.runtime.arrays import view_as


def guarded_bytes(size, at_end=True):
    """`size` bytes that end, or else start, at a guard page. All their bits are set: NaN."""
    page = mmap.PAGESIZE
    inner = size + -size % page
    whole = untouched_bytes(inner + 2 * page)
    whole[:] = 255
    for start in (0, page + inner):
        _forbid(ctypes.c_void_p(whole.ctypes.data + start), ctypes.c_size_t(page))
    start = page + (inner - size if at_end else 0)
    return whole[start : start + size]


def guarded(spec, values=None, at_end=True):
    """An array for the spec, beside a guard page. Its gaps, and it too without values, hold NaN."""
    array = view_as(spec, guarded_bytes(spec.span * spec.dtype.itemsize, at_end))
    if values is not None:
        array[...] = values
    return array


def untouched_bytes(size):
    """Pages that take no room until they are written, and that do not pass for a mapped file."""
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    return np.frombuffer((ctypes.c_uint8 * size).from_buffer(pages), np.uint8)


def _forbid(address, size):
    if sys.platform == "win32":
        no_access, earlier = 1, ctypes.byref(ctypes.c_ulong())
        assert ctypes.windll.kernel32.VirtualProtect(address, size, no_access, earlier)
    else:
        assert ctypes.CDLL(None).mprotect(address, size, 0) == 0
