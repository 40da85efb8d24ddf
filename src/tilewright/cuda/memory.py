"""A pool of device memory, since the driver's own allocations are slow and wait for the GPU.

All work runs in order, so a block may be handed out again while its last kernel still runs.
"""

from __future__ import annotations

import threading
from collections import defaultdict, deque

from tilewright.cuda.driver import DeviceMemoryError, Driver

_SMALLEST_BYTES = 512
_IDLE_SHARE = 4  # an allocation leaves at most one part in this many of the GPU's memory idle


class Block:
    """Memory that goes back to its pool when nothing refers to it any more."""

    def __init__(self, pool: Pool, address: int, size: int) -> None:
        self.pool, self.address, self.size = pool, address, size
        self.borrowers: set[int] = set()  # the streams on which other libraries use it

    def __del__(self) -> None:  # which may run at any point, so it takes no lock and calls nothing
        self.pool.returned.append((self.address, self.size, self.borrowers))


class Pool:
    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.returned: deque[tuple[int, int, set[int]]] = deque()
        self._idle: defaultdict[int, list[int]] = defaultdict(list)
        self._idle_bytes = 0
        self._lock = threading.RLock()

    def take(self, size: int) -> Block:
        """A block of at least so many bytes."""
        size = size_class(size)
        with self._lock:
            self._collect()
            if addresses := self._idle.get(size):
                self._idle_bytes -= size
                return Block(self, addresses.pop(), size)
            if self._idle_bytes > self.driver.total_bytes // _IDLE_SHARE:
                self.release()
            with self.driver:
                return Block(self, self._allocate(size), size)

    def release(self) -> None:
        """Give the idle blocks back to the driver."""
        with self._lock, self.driver:
            self._collect()
            self.driver.finish()
            idle, self._idle, self._idle_bytes = self._idle, defaultdict(list), 0
            for addresses in idle.values():
                for address in addresses:
                    self.driver.free(address)

    def _collect(self) -> None:
        while self.returned:
            address, size, borrowers = self.returned.popleft()
            if borrowers:  # who may let go of it with kernels still to run
                with self.driver:
                    self.driver.come_after(borrowers)
            self._idle[size].append(address)
            self._idle_bytes += size

    def _allocate(self, size: int) -> int:
        driver = self.driver
        try:
            return driver.allocate(size)
        except DeviceMemoryError:
            self.release()
        try:
            return driver.allocate(size)
        except DeviceMemoryError:
            raise DeviceMemoryError(
                f"{driver.name} is out of memory: {size:,} bytes are needed, but only "
                f"{driver.free_bytes():,} of {driver.total_bytes:,} are free"
            ) from None


def size_class(size: int) -> int:
    """The size in bytes, rounded up to one of eight between each power of two and the next."""
    step = max(_SMALLEST_BYTES, 1 << max(0, size.bit_length() - 4))
    return max(step, size + -size % step)
