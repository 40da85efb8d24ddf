"""How a resizing reads and writes the elements of its arrays."""

from __future__ import annotations

import numpy as np

from tilewright.language.memory import Pointer
from tilewright.language.module import I32, DType
from tilewright.language.quantizer import Quantizer
from tilewright.language.values import Int, Value, fma, maximum, minimum
from tilewright.operations.resize import Resizing

_ROUNDING_ERRORS = 4  # in units of the last place, after a pass along each axis
_ALMOST_HALF = 0.5 - 2.0**-25
# Down after a nudge upwards, or a flat area would lose 1 wherever its weights round down.
_SUMS_DOWN = "sums down"
# Plain pixels give no NaN, so the instructions that pack bytes can also saturate them.
_PIXELS_AWAY = "pixels away from zero"


def typed(operation: Resizing, dtype: DType, source: Pointer, target: Pointer) -> list[Pointer]:
    """The two arrays, set up to convert their elements to and from `dtype`."""
    if dtype.kind == "i":  # only the bits are copied
        return [array.cast(np.dtype(f"i{array.dtype.itemsize}")) for array in (source, target)]
    if source.quantizer and source.quantizer == target.quantizer:  # the scale cancels
        steps = source.quantizer._replace(scale=None)
        source, target = source.quantized(steps), target.quantized(steps)
    if quantizer := target.quantizer:
        is_pixels = source.dtype == target.dtype == np.uint8 and not source.quantizer
        if quantizer.rounding == "down" and operation.geometry.filter.mode != "nearest":
            target = target.quantized(quantizer._replace(rounding=_SUMS_DOWN))
        elif quantizer == (None, 0, "armnn") and is_pixels:
            target = target.quantized(quantizer._replace(rounding=_PIXELS_AWAY))
    return [source, target]


def write(place: Pointer, value: Value, stride: Int) -> None:
    place.write(rounded(place, value), stride=stride)


def rounded(place: Pointer, value: Value) -> Value:
    """What to write to an array: its own elements, if one of resizing's roundings applies."""
    quantizer = place.quantizer or Quantizer()
    if quantizer.rounding == _SUMS_DOWN:
        value = fma(abs(value), _ROUNDING_ERRORS * float(np.finfo(value.dtype).eps), value)
        return quantizer._replace(rounding="down").encode(value, place.dtype)
    if quantizer.rounding == _PIXELS_AWAY:
        whole = (value + _ALMOST_HALF).cast(I32)
        return minimum(maximum(whole, 0), 255).cast(place.dtype)
    return value
