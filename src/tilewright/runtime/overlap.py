"""Whether arrays overlap: at their addresses, or in a file that the process has mapped twice."""

from __future__ import annotations

import mmap
import os
import sys
import weakref
from collections.abc import Hashable, Iterable, Sequence
from functools import lru_cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from tilewright.operations.intake import Array

_MAPPINGS = Path("/proc/self/maps")
_LISTS_MAPPINGS = sys.platform == "linux" and _MAPPINGS.exists()
_FILE_START = 1 << 40  # the address that stands for the start of every file


class _Place(NamedTuple):
    file: Hashable
    offset: int  # of an array's first element, in bytes


def are_separate(targets: Sequence[Array], inputs: Iterable[object]) -> bool:
    """Whether each target is part of an allocation of NumPy's that no other array is part of."""
    owners = set()
    for array in targets:
        owner = array if (base := array.base) is None else base
        if type(owner) is not np.ndarray or not owner.flags.owndata:
            return False
        owners.add(id(owner))
    for given in inputs:
        if isinstance(given, np.ndarray):
            owner = given if (base := given.base) is None else base
            if type(owner) is not np.ndarray or id(owner) in owners or not owner.flags.owndata:
                return False
    return len(owners) == len(targets)


def may_overlap(a: Array, b: Array) -> bool:
    """Whether the ranges of bytes that two arrays span meet, or the system cannot rule it out."""
    if a.base is not None and b.base is not None:
        if not _LISTS_MAPPINGS and _may_map_one_file(a, b):
            return True
        a, b = _in_one_space(a, b)
    return np.may_share_memory(a, b)


def overlap(a: Array, b: Array) -> bool:
    """Whether two arrays share an element."""
    return np.shares_memory(*_in_one_space(a, b))


def is_same_view(a: Array, b: Array) -> bool:
    """Whether each element of one array is the same element of the other."""
    if a is b:
        return True
    a, b = _in_one_space(a, b)
    alike = (a.shape, a.strides, a.dtype) == (b.shape, b.strides, b.dtype)
    return alike and a.ctypes.data == b.ctypes.data


def _in_one_space(a: Array, b: Array) -> tuple[Array, Array]:
    """The arrays or, if they are two mappings of one file, stand-ins that lie as they do there."""
    if (whole_b := allocation_of(b)).base is None:
        return a, b
    whole_a = allocation_of(a)
    owners = _owner(whole_a), _owner(whole_b)
    if whole_a.base is None or owners[0] is owners[1] or mmap.mmap not in map(type, owners):
        return a, b
    place_a, place_b = _place(a, whole_a), _place(b, whole_b)
    if place_a is None or place_b is None or place_a.file != place_b.file:
        return a, b
    return _stand_in(a, place_a), _stand_in(b, place_b)


def _may_map_one_file(a: Array, b: Array) -> bool:
    """Whether the arrays lie in two mappings, of which one has no name to tell its file by."""
    wholes = allocation_of(a), allocation_of(b)
    first, second = map(_owner, wholes)
    are_two = first is not second and type(first) is type(second) is mmap.mmap
    return are_two and None in map(_named_place, (a, b), wholes)


def allocation_of(array: Array) -> Array:
    """The first array of the chain of views that ends in this one."""
    lender: Any = array.base
    while lender is not None:
        if isinstance(lender, np.ndarray):
            array = lender
        lender = lender.obj if type(lender) is memoryview else getattr(lender, "base", None)
    return array


def _owner(whole: Array) -> object:
    """The object that lends an array its memory."""
    lender: object = whole.base
    return lender.obj if isinstance(lender, memoryview) else lender


def _place(array: Array, whole: Array) -> _Place | None:
    """Where a view of `whole` lies in a file, if it is known to."""
    if not _LISTS_MAPPINGS:
        return _named_place(array, whole)
    owner = _owner(whole)
    lifetime = weakref.ref(owner) if isinstance(owner, mmap.mmap) else object()
    return _listed_place(array.ctypes.data, lifetime)


@lru_cache(maxsize=64)
def _listed_place(address: int, lifetime: Hashable) -> _Place | None:
    """An address's place by Linux's list of mappings. `lifetime` tells a later mapping apart."""
    with _MAPPINGS.open("rb") as lines:
        for line in lines:
            span, _, offset, device, inode, *_ = line.split()
            start, stop = (int(end, 16) for end in span.split(b"-"))
            if start <= address < stop and int(inode):
                return _Place((device, inode), int(offset, 16) + address - start)
    return None


def _named_place(array: Array, whole: Array) -> _Place | None:
    """An array's place, by the name of the file that an `np.memmap` was opened on."""
    if not (isinstance(whole, np.memmap) and whole.filename):
        return None
    try:
        with Path(whole.filename).open("rb") as file:  # `stat` may not identify a file in use
            status = os.fstat(file.fileno())
    except OSError:
        return None
    offset = whole.offset + array.ctypes.data - whole.ctypes.data
    return _Place((status.st_dev, status.st_ino), offset) if status.st_ino else None


def _stand_in(array: Array, place: _Place) -> Array:
    """An array whose addresses are positions in the file. It must never be read."""
    interface = {**array.__array_interface__, "data": (_FILE_START + place.offset, True)}
    return np.asarray(SimpleNamespace(__array_interface__=interface))
