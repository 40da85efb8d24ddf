"""Errors that are both Tilewright's and the built-in ones that PyArmNN scripts catch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from tilewright.errors import (
    ArgumentError,
    DTypeError,
    Error,
    FormatError,
    ShapeError,
    UnsupportedError,
)
from tilewright.operations.parameters import show

T = TypeVar("T")


class InvalidArgumentException(ArgumentError, RuntimeError):
    """A parameter, an index or an id that Arm NN refuses."""


class LayerValidationException(ShapeError, RuntimeError):
    """A layer's connections or shapes do not fit."""


class ParseException(FormatError, RuntimeError):
    """A model's file is missing or damaged, or has no tensor of some name."""


class WrongTypeError(ArgumentError, TypeError):
    """What PyArmNN's bindings report as a `TypeError`."""


class OutOfRangeError(ArgumentError, OverflowError):
    """A number that its C type cannot hold."""


def expect(name: str, value: Any, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise WrongTypeError(f"{name} must be of type {kind.__name__}, got {show(value)}")
    return value


@contextmanager
def as_armnn_errors(subject: str) -> Iterator[None]:
    """Makes any of our errors name its subject, and be a `RuntimeError`."""
    try:
        yield
    except ShapeError as error:
        raise LayerValidationException(f"{subject}: {error}") from None
    except (DTypeError, UnsupportedError) as error:
        raise UnsupportedError(f"{subject}: {error}") from None
    except FormatError as error:
        raise ParseException(f"{subject}: {error}") from None
    except Error as error:
        raise InvalidArgumentException(f"{subject}: {error}") from None
