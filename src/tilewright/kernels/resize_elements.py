"""How a resizing reads and writes the elements of its arrays."""

from __future__ import annotations

import numpy as np

from tilewright.language.arguments import Fixed
from tilewright.language.memory import Pointer
from tilewright.language.module import BOOL, I32, DType
from tilewright.language.quantizer import Quantizer
from tilewright.language.values import Int, Value, fma, maximum, minimum, select
from tilewright.operations.resize import Resizing

_ROUNDING_ERRORS = 4  # in units of the last place, after a pass along each axis
_ALMOST_HALF = 0.5 - 2.0**-25


def typed(operation: Resizing, dtype: DType, source: Pointer, target: Pointer) -> list[Pointer]:
    """The two arrays, set up to convert their elements to and from `dtype`."""
    if dtype.kind == "i":  # only the bits are copied
        return [array.cast(np.dtype(f"i{array.dtype.itemsize}")) for array in (source, target)]
    if source.quantizer and source.quantizer == target.quantizer:  # the scale cancels
        steps = source.quantizer._replace(scale=None)
        return [source.quantized(steps), target.quantized(steps)]
    if target.dtype.kind in "iu" and not target.quantizer:
        return [source, target.quantized(Quantizer(None, Fixed(0), operation.rounding))]
    return [source, target]


def write(place: Pointer, value: Value, stride: Int) -> None:
    place.write(rounded(place, value), stride=stride)


def rounded(place: Pointer, value: Value) -> Value:
    """What to write to an array, so that it is rounded and saturated if that holds integers."""
    _, zero_point, rounding = place.quantizer or Quantizer(rounding="")
    if rounding == "down":  # or a flat area would lose 1 wherever its weights round down
        value = fma(abs(value), _ROUNDING_ERRORS * float(np.finfo(value.dtype).eps), value)
    if rounding and place.dtype.itemsize >= I32.itemsize:
        value = _long_integers(value, place.dtype, rounding)
    elif place.dtype == np.uint8 and rounding == "armnn" and isinstance(zero_point, int):
        # Plain pixels give no NaN, so the instructions that pack bytes can also saturate them.
        whole = (value + _ALMOST_HALF).cast(I32)
        value = minimum(maximum(whole, 0), 255).cast(place.dtype)
    return value


def _long_integers(value: Value, dtype: DType, rounding: str) -> Value:
    """A float64 rounded and saturated, for the types that a `Quantizer`'s int32 cannot hold."""
    limits = np.iinfo(dtype)
    below_greatest = float(np.nextafter(float(limits.max), 0))
    clamped = minimum(maximum(value, float(limits.min)), below_greatest)
    whole = clamped.cast(dtype)
    whole -= (whole.cast(value.dtype) > clamped).cast(dtype)
    rest = clamped - whole.cast(value.dtype)
    if rounding != "down":
        tie_goes_up: Value = clamped > 0 if rounding == "armnn" else (whole & 1).cast(BOOL)
        whole += ((rest > 0.5) | (rest.equals(0.5) & tie_goes_up)).cast(dtype)
    return select(value > below_greatest, int(limits.max), whole)
