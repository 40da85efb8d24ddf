"""What a side asks in its own process: the version of its library, and its threads."""

from __future__ import annotations

import importlib
import os


def of_module(name: str) -> str:
    return str(importlib.import_module(name).__version__)


def tilewright() -> str:
    return of_module("tilewright")


def pytorch() -> str:
    return of_module("torch")


def threads() -> int:
    """The threads that this side was given, for a library that must be told."""
    return int(os.environ["OMP_NUM_THREADS"])
