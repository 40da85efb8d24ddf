"""What is made of the sources that one target gathers.

A reducer reads an item at each source and adds it to a state. Both are tuples of vectors. A state
starts at the cursor of the first source, and `merge` combines the states of two sets of sources.
"""

from __future__ import annotations

import math
from typing import NamedTuple, TypeAlias

import numpy as np

from tilewright.cpu.ops.pooling.cursors import Cursor, Data
from tilewright.kernels.states import State
from tilewright.language.module import DType
from tilewright.language.values import Int, Value, fma, maximum, select


class Indexing(NamedTuple):
    """How the positions of a plane are numbered, and the type that holds those numbers."""

    strides: tuple[Int, ...]
    dtype: DType


class Sum(NamedTuple):
    source: Data
    dtype: DType
    squares: bool = False
    is_strict: bool = False  # whether each product and sum must be rounded, in row-major order

    def start(self, first: Cursor) -> State:
        return [first.k.constant(0, self.dtype, first.lanes)]

    def read(self, source: Cursor) -> State:
        return [source.load(self.source, self.dtype)]

    def add(self, state: State, item: State, source: Cursor, target: Cursor) -> State:
        (total,), (value,) = state, item
        if not self.squares:
            return [total + value]
        return [total + value * value if self.is_strict else fma(value, value, total)]

    def merge(self, a: State, b: State) -> State:
        return [a[0] + b[0]]


class Max(NamedTuple):
    source: Data
    dtype: DType
    propagates_nan: bool

    def start(self, first: Cursor) -> State:
        return [first.k.constant(_least(self.dtype), self.dtype, first.lanes)]

    def read(self, source: Cursor) -> State:
        return [source.load(self.source, self.dtype)]

    def add(self, state: State, item: State, source: Cursor, target: Cursor) -> State:
        return self.merge(state, item)

    def merge(self, a: State, b: State) -> State:
        larger = maximum(a[0], b[0])  # keeps a NaN in a, and passes over one in b
        if not self.propagates_nan:
            return [larger]
        # A word of ones is a NaN, and setting bits costs less than a blend.
        bits = larger.bitcast(np.dtype(f"i{self.dtype.itemsize}"))
        return [select(b[0].differs(b[0]), -1, bits).bitcast(self.dtype)]


class ArgMax(NamedTuple):
    """The maximum and its index. Taps must be added in row-major order, so that the first wins."""

    source: Data
    dtype: DType
    propagates_nan: bool
    indexing: Indexing

    def start(self, first: Cursor) -> State:
        place = first.flat_index(*self.indexing).broadcast(first.lanes)
        return [first.k.constant(-math.inf, self.dtype, first.lanes), place]

    def read(self, source: Cursor) -> State:
        return [source.load(self.source, self.dtype)]

    def add(self, state: State, item: State, source: Cursor, target: Cursor) -> State:
        wins = self._beats(item[0], state[0])
        place = source.flat_index(*self.indexing)
        return [select(wins, item[0], state[0]), select(wins, place, state[1])]

    def merge(self, a: State, b: State) -> State:
        wins = self._beats(b[0], a[0]) | (~self._beats(a[0], b[0]) & (b[1] < a[1]))
        return [select(wins, theirs, ours) for ours, theirs in zip(a, b, strict=True)]

    def _beats(self, value: Value, best: Value) -> Value:
        return ~(value <= best) & best.equals(best) if self.propagates_nan else value > best


class MaxGradient(NamedTuple):
    """The sum of dy over the windows whose argmax is the target."""

    source: Data
    argmax: Data
    dtype: DType
    indexing: Indexing

    def start(self, first: Cursor) -> State:
        return [first.k.constant(0, self.dtype, first.lanes)]

    def read(self, source: Cursor) -> State:
        return [source.load(self.source, self.dtype), source.load(self.argmax, self.indexing.dtype)]

    def add(self, state: State, item: State, source: Cursor, target: Cursor) -> State:
        is_argmax = item[1].equals(target.flat_index(*self.indexing))
        return [state[0] + select(is_argmax, item[0], 0)]

    def merge(self, a: State, b: State) -> State:
        return [a[0] + b[0]]


Reducer: TypeAlias = Sum | Max | ArgMax | MaxGradient


def neutral(reducer: Reducer, cursor: Cursor) -> State:
    """A state that `merge` passes over. Its first vector is also an item that `add` passes over."""
    if not isinstance(reducer, ArgMax):
        return reducer.start(cursor)
    dtype = reducer.indexing.dtype
    return [reducer.start(cursor)[0], cursor.k.constant(np.iinfo(dtype).max, dtype, cursor.lanes)]


def _least(dtype: DType) -> float:
    return -math.inf if dtype.kind == "f" else np.iinfo(dtype).min
