"""The way in to llvmlite, which is imported on first use."""

from __future__ import annotations

import ctypes
import os
import threading
from functools import cache
from typing import Any

# Held around all planning and all work in LLVM. A fork waits for it, since the child would
# inherit the locks that such work takes (LLVM's, an import's, a cached property's) still held.
lock = threading.RLock()

if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release
    )


@cache
def binding() -> Any:
    """The module `llvmlite.binding`, initialised for this processor. Hold the lock to call it."""
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


def emit(machine: Any, module: Any, *, assembly: bool) -> bytes:
    """An object file or its assembly, while other threads may generate code too.

    llvmlite lets one thread at a time into LLVM. That is needless here, as long as no other thread
    uses this machine or this module's context.
    """
    ffi = binding().ffi
    locked = ffi.lib.LLVMPY_TargetMachineEmitToMemory
    with ffi.OutputString() as error:
        if not (buffer := getattr(locked, "_cfn", locked)(machine, module, not assembly, error)):
            raise RuntimeError(str(error))
    try:
        start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
        return ctypes.string_at(start, size)
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


def serves_other_threads() -> bool:
    """Whether this thread may wait for another's work in llvmlite.

    Not if it holds llvmlite's own lock, which a Ctrl-C at the wrong moment leaves held for ever.
    """
    try:
        return not binding().ffi.lib._lock._lock._is_owned()
    except AttributeError:
        return False
