"""An element and its position as one integer, so that a plain maximum also finds the position.

The high half orders float32 values, the winner last. The low half falls as the position rises, so
the first of equal elements wins, and is 0 for padding.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tilewright.cpu.ops.filtering.rows import Cursor
from tilewright.kernels.finalizers import Outputs, Result
from tilewright.kernels.reducers import State
from tilewright.kernels.views import View
from tilewright.language.module import F32, F64, I32, I64
from tilewright.language.values import Int, Number, Value, select

NOWHERE = (1 << 32) - 1  # the position of padding. Every other is below it
LEAST_KEY = -(1 << 63)
_MAGNITUDE = (1 << 31) - 1


class Packing(NamedTuple):
    """A finalizer that writes the key of each element."""

    keys: View
    numbering: tuple[Int, ...]  # the strides by which positions count
    is_max: bool
    skips_nan: bool

    def finalize(self, cursor: Cursor, outputs: Outputs, state: State) -> None:
        value = state[0] + 0.0 if self.is_max else 0.0 - state[0]  # either makes -0 a tie with 0
        is_nan = value.differs(value)
        if self.skips_nan:
            order = _ordered(select(is_nan, -math.inf, value).bitcast(I32))
        else:
            order = select(is_nan, _MAGNITUDE, _ordered(value.bitcast(I32)))
        cursor.write(self.keys, order.cast(I64) << 32 | NOWHERE - cursor.offsets(self.numbering))


class Unpacking(NamedTuple):
    """A finalizer that hands the value and the index in a window's key to another."""

    result: Result
    per_channel: Number | None  # one over the number of channels, which positions count too

    def finalize(self, cursor: Cursor, outputs: Outputs, state: State) -> None:
        (key,) = state
        value = _ordered((key >> 32).cast(I32)).bitcast(F32)
        index = position = ~key & NOWHERE
        if self.per_channel is not None:
            index = ((position.cast(F64) + 0.5) * self.per_channel).cast(I64)
        index = select(position.equals(NOWHERE), -1, index)
        self.result.finalize(cursor, outputs, [value if self.result.is_max else 0.0 - value, index])


def _ordered(bits: Value) -> Value:
    """A float's bits as an integer of the same rank, or the reverse."""
    return bits ^ (bits >> 31 & _MAGNITUDE)
