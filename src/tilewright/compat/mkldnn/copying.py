"""C++'s copy constructors."""

from __future__ import annotations

from typing import Any, Self


class _CopyConstructor(type):
    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) == 1 and not keywords and isinstance(arguments[0], cls):
            original: Any = arguments[0]
            return original._new_handle()
        return super().__call__(*arguments, **keywords)


class Copyable(metaclass=_CopyConstructor):
    """`Kind(other)` is another handle to the same object, as it is in C++."""

    def _new_handle(self) -> Self:
        return self
