"""An element and its position as one key, so that a plain maximum also finds the position.

The high half of a key ranks the values, the winner last. The low half falls as the position rises,
so the first of equal elements wins, and it is 0 for padding. The key of a float32 is one int64,
and that of a float64 is two in neighbouring lanes.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tilewright.cpu.ops.filtering.results import Cursor
from tilewright.kernels.finalizers import Outputs, Result
from tilewright.kernels.reducers import Extreme, State
from tilewright.kernels.views import View
from tilewright.language.maths import quotient
from tilewright.language.module import F32, I32, I64, DType
from tilewright.language.values import Int, Number, Value, maximum, select

LEAST_KEY = -(1 << 63)


def nowhere(dtype: DType) -> int:
    """The position of padding among values of this type. Every other is below it."""
    return (1 << (32 if dtype == F32 else 52)) - 1


class GreatestPair(Extreme):
    """The maximum of keys that take two lanes each."""

    def merge(self, a: State, b: State) -> State:
        highs = [lane & -2 for lane in range(a[0].lanes)]
        old, new = a[0].shuffle(highs), b[0].shuffle(highs)
        return [select(new > old, b[0], select(new < old, a[0], maximum(a[0], b[0])))]


class Packing(NamedTuple):
    """A finalizer that writes the key of each element."""

    keys: View
    numbering: tuple[Int, ...]  # the strides by which positions count
    is_max: bool
    skips_nan: bool

    def finalize(self, cursor: Cursor, outputs: Outputs, state: State) -> None:
        value = state[0] + 0.0 if self.is_max else 0.0 - state[0]  # either makes -0 a tie with 0
        is_nan, word = value.differs(value), I32 if value.dtype == F32 else I64
        if self.skips_nan:
            rank = _ranked(select(is_nan, -math.inf, value).bitcast(word))
        else:
            rank = select(is_nan, int(np.iinfo(word).max), _ranked(value.bitcast(word)))
        low = nowhere(value.dtype) - cursor.offsets(self.numbering)
        if word == I32:
            cursor.write(self.keys, rank.cast(I64) << 32 | low)
        else:
            cursor.write(self.keys, rank)
            cursor.write(self.keys.moved(1), low)


class Unpacking(NamedTuple):
    """A finalizer that hands the value and the index in a window's key to another."""

    result: Result
    per_channel: Number | None  # one over the number of channels, which positions count too

    def finalize(self, cursor: Cursor, outputs: Outputs, state: State) -> None:
        (key,), dtype = state, self.result.dtype
        if dtype == F32:
            rank, low = (key >> 32).cast(I32), key
        else:
            rank, low = (key.shuffle(range(half, key.lanes, 2)) for half in (0, 1))
            k, (*row, first), column, lanes, filled = cursor
            cursor = Cursor(k, (*row, first // 2), column // 2, lanes // 2, filled // 2)
        value = _ranked(rank).bitcast(dtype)
        index = position = ~low & nowhere(dtype)
        if self.per_channel is not None:
            index = quotient(position, self.per_channel)
        index = select(position.equals(nowhere(dtype)), -1, index)
        self.result.finalize(cursor, outputs, [value if self.result.is_max else 0.0 - value, index])


def _ranked(bits: Value) -> Value:
    """A float's bits as an integer of the same rank, or the reverse."""
    return bits ^ (bits >> 8 * bits.dtype.itemsize - 1 & int(np.iinfo(bits.dtype).max))
