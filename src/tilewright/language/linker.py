"""From an object file to machine code in this process."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import count
from typing import Any

from tilewright.language.llvm import binding
from tilewright.language.target import Target

# ORC keeps about 9 KB for each library that it ever linked, so its session is renewed.
_LINKS_PER_SESSION = 256
WINDOWS_STACK_PROBE = "__chkstk"


def links_in_one_block(target: Target) -> bool:
    """Whether code may count on its constants lying within 2 GB of it.

    JITLink ensures that. On Windows llvmlite has only RuntimeDyld, which maps each kind of section
    into whichever gap the system finds, and aborts the process if an offset then overflows.
    """
    return not target.is_windows


class Code:
    """Loaded machine code: `code[name]` is an address, valid while this object lives."""

    def __init__(self, library: Any, session: Any) -> None:
        self._library, self._session = library, session

    def __getitem__(self, name: str) -> int:
        return int(self._library[name])

    def keep_forever(self) -> None:
        """Never unload this code, not even while the interpreter shuts down."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))


class Linker:
    """Loads objects for the system of one target. Call it with the lock held."""

    def __init__(self, target: Target) -> None:
        self._uses_jitlink = links_in_one_block(target)
        self._session: Any = None
        self._links = count()

    def link(self, image: bytes, exports: Sequence[str], imports: Mapping[str, int]) -> Code:
        number = next(self._links)
        if self._session is None or number % _LINKS_PER_SESSION == 0:
            self._session = binding().create_lljit_compiler(
                use_jit_link=self._uses_jitlink, suppress_errors=True
            )
        library = binding().JITLibraryBuilder().add_object_img(image)
        for name in exports:
            library.export_symbol(name)
        for name, address in {**_system_imports(), **imports}.items():
            library.import_symbol(name, address)
        return Code(library.link(self._session, f"library{number}"), self._session)


@cache
def _system_imports() -> dict[str, int]:
    """The addresses of the system's functions that the code generator calls implicitly."""
    if sys.platform != "win32":
        return {}
    probe = ctypes.WinDLL("ntdll")[WINDOWS_STACK_PROBE]
    return {WINDOWS_STACK_PROBE: ctypes.cast(probe, ctypes.c_void_p).value or 0}
