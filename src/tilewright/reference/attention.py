"""Attention and its gradient, on whole matrices of scores."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tilewright.operations.attention import Attention, AttentionBackward, DotProductAttention
from tilewright.operations.intake import Array


def forward(operation: Attention, inputs: Mapping[str, Array]) -> list[Array]:
    weights, log_sum = _weights(operation, inputs)
    return [_weighted(weights, _for_each_head(operation, inputs["v"])), log_sum]


def backward(operation: AttentionBackward, inputs: Mapping[str, Array]) -> list[Array]:
    """The weights are worked out again, so log_sum is not read."""
    dy, q, weights = inputs["dy"], inputs["q"], _weights(operation, inputs)[0]
    k, v = (_for_each_head(operation, inputs[name]) for name in "kv")
    level = np.sum(dy * inputs["y"], -1, keepdims=True)
    dscores = np.where(weights == 0, 0, weights * (dy @ v.swapaxes(-1, -2) - level))
    gradients = {
        "dq": _weighted(dscores, k) * operation.scale,
        "dk": _for_each_group(operation, _weighted(dscores.swapaxes(-1, -2), q)) * operation.scale,
        "dv": _for_each_group(operation, _weighted(weights.swapaxes(-1, -2), dy)),
    }
    return [_summed_to(gradients[name], spec.shape) for name, spec in operation.outputs.items()]


def _weights(operation: DotProductAttention, inputs: Mapping[str, Array]) -> tuple[Array, Array]:
    """The softmax of the scores, and the logarithm of its sum."""
    sizes, k = operation.sizes, _for_each_head(operation, inputs["k"])
    scores = inputs["q"] @ k.swapaxes(-1, -2) * operation.scale
    is_kept = np.ones((*sizes.rows, sizes.keys), bool)
    if operation.causal:
        is_kept = np.tril(is_kept)
    if (mask := inputs.get("mask")) is not None:
        is_kept &= mask if mask.dtype == bool else mask != -np.inf
        scores = scores if mask.dtype == bool else scores + mask
    scores = np.where(is_kept, scores, -np.inf)
    largest = np.max(scores, -1, keepdims=True, initial=np.finfo(np.float64).min)
    total = np.sum(powers := np.exp(scores - largest), -1, keepdims=True)
    return np.where(scores == -np.inf, 0, powers / total), (largest + np.log(total))[..., 0]


def _weighted(weights: Array, rows: Array) -> Array:
    """weights @ rows, where a weight of zero passes over even NaN."""
    total = np.zeros((*weights.shape[:-1], rows.shape[-1]))
    for i in range(weights.shape[-1]):
        weight = weights[..., i, None]
        total += np.where(weight == 0, 0, weight * rows[..., i, None, :])
    return total


def _for_each_head(operation: DotProductAttention, shared: Array) -> Array:
    return np.repeat(shared, operation.sizes.group, -3) if shared.ndim > 2 else shared


def _for_each_group(operation: DotProductAttention, gradient: Array) -> Array:
    if gradient.ndim == 2:
        return gradient
    *batch, _, length, size = gradient.shape
    groups = np.prod(operation.inputs["k"].shape[-3:-2], dtype=int)
    total: Array = gradient.reshape(*batch, groups, operation.sizes.group, length, size).sum(-3)
    return total


def _summed_to(gradient: Array, shape: tuple[int, ...]) -> Array:
    """The gradient for an array of this shape that was broadcast."""
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    return np.reshape(gradient.sum(tuple(np.flatnonzero(np.equal(padded, 1)))), shape)
