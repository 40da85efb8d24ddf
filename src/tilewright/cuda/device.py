"""One GPU, with its memory and the kernels that are loaded on it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

from tilewright.cuda.driver import Driver
from tilewright.cuda.memory import Pool
from tilewright.language.bounded import BoundedCache
from tilewright.language.gpu import GpuKernel, ptx_of
from tilewright.language.llvm import lock

_LOADED_KERNELS = 1024


class Code:
    """A loaded kernel. Its handle is valid while this object lives."""

    def __init__(self, module: Any, handle: Any, retired: deque[Any]) -> None:
        self._module, self.handle, self._retired = module, handle, retired

    def __del__(self) -> None:
        self._retired.append(self._module)


class Device:
    def __init__(self, ordinal: int) -> None:
        self.driver = Driver(ordinal)
        self.pool = Pool(self.driver)
        self._loaded: BoundedCache[Hashable, Code] = BoundedCache(_LOADED_KERNELS)
        self._retired: deque[Any] = deque()

    def load(self, name: str, settings: Hashable, trace: Callable[[], GpuKernel]) -> Code:
        """The kernel that `trace` writes, which the name and the settings must decide."""
        with lock:
            if (code := self._loaded.get((name, settings))) is None:
                ptx = ptx_of(name, settings, trace)
                with self.driver.current():
                    self._unload_retired()
                    code = Code(*self.driver.load(ptx), self._retired)
                self._loaded.put((name, settings), code)
            return code

    def _unload_retired(self) -> None:
        while self._retired:
            module = self._retired.popleft()
            self.driver.finish()  # its last launch may still be running
            self.driver.unload(module)
