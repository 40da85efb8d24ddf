"""Pauses Python's collector of cycles, during work that makes many objects and frees few."""

from __future__ import annotations

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_pauses: set[object] = set()  # those that found the collector on, and must turn it on again


@contextmanager
def collector_paused() -> Iterator[None]:
    pause = object()
    try:
        if gc.isenabled():
            _pauses.add(pause)
            gc.disable()
        yield
    finally:
        if pause in _pauses:
            gc.enable()
            _pauses.discard(pause)


def _resume_in_child() -> None:
    """The thread that paused the collector may not exist in a forked child."""
    if _pauses:
        _pauses.clear()
        gc.enable()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)
