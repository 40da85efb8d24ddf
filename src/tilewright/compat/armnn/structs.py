"""C structs as Python sees them: members that take only what their C types can hold."""

from __future__ import annotations

import math
import numbers
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, TypeVar

import numpy as np

from tilewright.compat.armnn.enums import Enumeration
from tilewright.compat.armnn.errors import (
    InvalidArgumentException,
    OutOfRangeError,
    WrongTypeError,
    expect,
)
from tilewright.operations.parameters import flag, is_sequence, real, show

E = TypeVar("E", bound=Enumeration)
T = TypeVar("T")

MOST_DIMENSIONS = 5
MOST_SLOTS = 4096  # on either side of a layer


def as_int32(name: str, value: Any) -> int:
    return _as_integer(name, value, range(-(2**31), 2**31))


def as_uint32(name: str, value: Any) -> int:
    return _as_integer(name, value, range(2**32))


def as_float32(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real):
        raise WrongTypeError(f"{name} must be a real number, got {show(value)}")
    number = real(name, value)
    with np.errstate(over="ignore"):
        rounded = real(name, np.float32(number))
    if math.isinf(rounded) and math.isfinite(number):
        raise OutOfRangeError(f"{name} is too large for a float32: {number}")
    return rounded


def as_member(kind: type[E], name: str, value: Any) -> E:
    number = as_int32(name, value)
    if number not in list(kind):
        names = ", ".join(f"{kind.__name__}_{member.name}" for member in kind)
        raise InvalidArgumentException(f"{name} must be one of {names}; got {number}")
    return kind(number)


def as_list(
    name: str, value: Any, check: Callable[[str, Any], T], most: int = MOST_DIMENSIONS
) -> list[T]:
    """A checked list, by default with at most one entry for each dimension of a tensor."""
    if not is_sequence(value):
        raise WrongTypeError(f"{name} must be a tuple or a list, got {show(value)}")
    if len(value) > most:
        raise InvalidArgumentException(f"{name} has {len(value)} entries, over the limit of {most}")
    return [check(f"an entry of {name}", entry) for entry in value]


def as_pair(name: str, value: Any) -> tuple[int, int]:
    if not is_sequence(value) or len(value) != 2:
        raise WrongTypeError(f"{name} must be a (before, after) pair, got {show(value)}")
    return as_uint32(name, value[0]), as_uint32(name, value[1])


def member(check: Callable[[str, Any], Any], default: Any) -> Any:
    """A field of a `Struct`. `check(name, value)` gives what is stored."""
    return field(default=default, metadata={"check": check})


def unsigned(default: int = 0) -> Any:
    return member(as_uint32, default)


def signed(default: int = 0) -> Any:
    return member(as_int32, default)


def floating(default: float = 0.0) -> Any:
    return member(as_float32, default)


def boolean(default: bool = False) -> Any:
    return member(flag, default)


def text(default: str = "") -> Any:
    return member(partial(expect, kind=str), default)


def enumerated(default: Enumeration) -> Any:
    return member(partial(as_member, type(default)), default)


def list_of(check: Callable[[str, Any], Any], default: tuple[Any, ...] = ()) -> Any:
    return member(partial(as_list, check=check), default)


@dataclass
class Struct:
    """A dataclass whose fields come from `member`, and are checked whenever they are set."""

    def __setattr__(self, name: str, value: Any) -> None:
        label = f"{type(self).__name__}.{name}"
        if declared := self.__dataclass_fields__.get(name):
            value = declared.metadata["check"](label, value)
        elif name.startswith("m_"):
            # PyArmNN takes any name in silence, so this cannot be an error.
            known = ", ".join(declared.name for declared in fields(self))
            warnings.warn(f"{label} has no effect: the members are {known}", stacklevel=2)
        super().__setattr__(name, value)


def _as_integer(name: str, value: Any, held: range) -> int:
    if not isinstance(value, int | np.integer):
        raise WrongTypeError(f"{name} must be an integer, got {show(value)}")
    if int(value) not in held:
        raise OutOfRangeError(f"{name} must be from {held[0]} to {held[-1]}, got {show(value)}")
    return int(value)
