"""Attributes that are computed on first use."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

__all__: list[str] = []

T = TypeVar("T")


class lazy(Generic[T]):
    """`functools.cached_property` without the lock that it has in Python 3.11.

    A child that is forked while another thread holds that lock would wait for it for ever.
    Threads that race may each compute the value, and all get the one that was stored first.
    """

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value
