"""Division by a multiplication and a shift, since a GPU has no instruction that divides."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tilewright.language.module import I64
from tilewright.language.values import Int, Value

_U32, _U64 = np.dtype(np.uint32), np.dtype(np.uint64)


class Divisor(int):
    """A positive run-time argument, by which `//` and `%` are quick in the kernel."""

    def packed(self) -> PackedDivisor:
        shift = (self - 1).bit_length()
        multiplier = (((1 << shift) - self) << 32) // self + 1
        return PackedDivisor(int(self), multiplier - (multiplier >> 31 << 32), shift)


class PackedDivisor(NamedTuple):
    """The parameters in which a divisor reaches a kernel."""

    value: Any
    multiplier: Any
    shift: Any

    def unpacked(self) -> Value:
        return self.value if self.value.dtype == I64 else _DivisorValue(*self)


class _DivisorValue(Value):
    def __init__(self, value: Value, multiplier: Value, shift: Value) -> None:
        super().__init__(value.module, value.ir, value.dtype)
        self._multiplier, self._shift = multiplier, shift

    def __rfloordiv__(self, number: Int) -> Value:
        if not isinstance(number, Value):
            return super().__rfloordiv__(number)
        bits = number.cast(_U32)
        high = (bits.cast(_U64) * self._multiplier.cast(_U32).cast(_U64) >> 32).cast(_U32)
        return ((high + bits) >> self._shift.cast(_U32)).cast(number.dtype)

    def __rmod__(self, number: Int) -> Value:
        return number - number // self * self
