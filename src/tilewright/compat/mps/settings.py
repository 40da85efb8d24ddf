"""The properties of kernels, and the checks that several share."""

from __future__ import annotations

import base64
import math
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np

from tilewright.errors import ArgumentError, DTypeError
from tilewright.operations.elements import FLOAT32, is_real
from tilewright.operations.intake import Array, as_array
from tilewright.operations.parameters import real
from tilewright.operations.promotion import check_range

T = TypeVar("T")

FLT_MIN = 2.0**-126
FLT_MAX = float(np.finfo(FLOAT32).max)


class Setting(Generic[T]):
    """A property that is checked when it is set, and is part of the kernel's archive."""

    def __init__(
        self,
        check: Callable[[str, Any], T],
        default: T,
        fixed: bool = False,
        is_recorded: bool = True,
    ) -> None:
        self._check, self._default, self._is_fixed = check, default, fixed
        self.is_recorded = is_recorded  # whether a kernel's operations may depend on it

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, kernel: object, owner: type | None = None) -> T:
        value: T = self._default if kernel is None else vars(kernel).get(self._name, self._default)
        return value

    def __set__(self, kernel: object, value: Any) -> None:
        if self._is_fixed:
            raise AttributeError(f"{type(kernel).__name__}.{self._name} is read-only")
        self.assign(kernel, value)

    def assign(self, kernel: object, value: Any) -> None:
        vars(kernel)[self._name] = self._check(f"{type(kernel).__name__}.{self._name}", value)

    def saved(self, kernel: object) -> Any:
        """The value as an archive holds it."""
        return self.__get__(kernel)

    def loaded(self, saved: Any) -> Any:
        return saved


class Numbers(Setting[Array | None]):
    """A kernel's own flat float32 copy of weights, or None. An archive holds it in Base64."""

    def __init__(self) -> None:
        super().__init__(_frozen, None, fixed=True, is_recorded=False)

    def saved(self, kernel: object) -> str | None:
        numbers = self.__get__(kernel)
        return None if numbers is None else base64.b64encode(numbers.astype("<f4").data).decode()

    def loaded(self, saved: Any) -> Array | None:
        if saved is None:
            return None
        return np.frombuffer(base64.b64decode(saved, validate=True), "<f4")


def as_float32(name: str, value: Any) -> Array:
    """A copy in C order."""
    array = as_array(name, value)
    if not is_real(array.dtype):
        raise DTypeError(f"{name} must hold real numbers, got type {array.dtype}")
    if array.dtype.kind == "f" and array.itemsize > FLOAT32.itemsize:
        check_range(name, array)
    return array.astype(FLOAT32, order="C")


def _frozen(name: str, value: Any) -> Array | None:
    if value is None:
        return None
    numbers = as_float32(name, value).reshape(-1)
    numbers.flags.writeable = False
    return numbers


def as_epsilon(name: str, value: Any) -> float:
    if not 0 <= (epsilon := real(name, value)) < math.inf:
        raise ArgumentError(f"{name} must be finite and not negative, got {epsilon}")
    return epsilon
