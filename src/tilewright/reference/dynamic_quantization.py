"""Dynamic quantisation, whose definition rounds each step to float32."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tilewright.operations.dynamic_quantization import DynamicQuantize
from tilewright.operations.intake import Array


def forward(operation: DynamicQuantize, inputs: Mapping[str, Array]) -> list[Array]:
    x = inputs["x"].astype(np.float32)
    low, high = x.min(initial=0), x.max(initial=0)
    scale = (high - low) / np.float32(255) or np.float32(1)
    zero_point = _saturated(np.rint(-low / scale))
    return [_saturated(np.rint(x / scale) + zero_point), np.asarray(scale, np.float64), zero_point]


def _saturated(steps: Array) -> Array:
    """The nearest numbers that a byte holds. NaN gives 0."""
    return np.asarray(np.fmin(np.fmax(steps, 0), 255), np.float64)
