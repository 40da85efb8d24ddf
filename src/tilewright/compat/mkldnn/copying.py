"""What every constructor does, as in C++: it copies, and it raises MKL-DNN's errors."""

from __future__ import annotations

from typing import Any, Self

from tilewright.compat.mkldnn.errors import as_mkldnn_errors


class _Constructor(type):
    def __call__(cls, *arguments: Any, **keywords: Any) -> Any:
        if len(arguments) == 1 and not keywords and isinstance(arguments[0], cls):
            original: Any = arguments[0]
            return original._new_handle()
        with as_mkldnn_errors(cls.__qualname__):
            return super().__call__(*arguments, **keywords)


class Copyable(metaclass=_Constructor):
    """`Kind(other)` is another handle to the same object, as it is in C++."""

    def _new_handle(self) -> Self:
        return self
