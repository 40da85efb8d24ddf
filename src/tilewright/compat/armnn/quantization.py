"""Single numbers to and from quantised integers. Unlike a tensor, they take any int32 offset."""

from __future__ import annotations

import math

import numpy as np

from tilewright import post
from tilewright.compat.armnn.errors import InvalidArgumentException
from tilewright.compat.armnn.structs import as_float32, as_int32
from tilewright.functions.elementwise import elementwise
from tilewright.operations.parameters import choice
from tilewright.operations.post_ops import PostOp

_TYPES = ("uint8", "int8", "int16", "int32")
_ALWAYS_WHOLE = 2**23  # from here on a float32 has no fraction


def quantize(value: float, scale: float, offset: int, target_dtype: str) -> int:
    """value / scale, rounded with halves away from zero, plus the offset, saturated.

    As in Arm NN, the quotient and the sum are float32 for every type.
    """
    dtype = choice("quantize: target_dtype", target_dtype, _TYPES)
    value, scale = as_float32("quantize: value", float(value)), as_float32("quantize: scale", scale)
    shift = post.add(np.float32(as_int32("quantize: offset", offset)))
    steps = _in_float32(value, post.divide(np.float32(scale)))
    if not scale or math.isnan(steps):
        raise InvalidArgumentException(f"quantize: {value} has no quantised value at scale {scale}")
    whole = _rounded(steps, "int32") if abs(steps) < _ALWAYS_WHOLE else steps
    return _rounded(_in_float32(whole, shift), dtype)


def dequantize(value: int, scale: float, offset: int, from_dtype: str) -> float:
    """(value - offset) * scale, in float32."""
    limits = np.iinfo(choice("dequantize: from_dtype", from_dtype, _TYPES))
    if not limits.min <= value <= limits.max:
        raise InvalidArgumentException(f"dequantize: {value} is outside the range of {from_dtype}")
    steps = int(value) - as_int32("dequantize: offset", offset)
    return _in_float32(steps, post.multiply(np.float32(as_float32("dequantize: scale", scale))))


def _in_float32(number: float, step: PostOp) -> float:
    return float(elementwise(np.array([number], np.float32), step)[0])


def _rounded(number: float, dtype: str) -> int:
    x = np.array([number], np.float32)
    return int(elementwise(x, quantize=(1, 0, dtype), rounding="armnn").q[0])
