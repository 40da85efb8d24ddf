"""What is made of the sources that one target gathers.

A reducer reads an item at each source and adds it to a state. Both are tuples of vectors.
A separable one has items and states alike, and `merge` combines them in any grouping.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from tilewright.cpu.pooling.axes import Taps
from tilewright.cpu.pooling.sites import Data, Site
from tilewright.cpu.views import dot
from tilewright.language.module import DType
from tilewright.language.values import Int, Value, fma, maximum, select

State: TypeAlias = Sequence[Value]


class Places(NamedTuple):
    """How the positions of a plane are numbered, and the type that holds those numbers."""

    strides: tuple[Int, ...]
    dtype: DType


class Sum(NamedTuple):
    source: Data
    dtype: DType
    squares: bool = False

    def start(self, target: Site) -> State:
        return [target.k.constant(0, self.dtype, target.lanes)]

    def read(self, source: Site) -> State:
        return [source.load(self.source, self.dtype)]

    def add(self, state: State, item: State, source: Site, target: Site) -> State:
        return [fma(item[0], item[0], state[0]) if self.squares else state[0] + item[0]]

    def merge(self, a: State, b: State) -> State:
        return [a[0] + b[0]]


class Max(NamedTuple):
    source: Data
    dtype: DType
    spreads_nan: bool

    def start(self, target: Site) -> State:
        return [target.k.constant(-math.inf, self.dtype, target.lanes)]

    def read(self, source: Site) -> State:
        return [source.load(self.source, self.dtype)]

    def add(self, state: State, item: State, source: Site, target: Site) -> State:
        return self.merge(state, item)

    def merge(self, a: State, b: State) -> State:
        larger = maximum(a[0], b[0])  # keeps a NaN in a, and passes over one in b
        return [select(b[0].equals(b[0]), larger, b[0]) if self.spreads_nan else larger]


class ArgMax(NamedTuple):
    """The maximum and its place. Taps must come in row-major order, so that the first wins."""

    source: Data
    dtype: DType
    spreads_nan: bool
    places: Places
    windows: tuple[Taps, ...]

    def start(self, target: Site) -> State:
        k = target.k
        first = [taps.first(target.coordinate(i)) for i, taps in enumerate(self.windows)]
        place = k.integer(dot(first, self.places.strides)).cast(self.places.dtype)
        return [k.constant(-math.inf, self.dtype, target.lanes), place.spread(target.lanes)]

    def read(self, source: Site) -> State:
        return [source.load(self.source, self.dtype)]

    def add(self, state: State, item: State, source: Site, target: Site) -> State:
        wins = self._beats(item[0], state[0])
        place = source.place(*self.places)
        return [select(wins, item[0], state[0]), select(wins, place, state[1])]

    def merge(self, a: State, b: State) -> State:
        wins = self._beats(b[0], a[0]) | (~self._beats(a[0], b[0]) & (b[1] < a[1]))
        return [select(wins, theirs, ours) for ours, theirs in zip(a, b, strict=True)]

    def _beats(self, value: Value, best: Value) -> Value:
        return ~(value <= best) & best.equals(best) if self.spreads_nan else value > best


class Winnings(NamedTuple):
    """The sum of dy over the windows that the target won."""

    source: Data
    winners: Data
    dtype: DType
    places: Places

    def start(self, target: Site) -> State:
        return [target.k.constant(0, self.dtype, target.lanes)]

    def read(self, source: Site) -> State:
        return [source.load(self.source, self.dtype), source.load(self.winners, self.places.dtype)]

    def add(self, state: State, item: State, source: Site, target: Site) -> State:
        has_won = item[1].equals(target.place(*self.places))
        return [select(has_won, state[0] + item[0], state[0])]


Reducer: TypeAlias = Sum | Max | ArgMax | Winnings
Separable: TypeAlias = Sum | Max


def blank(reducer: Reducer, vectors: State, mask: Value | None) -> State:
    """An item or a separable state, made harmless in the lanes that were loaded as zero."""
    if mask is None or not isinstance(reducer, Max | ArgMax):
        return vectors
    return [select(mask, vectors[0], -math.inf)]
