"""The accuracy that every convolution kernel answers for. The manual states it as a contract."""

from __future__ import annotations

import numpy as np

from tilewright.language.module import F32, DType

# The most additions in one running sum. Equal terms all round one way, by 2e-8 of the sum for each.
LONGEST_SUM = 4096


def tolerance(dtype: DType) -> float:
    """The error that a result may have, over the sum of the magnitudes of its products."""
    return 1e-4 * float(np.finfo(dtype).eps / np.finfo(F32).eps)


def least_magnitude(dtype: DType) -> float:
    """Below this, the values within a transform may be denormal, and lose their digits."""
    return float(np.finfo(dtype).tiny / np.finfo(dtype).eps)
