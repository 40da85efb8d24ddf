"""Resampling, as a weighted sum of the slices that each tap picks."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tilewright.operations.intake import Array
from tilewright.operations.resample import Resample


def forward(operation: Resample, inputs: Mapping[str, Array]) -> list[Array]:
    x = np.moveaxis(inputs["x"], operation.axis, -1)
    picked = np.take(x, inputs["indices"], axis=-1, mode="clip")
    return [np.moveaxis((picked * inputs["weights"]).sum(-2), -1, operation.axis)]
