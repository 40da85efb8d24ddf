"""MKL-DNN's one exception, which is also the Tilewright error that fits."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import TypeVar

from tilewright.errors import ArgumentError, DTypeError, Error, ShapeError, UnsupportedError
from tilewright.operations.parameters import show

T = TypeVar("T")


class status(IntEnum):
    """Why a call failed, with MKL-DNN's numbers."""

    out_of_memory = 1
    invalid_arguments = 3
    unimplemented = 5
    not_required = 8


class error(Error):
    """What every call of this interface raises. `status` tells the kinds apart."""

    status = status.invalid_arguments

    @property
    def message(self) -> str:
        return str(self)


class InvalidArguments(error, ArgumentError):
    pass


class InvalidShape(error, ShapeError):
    pass


class InvalidType(error, DTypeError):
    pass


class Unimplemented(error, UnsupportedError):
    status = status.unimplemented


class NotRequired(error, ArgumentError):
    status = status.not_required


class OutOfMemory(MemoryError, error):  # in the other order, Dask cannot unpickle it
    status = status.out_of_memory


_KINDS = (InvalidArguments, InvalidShape, InvalidType, Unimplemented)


@contextmanager
def as_mkldnn_errors(subject: str) -> Iterator[None]:
    """Makes any of our errors name its subject, and be an `error`."""
    try:
        yield
    except error:
        raise
    except MemoryError as cause:
        raise OutOfMemory(f"{subject}: {cause}") from None
    except Error as cause:
        fitting = (kind for kind in _KINDS if isinstance(cause, kind.__bases__[1]))
        raise next(fitting, InvalidArguments)(f"{subject}: {cause}") from None


def expect(name: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise ArgumentError(f"{name} must be of type {kind.__qualname__}, got {show(value)}")
    return value
