"""The memory of temporary images."""

from __future__ import annotations

from bisect import bisect_left, insort

import numpy as np

from tilewright.operations.intake import Array
from tilewright.runtime.arrays import aligned_bytes
from tilewright.runtime.engine import Engine
from tilewright.runtime.residence import lodge


class Heap:
    """Blocks of a device's bytes for one command buffer at a time, whose work runs as encoded.

    So a block may be taken again as soon as the last kernel that reads it has been encoded.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._arena = engine, np.empty(0, np.uint8)
        self._free: list[Array] = []  # by size

    def take(self, size: int) -> Array:
        place = bisect_left(self._free, size, key=len)
        if place < len(self._free):
            return self._free.pop(place)
        del self._free[-1:]  # so that there are never more blocks than live images
        return self._new(size)

    def give_back(self, block: Array) -> None:
        insort(self._free, block, key=len)

    def arena(self, size: int) -> Array:
        """A block for what kernels need only while they run. No image shares it."""
        if len(self._arena) < size:
            self._arena = self._new(size)
        return self._arena

    def _new(self, size: int) -> Array:
        lodge(block := aligned_bytes(size, np.zeros), self._engine)
        return block
