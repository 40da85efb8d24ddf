"""Softmax, its logarithm, and their gradient."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tilewright.operations.intake import Array
from tilewright.operations.softmax import Softmax, SoftmaxBackward


def forward(operation: Softmax, inputs: Mapping[str, Array]) -> list[Array]:
    x, axes = inputs["x"], operation.axes
    distance = x - np.max(x, axes, keepdims=True, initial=-np.inf)
    powers = np.exp(distance)
    if not operation.log:
        return [powers / np.sum(powers, axes, keepdims=True)]
    # The largest power is 1, and would swamp the others in a plain sum.
    is_largest = distance == 0
    others = np.sum(powers, axes, keepdims=True, where=~is_largest)
    return [distance - np.log1p(others + (np.sum(is_largest, axes, keepdims=True) - 1))]


def backward(operation: SoftmaxBackward, inputs: Mapping[str, Array]) -> list[Array]:
    dy, y, axes = inputs["dy"], inputs["y"], operation.axes
    if operation.log:
        return [dy - np.exp(y) * np.sum(dy, axes, keepdims=True)]
    return [y * (dy - np.sum(dy * y, axes, keepdims=True))]
