"""Batch, layer and group normalization, and their gradients."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tilewright.operations.intake import Array
from tilewright.operations.normalization import BatchNorm, BatchNormBackward, Normalization
from tilewright.operations.sample_norms import SampleNorm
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


def samples_forward(operation: SampleNorm, inputs: Mapping[str, Array]) -> list[Array]:
    x = inputs["x"].reshape(operation.x_shape)
    mean, variance = mean_and_variance(operation, x)
    if not operation.center:
        mean, variance = np.zeros_like(mean), np.sum(x * x, operation.axes) / operation.count
    *_, y = _normalize_samples(operation, {**inputs, "mean": mean, "variance": variance})
    return [apply_post_ops(y, operation.post_ops, inputs), mean, variance]


def samples_backward(operation: SampleNorm, inputs: Mapping[str, Array]) -> list[Array]:
    z, deviation, scale, y = _normalize_samples(operation, inputs)
    dy = post_ops_gradient(inputs["dy"], y, operation.post_ops, inputs).reshape(z.shape)
    dz, others = dy * scale, tuple(set(range(z.ndim)) - {*operation.channel_axes})
    trend = np.sum(dz * z, operation.axes, keepdims=True)
    level = np.sum(dz, operation.axes, keepdims=True) if operation.center else 0
    gradients = {
        "dx": (dz - (level + z * trend) / operation.count) / deviation,
        "dscale": np.sum(dy * z, others),
        "dshift": np.sum(dy, others),
    }
    return [np.reshape(gradients[name], spec.shape) for name, spec in operation.outputs.items()]


def _normalize_samples(operation: SampleNorm, inputs: Mapping[str, Array]) -> tuple[Array, ...]:
    """x in standard deviations from the mean, the deviation, the scale, and y before post-ops."""

    def along(axes: tuple[int, ...], name: str, default: float) -> Array:
        shape = [size if axis in axes else 1 for axis, size in enumerate(operation.x_shape)]
        return np.reshape(inputs[name], shape) if name in inputs else np.array(default)

    x, kept, channels = inputs["x"], operation.kept, operation.channel_axes
    deviation = np.sqrt(along(kept, "variance", 1) + operation.epsilon)
    z = (x.reshape(operation.x_shape) - along(kept, "mean", 0)) / deviation
    scale = along(channels, "scale", 1)
    return z, deviation, scale, np.reshape(z * scale + along(channels, "shift", 0), x.shape)
