"""Where a kernel is in all of its arrays. Every load and store of their data goes through here."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tilewright.cpu.blocks.streaming import stream
from tilewright.kernels.views import View, dot, find_in
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.module import DType
from tilewright.language.tails import load_first, store_first
from tilewright.language.values import Int, Value, is_known, select
from tilewright.runtime.arrays import CACHE_LINE


class Iota(NamedTuple):
    """A numbering of the elements of each result, by a stride for each axis."""

    strides: tuple[Int, ...]
    dtype: DType


class Local(View):
    """A thread's scratch for one tile. Its base is the tile's first element."""


class Tally(View):
    """Sums that a task adds its elements to."""


@dataclass(frozen=True)
class Cursor:
    """The first `count` lanes of a vector that lies along `axis`.

    It holds an address in each view, which a loop moves by its own part only. The code generator
    would not lift the other parts out of the loop, but it drops the addresses that go unused.
    """

    k: Kernel
    axis: int
    lanes: int
    count: Int
    places: Mapping[View, Pointer]
    positions: Mapping[Iota, Int]
    prefetches: Mapping[View, Int] = field(default_factory=dict)  # prefetch distances, in elements
    skews: Mapping[Iota, Value] = field(default_factory=dict)  # each lane's position past lane 0
    streams: bool = False  # whether writes go past the caches

    @classmethod
    def origin(cls, k: Kernel, axis: int, lanes: int, formulas: object) -> Cursor:
        """The cursor at the first element of every view in a tree of tuples."""
        places = {view: view.base for view in find_in(formulas, View)}
        return cls(k, axis, lanes, lanes, places, dict.fromkeys(find_in(formulas, Iota), 0))

    def moved(self, axis: int, *distances: Int) -> Cursor:
        """The cursor moved by one distance along `axis`, and by the others along those after it."""
        return replace(
            self,
            places={v: at + dot(distances, v.strides[axis:]) for v, at in self.places.items()},
            positions={p: n + dot(distances, p.strides[axis:]) for p, n in self.positions.items()},
        )

    def prefetching(self, move: Sequence[Int]) -> Cursor:
        """The cursor that prefetches the elements that lie so far along each axis."""
        return replace(self, prefetches={view: dot(move, view.strides) for view in self.places})

    def as_corner(self) -> Cursor:
        """The cursor as the first of a tile, where local scratch starts."""
        places = {v: v.base if isinstance(v, Local) else at for v, at in self.places.items()}
        return replace(self, places=places)

    def skewed(self, rows: Value) -> Cursor:
        """The cursor whose lanes are so many steps past the first along the last reduced axis."""
        skews = {
            p: rows.cast(p.dtype) * self.k.integer(p.strides[-1]).cast(p.dtype)
            for p in self.positions
        }
        return replace(self, skews=skews)

    def read(self, view: View, dtype: DType | None = None) -> Value:
        stored = self._load(view)
        return stored if dtype is None else view.base.decode(stored, dtype)

    def write(self, view: View, value: Value) -> None:
        place, stored = self.places[view], view.base.encode(value).broadcast(self.lanes)
        if self.streams and not isinstance(view, Local | Tally):
            stream(self.k, place, stored, self.count)
            return
        store_first(self.k, place, stored, self.count, view.strides[self.axis])

    def prefetch(self, views: Iterable[View]) -> None:
        """Prefetch the vector that lies ahead in each view."""
        most = self.count if isinstance(self.count, int) else self.lanes
        for view in views:
            later, stride = self.places[view] + self.prefetches[view], view.strides[self.axis]
            if isinstance(stride, int):
                for offset in range(0, most * abs(stride), CACHE_LINE // later.dtype.itemsize):
                    (later + offset).prefetch()

    def first_position(self, positions: Iota) -> Value:
        return self.k.integer(self.positions[positions]).cast(positions.dtype)

    def position(self, positions: Iota) -> Value:
        return self.skews[positions] + self.first_position(positions)

    def inside(self, value: Value, otherwise: Value) -> Value:
        """`value` in the first `count` lanes, and `otherwise` in the rest."""
        if is_known(self.count, self.lanes):
            return value
        return select(self.k.first_lanes(self.lanes, self.count), value, otherwise)

    def _load(self, view: View) -> Value:
        stride = view.strides[self.axis]
        return load_first(self.k, self.places[view], self.lanes, self.count, stride)
