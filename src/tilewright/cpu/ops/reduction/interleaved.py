"""Rows of two to four elements, such as the colours of pixels, that lie end to end in memory.

Each lane works on a row of its own, while memory is moved in whole vectors, with no mask.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.cpu.ops.reduction.cursor import Cursor
from tilewright.kernels.views import View
from tilewright.language.values import Value


@dataclass(frozen=True, kw_only=True)
class _Column(Cursor):
    """One element of each row. The columns of the same rows share `loaded` and `written`."""

    rows: Cursor
    picks: range
    loaded: dict[View, Value]
    written: dict[View, list[Value]]

    def _load(self, view: View) -> Value:
        if view not in self.loaded:
            self.loaded[view] = self.rows.read(view)
        return self.loaded[view].shuffle(self.picks)

    def prefetch(self, views: Iterable[View]) -> None:
        if self.picks[0] == 0:
            self.rows.prefetch(views)

    def write(self, view: View, value: Value) -> None:
        self.written.setdefault(view, []).append(value.broadcast(self.lanes))


def columns_of_rows(first: Cursor, row_axis: int, length: int) -> Iterator[Cursor]:
    """The columns in turn. What is written to them reaches memory after the last."""
    width = first.lanes * (2 if length == 2 else 4)
    rows = replace(first, axis=row_axis, lanes=width, count=first.count * length)
    loaded: dict[View, Value] = {}
    written: dict[View, list[Value]] = {}
    for column in range(length):
        cursor, picks = first.moved(row_axis, column), range(column, first.lanes * length, length)
        yield _Column(**vars(cursor), rows=rows, picks=picks, loaded=loaded, written=written)
    for view, columns in written.items():
        picks_back = [i % length * first.lanes + i // length % first.lanes for i in range(width)]
        rows.write(view, _joined(columns).shuffle(picks_back))


def _joined(vectors: Sequence[Value]) -> Value:
    """The vectors one after another, and then zeros up to a power of two."""
    if len(vectors) == 1:
        return vectors[0]
    half = (len(vectors) + 1) // 2
    left, right = _joined(vectors[:half]), _joined(vectors[half:])
    return left.shuffle(range(2 * left.lanes), right.shuffle(range(left.lanes)))
