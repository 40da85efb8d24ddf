"""Results' memory. Large ones reuse that of earlier ones, since page faults cost more than kernels.

The storages are PyTorch's own and have their tensors' exact sizes, so a result can be resized,
shared or saved like any other. One is idle when nothing but the recycler refers to it.
"""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import sys
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import count
from operator import attrgetter

import torch
from torch import Tensor, UntypedStorage

from tilewright.cpu.machine.memory import installed_bytes

_LEAST_RECYCLED_BYTES = 256 << 10  # `malloc` itself reuses what is smaller
_LEAST_HUGE_BYTES = 4 << 20  # as in NumPy
_MOST_BYTES = 16 << 30
_CPU = torch.device("cpu")
_use_count, _tick = torch._C._storage_Use_Count, count().__next__


class _Block:
    __slots__ = "address", "handle", "last_used", "size", "storage", "unheld"

    def __init__(self, size: int) -> None:
        self.storage = UntypedStorage(size, device=_CPU)
        self.size, self.address, self.handle = size, self.storage.data_ptr(), self.storage._cdata
        self.last_used, self.unheld = 0, sys.getrefcount(self.storage)
        if size >= _LEAST_HUGE_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
            skipped = -self.address % mmap.PAGESIZE
            _madvise()(self.address + skipped, size - skipped, mmap.MADV_HUGEPAGE)

    def is_idle(self) -> bool:
        """Whether no tensor has the storage, and no caller has its Python object."""
        return _use_count(self.handle) == 1 and sys.getrefcount(self.storage) == self.unheld

    def is_intact(self) -> bool:
        """Whether its last user has neither resized it, nor moved it to shared memory."""
        storage = self.storage
        is_in_place = storage.data_ptr() == self.address and storage.nbytes() == self.size
        return bool(is_in_place and storage.resizable() and not storage.is_shared())


class Recycler:
    """Keeps storages of `limit` bytes at most, and of twice the most that was in use at once."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.release()

    @property
    def kept_bytes(self) -> int:
        return sum(size * len(blocks) for size, blocks in self._blocks.items())

    def release(self) -> None:
        self._lock = threading.RLock()
        self._blocks: dict[int, list[_Block]] = {}  # by size, the most recently used last
        self._peak_bytes = 0

    def new_tensor(
        self, shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype
    ) -> Tensor:
        """An uninitialised dense CPU tensor."""
        if (size := math.prod(shape) * dtype.itemsize) < _LEAST_RECYCLED_BYTES:
            return _model(dtype).new_empty_strided(shape, strides)
        with self._lock:
            block = self._reused(size) or self._added(size)
            block.last_used = _tick()
            return _model(dtype).new_empty(0).set_(block.storage, 0, shape, strides)

    def allocator(self, like: Tensor) -> Callable[[], Tensor]:
        """A function that makes uninitialised CPU tensors in the form of a dense one."""
        form = tuple(like.shape), like.stride()
        if like.nbytes < _LEAST_RECYCLED_BYTES:
            return partial(_model(like.dtype).new_empty_strided, *form)
        return partial(self.new_tensor, *form, like.dtype)

    def _reused(self, size: int) -> _Block | None:
        """The idle block that is the likeliest to be in a cache."""
        blocks = self._blocks.get(size, [])
        for position in reversed(range(len(blocks))):
            if blocks[position].is_idle() and (block := blocks.pop(position)).is_intact():
                blocks.append(block)
                return block
        return None

    def _added(self, size: int) -> _Block:
        """A new block, which is kept if dropping idle ones, the oldest first, makes room."""
        blocks = sorted((b for row in self._blocks.values() for b in row), key=_BY_AGE)
        idle = [block for block in blocks if block.is_idle()]
        total = size + sum(block.size for block in blocks)
        self._peak_bytes = max(self._peak_bytes, total - sum(block.size for block in idle))
        room = min(self.limit, 2 * self._peak_bytes) - total
        while room < 0 and idle:
            room += self._drop(idle.pop(0))
        del blocks  # so that the dropped are freed before the new one is made
        block = _Block(size)
        if room >= 0:
            self._blocks.setdefault(size, []).append(block)
        return block

    def _drop(self, block: _Block) -> int:
        self._blocks[block.size].remove(block)
        if not self._blocks[block.size]:
            del self._blocks[block.size]
        return block.size


_BY_AGE = attrgetter("last_used")
recycler = Recycler(limit=min(installed_bytes() // 8, _MOST_BYTES))
if hasattr(os, "register_at_fork"):  # another thread may hold the lock
    os.register_at_fork(after_in_child=recycler.release)


def release_memory() -> None:
    """Free the memory that earlier results have left for later ones."""
    recycler.release()


@cache
def _model(dtype: torch.dtype) -> Tensor:
    """A tensor to make others from, whatever PyTorch's default device and type are."""
    return torch.empty(0, dtype=dtype, device=_CPU)


@cache
def _madvise() -> Callable[[int, int, int], int]:
    kind = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return kind(("madvise", ctypes.CDLL(None)))
