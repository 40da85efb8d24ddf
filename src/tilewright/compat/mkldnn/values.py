"""What descriptors and attributes share: checked fields, which compare, print and are saved."""

from __future__ import annotations

import math
from collections.abc import Collection
from functools import partial
from typing import Any, NoReturn, Self, TypeVar

import numpy as np

from tilewright.compat._members import member
from tilewright.compat.mkldnn.copying import Copyable
from tilewright.compat.mkldnn.enums import Named
from tilewright.errors import ArgumentError
from tilewright.operations.parameters import integer, real, show
from tilewright.operations.specs import Shape
from tilewright.planning import saving

E = TypeVar("E", bound=Named)


class Value(Copyable):
    """A frozen descriptor. Its constructor ends with `_define`, and takes those fields by name."""

    def _define(self, **fields: Any) -> None:
        vars(self).update(fields)

    @property
    def data(self) -> Self:
        """The same object, for code that reads MKL-DNN's C structure through this member."""
        return self

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"a {type(self).__qualname__} cannot change; make a new one")

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash((type(self), *vars(self).values()))

    def __reduce__(self) -> tuple[partial[Self], tuple[()]]:
        return partial(type(self), **vars(self)), ()

    def __repr__(self) -> str:
        listed = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__qualname__}({listed})"


def register(kind: type[Value]) -> None:
    saving.register(f"mkldnn.{kind.__qualname__}", kind, _saved_fields)


def one_of(name: str, value: Any, members: Collection[E]) -> E:
    """A member of an enumeration of which only some apply."""
    kind = type(next(iter(members)))
    is_known = isinstance(value, kind) or (isinstance(value, str) and value in kind.__members__)
    if not is_known or (chosen := member(kind, name, value)) not in members:
        names = ", ".join(map(str, members))
        raise ArgumentError(f"{name} must be one of {names}; got {show(value)}")
    return chosen


def axis_of(name: str, value: Any, dims: Shape) -> int:
    if (axis := integer(name, value, least=0)) >= len(dims):
        raise ArgumentError(f"{name} is {axis}, but dims {dims} have axes 0 to {len(dims) - 1}")
    return axis


def finite(name: str, value: Any) -> float:
    """A finite number, rounded to the float32 that MKL-DNN would keep."""
    with np.errstate(over="ignore"):
        number = float(np.float32(real(name, value)))
    if not math.isfinite(number):
        raise ArgumentError(f"{name} must be finite as a float32, got {show(value)}")
    return number


def _saved_fields(value: Value) -> dict[str, Any]:
    return {
        name: field.name if isinstance(field, Named) else field
        for name, field in vars(value).items()
    }
