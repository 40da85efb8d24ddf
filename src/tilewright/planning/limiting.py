"""Shows the thread pool to `threadpoolctl`, whichever of the two is imported first.

That package is never imported from here, since it changes the environment for OpenMP.
"""

from __future__ import annotations

import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from tilewright._version import __version__
from tilewright.cpu.machine.cores import MOST_THREADS
from tilewright.planning.settings import get_threads, set_threads

_PACKAGE = "threadpoolctl"


def offer_to_threadpoolctl() -> None:
    if (package := sys.modules.get(_PACKAGE)) is not None:
        _register(package)
    else:
        sys.meta_path.insert(0, _Watcher())


def _register(package: Any) -> None:
    if not hasattr(package, "register"):  # before 3.2
        return

    class Controller(package.LibController):  # type: ignore[misc]
        user_api = internal_api = "tilewright"
        # It finds pools by their libraries' files. Ours has none, and NumPy's is always loaded.
        filename_prefixes = ("_multiarray_umath",)

        def get_num_threads(self) -> int:
            return get_threads()

        def set_num_threads(self, num_threads: int) -> None:
            if (threads := min(max(num_threads, 1), MOST_THREADS)) != get_threads():
                set_threads(threads)

        def get_version(self) -> str:
            return __version__

        def set_additional_attributes(self) -> None:
            """The pool has no further attributes to report."""

    package.register(Controller)


class _Watcher:
    """An import hook that registers the pool with `threadpoolctl` once that has been loaded."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != _PACKAGE:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                spec.loader = spec.loader and _Loader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        _register(module)
