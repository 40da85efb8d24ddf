"""Enumerations as parameters."""

from __future__ import annotations

from enum import Enum
from typing import Any, TypeVar

import numpy as np

from tilewright.errors import ArgumentError
from tilewright.operations.parameters import show

E = TypeVar("E", bound=Enum)


def member(kind: type[E], name: str, value: Any) -> E:
    """A member of an enumeration, given as itself, its name or its number."""
    try:
        if isinstance(value, str):
            return kind[value]
        if isinstance(value, np.integer):
            value = int(value)
        if isinstance(value, kind) or (type(value) is int and value >= 0):
            return kind(value)
    except (KeyError, ValueError):
        pass
    names = ", ".join(list(kind.__members__)[:20])
    raise ArgumentError(f"{name} must be a member of {kind.__name__} ({names}), got {show(value)}")
