"""The rounding error of a point's sum, relative to the root of the sum of its terms' squares."""

from __future__ import annotations

from math import sqrt

from tilewright.cpu.gemm.accuracy import tolerance
from tilewright.language.module import F32

# Fitted to the errors measured on normal data, in float32.
_ERROR_OF_ROUNDING, _ROUNDINGS_IN_TRANSFORMS = 1.8e-8, 12


def usual_error(roundings: int) -> float:
    """The relative error's standard deviation in float32, for a sum that rounds so many times."""
    return sqrt(roundings + _ROUNDINGS_IN_TRANSFORMS) * _ERROR_OF_ROUNDING


def error_in_tolerances(roundings: int) -> float:
    """`usual_error` in units of the tolerance, which makes it hold for every type."""
    return usual_error(roundings) / tolerance(F32)
