"""Single numbers to and from quantised integers."""

from __future__ import annotations

import numpy as np

from tilewright.compat.armnn.errors import InvalidArgumentException
from tilewright.compat.armnn.structs import as_float32, as_int32
from tilewright.functions.elementwise import elementwise
from tilewright.operations.parameters import choice
from tilewright.operations.quantization import Quantized

_TYPES = ("uint8", "int8", "int16", "int32")


def quantize(value: float, scale: float, offset: int, target_dtype: str) -> int:
    """value / scale, rounded with halves away from zero, plus the offset, saturated."""
    dtype = choice("quantize: target_dtype", target_dtype, _TYPES)
    x = np.array([as_float32("quantize: value", value)], np.float32)
    if np.isnan(x):
        raise InvalidArgumentException("quantize: NaN has no quantised value")
    return int(elementwise(x, quantize=(scale, offset, dtype), rounding="armnn").q[0])


def dequantize(value: int, scale: float, offset: int, from_dtype: str) -> float:
    """(value - offset) * scale, in float32."""
    limits = np.iinfo(choice("dequantize: from_dtype", from_dtype, _TYPES))
    if not limits.min <= as_int32("dequantize: value", value) <= limits.max:
        raise InvalidArgumentException(f"dequantize: {value} is outside the range of {from_dtype}")
    return float(Quantized(np.array(value, from_dtype), scale, offset).dequantize())
