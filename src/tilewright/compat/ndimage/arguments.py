"""SciPy's ways to give axes, modes and origins. `name` is the filter's, for an error."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from typing import Any

import numpy as np

from tilewright.compat.ndimage.errors import AxisError, FilterError
from tilewright.errors import ArgumentError, DTypeError
from tilewright.functions.dispatch import SCALARS
from tilewright.operations.parameters import integer, real, show

# The padding mode for each of SciPy's. "zeros" stands for any constant.
_MODES = {
    "reflect": "symmetric",
    "constant": "zeros",
    "nearest": "edge",
    "mirror": "reflect",
    "wrap": "wrap",
    "grid-mirror": "symmetric",
    "grid-constant": "zeros",
    "grid-wrap": "wrap",
}


def frozen(value: Any) -> Any:
    """An argument as a cache key: a Python scalar, or a tuple of them for any iterable."""
    if type(value) in SCALARS:
        return value
    if isinstance(value, np.ndarray | np.generic):
        return frozen(value.tolist())
    if isinstance(value, str) or not isinstance(value, Iterable):
        return value
    return tuple(map(frozen, value)) if np.iterable(value) else frozen(np.asarray(value))


def one_each(name: str, label: str, value: Any, count: int) -> tuple[Any, ...]:
    """A frozen argument with an entry for each of `count` axes. A single value is repeated."""
    if type(value) is not tuple:
        return (value,) * count
    if len(value) != count:
        raise FilterError(
            f"{name}: {label} needs one entry for each of {count} axes, got {show(value)}"
        )
    return value


def as_axis(name: str, value: Any, rank: int) -> int:
    axis = integer(f"{name}: an axis", value)
    if not -rank <= axis < rank:
        raise AxisError(f"{name}: axis {axis} is out of range for an input of {rank} axes")
    return axis % rank


def as_axes(name: str, value: Any, rank: int) -> tuple[int, ...]:
    """The axes to filter, in the caller's order. None stands for all."""
    if value is None:
        return tuple(range(rank))
    axes = tuple(as_axis(name, axis, rank) for axis in (value if type(value) is tuple else [value]))
    if len(set(axes)) < len(axes):
        raise ArgumentError(f"{name}: axes must be unique, got {show(value)}")
    return axes


def on_all_axes(values: tuple[Any, ...], axes: tuple[int, ...], rank: int) -> tuple[Any, ...]:
    """The values of some axes, with 0 for the others.

    If none is missing, SciPy takes the values in the array's order, whatever the order of `axes`.
    """
    if len(axes) == rank:
        return values
    return tuple(values[axes.index(axis)] if axis in axes else 0 for axis in range(rank))


def as_padding_mode(name: str, mode: Any) -> str:
    if not isinstance(mode, str) or mode not in _MODES:
        raise FilterError(
            f"{name}: mode must be one of {', '.join(map(repr, _MODES))}; got {show(mode)}"
        )
    return _MODES[mode]


def padding_for(name: str, taps: int, origin: Any, is_flipped: bool = False) -> tuple[int, int]:
    """The padding before and after an axis that keeps its size and puts the window at `origin`."""
    low, high = taps // 2, (taps - 1) // 2
    shift = integer(f"{name}: origin", origin)
    if not -low <= shift <= high:
        raise ArgumentError(
            f"{name}: with a window of {taps}, origin must be from {-low} to {high}, got {shift}"
        )
    return (high - shift, low + shift) if is_flipped else (low + shift, high - shift)


def as_cval(name: str, value: Any) -> Any:
    """The constant as a Python number. An integer of up to 64 bits stays exact."""
    if type(value) is float:
        return value
    number = frozen(value)
    if isinstance(number, int) and -(2**63) <= number < 2**64:
        return number
    if isinstance(number, numbers.Real):
        return real(f"{name}: cval", number)
    if isinstance(number, complex):
        return number
    raise DTypeError(f"{name}: cval must be a number, got {show(value)}")
