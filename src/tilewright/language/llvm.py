"""The way in to llvmlite, which is imported on first use."""

from __future__ import annotations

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
