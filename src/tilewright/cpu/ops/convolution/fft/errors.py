"""How large the rounding error of a block's transforms can be."""

from __future__ import annotations

import numpy as np

from tilewright.language.module import DType

# The largest that was measured on spikes, tones and edges. Most blocks reach 2.
_ROUNDINGS = 12
MOST_ROUNDED_ERROR = 0.25  # whole results are right after rounding, if their error is below this


def relative_error(dtype: DType) -> float:
    """The error of transforms in a type, relative to a bound on the largest result."""
    return _ROUNDINGS * float(np.finfo(dtype).eps) / 2
