"""Batch normalization and its gradient."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tilewright.operations.intake import Array
from tilewright.operations.normalization import BatchNorm, BatchNormBackward, Normalization
from tilewright.reference.post_ops import apply_post_ops, post_ops_gradient
from tilewright.reference.reduction import mean_and_variance


def forward(operation: BatchNorm, inputs: Mapping[str, Array]) -> list[Array]:
    if operation.training:
        mean, variance = mean_and_variance(operation, inputs["x"])
        inputs = {**inputs, "mean": mean, "variance": variance}
    _, _, y = _normalize(operation, inputs)
    return [apply_post_ops(y, operation.post_ops, inputs), inputs["mean"], inputs["variance"]]


def backward(operation: BatchNormBackward, inputs: Mapping[str, Array]) -> list[Array]:
    z, slope, y = _normalize(operation, inputs)
    dy = post_ops_gradient(inputs["dy"], y, operation.post_ops, inputs)
    dscale = np.sum(dy * z, operation.axes, keepdims=True)
    dshift = np.sum(dy, operation.axes, keepdims=True)
    if operation.training:
        dy = dy - (dshift + z * dscale) / operation.count
    return [slope * dy, dscale.ravel(), dshift.ravel()]


def _normalize(operation: Normalization, inputs: Mapping[str, Array]) -> tuple[Array, Array, Array]:
    """x in standard deviations from the mean, the slope of y in x, and y before the post-ops."""
    mean, variance, scale, shift = (
        np.expand_dims(inputs[name], operation.axes) if name in inputs else default
        for name, default in {"mean": 0, "variance": 1, "scale": 1, "shift": 0}.items()
    )
    deviation = np.sqrt(variance + operation.epsilon)
    z = (inputs["x"] - mean) / deviation
    return z, scale / deviation, z * scale + shift
