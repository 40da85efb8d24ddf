"""How integers stand for real numbers: real = (integer - zero_point) * scale."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tilewright.language.module import BOOL, F32, F64, I32, I64, DType
from tilewright.language.values import Number, Value, constant, intrinsic, is_known, minimum, select


class Quantizer(NamedTuple):
    """A scale and a zero point, scalars or vectors. A scale of None is 1, and costs no division."""

    scale: Number | None = None
    zero_point: Number = 0
    rounding: str = "half_even"

    def decode(self, stored: Value, dtype: DType) -> Value:
        steps = stored.cast(dtype) - _as_type(self.zero_point, dtype)
        return steps if self.scale is None else steps * _as_type(self.scale, dtype)

    def encode(self, real: Value, dtype: DType) -> Value:
        """Quantise: divide, round, add the zero point, saturate. NaN gives the lowest integer."""
        is_plain = self.scale is None and is_known(self.zero_point, 0)
        if dtype.itemsize > 2:
            real = real.cast(F64)  # a float32 holds neither limit
        elif self.rounding == "armnn" and not is_plain:
            real = real.cast(F32)  # Arm NN divides in float32, which can move a value onto a half
        steps = real if self.scale is None else real / _as_type(self.scale, real.dtype)
        if not np.can_cast(dtype, I32):  # no such type has a zero point
            return _round_long(steps, dtype, self.rounding)
        limits, zero = np.iinfo(dtype), _as_type(self.zero_point, real.dtype)
        low, high = int(limits.min) - zero, int(limits.max) - zero
        steps = minimum(select(steps > low, steps, low), high)
        return (_round(steps, self.rounding) + _as_type(self.zero_point, I32)).cast(dtype)


def _round(x: Value, rule: str) -> Value:
    """A float rounded to int32 by a rule, without the instructions that only some targets have."""
    if rule == "armnn":  # halves go away from zero
        almost_half = float(np.nextafter(x.dtype.type(0.5), x.dtype.type(0)))
        return (x + intrinsic("copysign", almost_half, x)).cast(I32)
    # The last place of this number is worth 1, so adding it rounds halves to even.
    pivot = constant(x.module, 1.5 * 2.0 ** np.finfo(x.dtype).nmant, x.dtype)
    word = I32 if x.dtype == F32 else I64
    shifted = x + pivot
    nearest = shifted.bitcast(word) - pivot.bitcast(word)
    if rule == "down":
        nearest -= (shifted - pivot > x).cast(word)
    return nearest.cast(I32)


def _round_long(x: Value, dtype: DType, rule: str) -> Value:
    """A float64 rounded and saturated, for the types that an int32 cannot hold."""
    limits = np.iinfo(dtype)
    # The greatest integer of 64 bits is no float64, and would round up to one past the type.
    low, high = float(limits.min), float(np.nextafter(float(limits.max), 0))
    clamped = minimum(select(x > low, x, low), high)
    whole = clamped.cast(dtype)
    rest = clamped - whole.cast(F64)
    if rule == "down":
        moves = rest < 0
    elif rule == "armnn":
        moves = abs(rest) >= 0.5
    else:
        moves = (abs(rest) > 0.5) | (abs(rest).equals(0.5) & (whole & 1).cast(BOOL))
    step = moves.cast(dtype)
    return select(x > high, int(limits.max), select(rest < 0, whole - step, whole + step))


def _as_type(number: Number, dtype: DType) -> Number:
    return number.cast(dtype) if isinstance(number, Value) else number
