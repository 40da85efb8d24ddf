"""Conversions between float32 and the two 16-bit floats, which kernels hold as plain integers.

Left to itself, LLVM calls library functions for these on most targets, and those do not link.
Nothing here meets a denormal float32 on the way, so flushing those changes no float16.
"""

from __future__ import annotations

import numpy as np

from tilewright.language.module import F32, I32, DType, type_name
from tilewright.language.values import Value, minimum, select
from tilewright.operations.elements import is_bfloat16

_BITS = np.dtype(np.uint16)
_MAGNITUDE, _INFINITY = 0x7FFFFFFF, 0x7F800000  # as bits of a float32
_EXTRA_BITS = 13  # that the fraction of a float32 has over that of a float16
_EXTRA_BIAS = (127 - 15) << 23
_LEAST_NORMAL = (127 - 14) << 23  # of float16, as bits of a float32
_HALF_INFINITY, _HALF_NAN = 0x7C00, 0x7E00


def to_float32(half: Value) -> Value:
    """Exact."""
    if not is_bfloat16(half.dtype) and half.module.target.converts_float16:
        native = half.module.let(f"bitcast {half.typed} to {_native_type(half)}")
        wide = type_name(F32, half.lanes)
        return half._result(f"fpext {_native_type(half)} {native} to {wide}", F32)
    bits = half.bitcast(_BITS).cast(I32)
    return (bits << 16).bitcast(F32) if is_bfloat16(half.dtype) else _from_float16_bits(bits)


def from_float32(value: Value, dtype: DType) -> Value:
    """To the nearest, ties to even. What is too large becomes infinite, and NaN stays NaN."""
    if not is_bfloat16(dtype) and value.module.target.converts_float16:
        native = value.module.let(f"fptrunc {value.typed} to {_native_type(value)}")
        narrow = type_name(dtype, value.lanes)
        return value._result(f"bitcast {_native_type(value)} {native} to {narrow}", dtype)
    bits = _to_bfloat16_bits(value) if is_bfloat16(dtype) else _to_float16_bits(value)
    return bits.cast(_BITS).bitcast(dtype)


def _native_type(like: Value) -> str:
    return "half" if like.lanes == 1 else f"<{like.lanes} x half>"


def _shifted_to_nearest(bits: Value, places: int) -> Value:
    is_odd = (bits >> places) & 1
    return (bits + ((1 << (places - 1)) - 1) + is_odd) >> places


def _to_bfloat16_bits(value: Value) -> Value:
    # Rounding could carry a NaN's fraction into its sign.
    return select(value.differs(value), 0x7FC0, _shifted_to_nearest(value.bitcast(I32), 16))


def _from_float16_bits(bits: Value) -> Value:
    magnitude = bits & 0x7FFF
    moved = magnitude << _EXTRA_BITS
    normal = select(magnitude >= _HALF_INFINITY, moved | _INFINITY, moved + _EXTRA_BIAS)
    denormal = (magnitude.cast(F32) * 2.0**-24).bitcast(I32)
    sign = (bits ^ magnitude) << 16
    return (select(magnitude < 1 << 10, denormal, normal) | sign).bitcast(F32)


def _to_float16_bits(value: Value) -> Value:
    bits = value.bitcast(I32)
    magnitude = bits & _MAGNITUDE
    normal = minimum(_shifted_to_nearest(magnitude - _EXTRA_BIAS, _EXTRA_BITS), _HALF_INFINITY)
    # The last place of 0.5 is worth the least denormal float16, so this addition does the rounding.
    denormal = (magnitude.bitcast(F32) + 0.5).bitcast(I32) & 0x7FF
    finite = select(magnitude < _LEAST_NORMAL, denormal, normal)
    return select(magnitude > _INFINITY, _HALF_NAN, finite) | ((bits >> 16) & 0x8000)
