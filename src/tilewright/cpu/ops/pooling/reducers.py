"""What is made of the sources that one target gathers.

A reducer reads an item at each source and adds it to a state. Both are tuples of vectors. A state
starts at the site of the first source, and `merge` combines the states of two sets of sources.
"""

from __future__ import annotations

import math
from typing import NamedTuple, TypeAlias

import numpy as np

from tilewright.cpu.ops.pooling.sites import Data, Site
from tilewright.kernels.states import State
from tilewright.language.module import DType
from tilewright.language.values import Int, Value, fma, maximum, select


class Places(NamedTuple):
    """How the positions of a plane are numbered, and the type that holds those numbers."""

    strides: tuple[Int, ...]
    dtype: DType


class Sum(NamedTuple):
    source: Data
    dtype: DType
    squares: bool = False
    is_strict: bool = False  # whether each product and sum must be rounded, in row-major order

    def start(self, first: Site) -> State:
        return [first.k.constant(0, self.dtype, first.lanes)]

    def read(self, source: Site) -> State:
        return [source.load(self.source, self.dtype)]

    def add(self, state: State, item: State, source: Site, target: Site) -> State:
        (total,), (value,) = state, item
        if not self.squares:
            return [total + value]
        return [total + value * value if self.is_strict else fma(value, value, total)]

    def merge(self, a: State, b: State) -> State:
        return [a[0] + b[0]]


class Max(NamedTuple):
    source: Data
    dtype: DType
    spreads_nan: bool

    def start(self, first: Site) -> State:
        return [first.k.constant(_least(self.dtype), self.dtype, first.lanes)]

    def read(self, source: Site) -> State:
        return [source.load(self.source, self.dtype)]

    def add(self, state: State, item: State, source: Site, target: Site) -> State:
        return self.merge(state, item)

    def merge(self, a: State, b: State) -> State:
        larger = maximum(a[0], b[0])  # keeps a NaN in a, and passes over one in b
        if not self.spreads_nan:
            return [larger]
        # A word of ones is a NaN, and setting bits costs less than a blend.
        bits = larger.bitcast(np.dtype(f"i{self.dtype.itemsize}"))
        return [select(b[0].differs(b[0]), -1, bits).bitcast(self.dtype)]


class ArgMax(NamedTuple):
    """The maximum and its place. Taps must be added in row-major order, so that the first wins."""

    source: Data
    dtype: DType
    spreads_nan: bool
    places: Places

    def start(self, first: Site) -> State:
        place = first.place(*self.places).broadcast(first.lanes)
        return [first.k.constant(-math.inf, self.dtype, first.lanes), place]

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

    def start(self, first: Site) -> State:
        return [first.k.constant(0, self.dtype, first.lanes)]

    def read(self, source: Site) -> State:
        return [source.load(self.source, self.dtype), source.load(self.winners, self.places.dtype)]

    def add(self, state: State, item: State, source: Site, target: Site) -> State:
        has_won = item[1].equals(target.place(*self.places))
        return [state[0] + select(has_won, item[0], 0)]

    def merge(self, a: State, b: State) -> State:
        return [a[0] + b[0]]


Reducer: TypeAlias = Sum | Max | ArgMax | Winnings


def neutral(reducer: Reducer, site: Site) -> State:
    """A state that `merge` passes over. Its first vector is also an item that `add` passes over."""
    if not isinstance(reducer, ArgMax):
        return reducer.start(site)
    dtype = reducer.places.dtype
    return [reducer.start(site)[0], site.k.constant(np.iinfo(dtype).max, dtype, site.lanes)]


def _least(dtype: DType) -> float:
    return -math.inf if dtype.kind == "f" else np.iinfo(dtype).min
