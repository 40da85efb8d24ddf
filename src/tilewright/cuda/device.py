"""One GPU, with its memory and the kernels that are loaded on it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

from tilewright.cuda.driver import Driver, Launch
from tilewright.cuda.memory import Pool
from tilewright.language.bounded import BoundedCache
from tilewright.language.gpu import GpuKernel, ptx_of
from tilewright.language.llvm import lock

_LOADED_KERNELS = 1024
_KEPT_COPIES = 256


class Code:
    """A loaded kernel. Its handle is valid while this object lives."""

    def __init__(self, handle: Any, free: Callable[[], None], retired: deque[Any]) -> None:
        self.handle, self._free, self._retired = handle, free, retired

    def __del__(self) -> None:  # which may run at any point, so it calls nothing
        self._retired.append(self._free)


class Graph(Code):
    """Launches that start with one call. Their kernels must outlive it."""


class Device:
    def __init__(self, ordinal: int) -> None:
        self.driver = Driver(ordinal)
        self.pool = Pool(self.driver)
        self._loaded: BoundedCache[Hashable, Code] = BoundedCache(_LOADED_KERNELS)
        self._retired: deque[Any] = deque()
        self.copies: BoundedCache[Hashable, Any] = BoundedCache(_KEPT_COPIES)  # their programs

    def load(self, name: str, settings: Hashable, trace: Callable[[], GpuKernel]) -> Code:
        """The kernel that `trace` writes, which the name and the settings must decide."""
        with lock:
            if (code := self._loaded.get((name, settings))) is None:
                ptx = ptx_of(name, settings, trace)
                with self.driver:
                    self._free_retired()
                    module, kernel = self.driver.load(ptx)
                code = Code(kernel, partial(self.driver.unload, module), self._retired)
                self._loaded.put((name, settings), code)
            return code

    def graph(self, launch_all: Callable[[Callable[[Launch], object]], None]) -> Graph:
        """The graph of the launches that a function hands to its argument, one after the other."""
        with self.driver:
            with lock:
                self._free_retired()
            handle = self.driver.record(launch_all)
        return Graph(handle, partial(self.driver.discard, handle), self._retired)

    def _free_retired(self) -> None:
        while self._retired:
            free = self._retired.popleft()
            self.driver.finish()  # its last launch may still be running
            free()
