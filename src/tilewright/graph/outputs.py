"""A model's outputs: their names, shapes and types."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from typing import Any, Self, SupportsIndex, overload

from tilewright.graph.structure import Output


class Outputs(tuple[str, ...]):
    """A tuple of the outputs' names. Indexed by a name, it gives that one's `shape` and `dtype`."""

    _describe: Callable[[], Mapping[str, Output]]

    def __new__(cls, names: Iterable[str], describe: Callable[[], Mapping[str, Output]]) -> Self:
        self = super().__new__(cls, names)
        self._describe = describe
        return self

    @overload
    def __getitem__(self, key: str) -> Output: ...
    @overload
    def __getitem__(self, key: SupportsIndex) -> str: ...
    @overload
    def __getitem__(self, key: slice) -> tuple[str, ...]: ...
    def __getitem__(self, key: Any) -> Any:
        return self._described[key] if isinstance(key, str) else super().__getitem__(key)

    def items(self) -> Iterable[tuple[str, Output]]:
        """Each name, with its output's shape and type."""
        return self._described.items()

    @cached_property
    def _described(self) -> Mapping[str, Output]:
        return self._describe()

    def __reduce__(self) -> tuple[Any, ...]:
        return Outputs, (tuple(self), dict(self._described).copy)
