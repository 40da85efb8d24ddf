"""The memory of temporary images."""

from __future__ import annotations

from bisect import bisect_left, insort

import numpy as np

from tilewright.operations.intake import Array
from tilewright.runtime.arrays import aligned_bytes


class Heap:
    """Blocks of bytes for one command buffer at a time, whose work runs in the order encoded.

    So a block may be taken again as soon as the last kernel that reads it has been encoded.
    """

    def __init__(self) -> None:
        self._free: list[Array] = []  # by size

    def take(self, size: int) -> Array:
        place = bisect_left(self._free, size, key=len)
        if place < len(self._free):
            return self._free.pop(place)
        del self._free[-1:]  # so that there are never more blocks than live images
        return aligned_bytes(size, np.zeros)

    def give_back(self, block: Array) -> None:
        insort(self._free, block, key=len)
