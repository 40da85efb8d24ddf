"""Streams, which run lists of primitives."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Self, TypeAlias

from tilewright.compat._members import member
from tilewright.compat.mkldnn.copying import Copyable
from tilewright.compat.mkldnn.enums import stream_kind, unscope
from tilewright.compat.mkldnn.errors import as_mkldnn_errors
from tilewright.compat.mkldnn.memories import memory
from tilewright.compat.mkldnn.primitives import primitive
from tilewright.errors import ArgumentError, Error
from tilewright.operations.parameters import show


class stream(Copyable):
    """Runs primitives in order: an eager one in `submit`, and a lazy one in `wait`."""

    kind: TypeAlias = stream_kind

    def __init__(self, kind: stream_kind | str = stream_kind.eager) -> None:
        self._is_lazy = member(stream_kind, "kind", kind) is stream_kind.lazy
        self._primitives: list[primitive] = []
        self._started = 0
        self._is_complete = False

    @as_mkldnn_errors("stream.submit")
    def submit(self, primitives: Iterable[primitive]) -> Self:
        """Add primitives to the stream. After a `wait`, they replace the list that `rerun` runs."""
        if not isinstance(primitives, Iterable):
            raise ArgumentError(f"it takes a list of primitives, got {show(primitives)}")
        given = [each for each in primitives if not isinstance(each, memory)]
        if odd := [each for each in given if not isinstance(each, primitive)]:
            raise ArgumentError(f"it takes a list of primitives, but one is {show(odd[0])}")
        if self._is_complete:
            self._primitives, self._started, self._is_complete = [], 0, False
        self._primitives += given
        return self if self._is_lazy else self._catch_up()

    def wait(self, block: bool = True) -> bool:
        """Run the primitives that have not run yet, and return True."""
        self._catch_up()._is_complete = True
        return True

    def rerun(self) -> Self:
        """Run again what was submitted, on the data that the memories hold now."""
        self._catch_up()._started = 0
        return self if self._is_lazy else self._catch_up()

    def _catch_up(self) -> Self:
        """Run the pending primitives. If one fails, those after it do not start."""
        pending, self._started = self._primitives[self._started :], len(self._primitives)
        for each in pending:
            try:
                each._run()
            except (Error, MemoryError):
                with as_mkldnn_errors(each._name):
                    raise
        return self


unscope(stream, stream_kind)
