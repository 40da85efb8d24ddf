"""Each module here is a suite, found by its name. It defines `SUITE`, a `harness.Suite`."""

from __future__ import annotations

import importlib
import pkgutil

from benchmarks.harness import Suite


def names() -> list[str]:
    return [module.name for module in pkgutil.iter_modules(__path__) if module.name[0] != "_"]


def load(name: str) -> Suite:
    suite: Suite = importlib.import_module(f"{__name__}.{name}").SUITE
    return suite
