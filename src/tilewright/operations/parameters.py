"""Checks of plain parameters. `name` is what an error calls one, such as "conv: stride"."""

from __future__ import annotations

import math
import numbers
import operator
import reprlib
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from tilewright.errors import ArgumentError
from tilewright.symbolic.sizes import is_size

# Keeps sums of sizes, strides and pads far inside an int64.
LARGEST_INTEGER = 1 << 48


def show(value: object) -> str:
    """A short `repr` of any value, for an error message."""
    try:
        return reprlib.repr(value)
    except ValueError:  # an integer with thousands of digits
        return f"a huge {type(value).__name__}"


def integer(name: str, value: Any, least: int = -LARGEST_INTEGER) -> int:
    if (type(value) is int or is_size(value)) and least <= value <= LARGEST_INTEGER:
        return value
    try:
        number = None if isinstance(value, bool) else operator.index(value)
    except TypeError:
        number = None
    if number is None:
        raise ArgumentError(f"{name} must be an integer, got {show(value)}")
    if number < least:
        raise ArgumentError(f"{name} must be at least {least}, got {show(number)}")
    if number > LARGEST_INTEGER:
        raise ArgumentError(f"{name} must be at most 2**48, got {show(number)}")
    return int(number)


def real(name: str, value: Any) -> float:
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if not isinstance(value, numbers.Real):
        raise ArgumentError(f"{name} must be a real number, got {show(value)}")
    try:
        # One NaN object, since tuples then compare equal and operations find their cache entries.
        return math.nan if math.isnan(value) else float(value)
    except OverflowError:
        raise ArgumentError(f"{name} is too large for a float: {show(value)}") from None


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise ArgumentError(f"{name} must be True or False, got {show(value)}")
    return bool(value)


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentError(
            f"{name} must be one of {', '.join(map(repr, choices))}; got {show(value)}"
        )
    return str(value)


def is_sequence(value: object) -> bool:
    if type(value) is tuple:  # the usual case, for which the abstract class is slow
        return True
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str | bytes)


def each_axis(name: str, value: Any, rank: int) -> list[Any]:
    """A list with an entry for each spatial axis. A single value is repeated."""
    if not is_sequence(value):
        return [value] * rank
    if len(value) != rank:
        raise ArgumentError(
            f"{name} needs one entry for each of the {rank} spatial axes, got {show(value)}"
        )
    return list(value)


def per_axis(name: str, value: Any, rank: int, least: int) -> tuple[int, ...]:
    return tuple(integer(name, entry, least) for entry in each_axis(name, value, rank))
