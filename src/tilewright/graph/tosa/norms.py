"""Normalizations, softmax and attention, in TOSA's reductions and elementwise operators."""

from __future__ import annotations

import math

import numpy as np

from tilewright.graph.layers.attention import Attention
from tilewright.graph.layers.matmul import MatMul
from tilewright.graph.layers.normalization import BatchNorm, GroupNormKernel, LayerNormKernel
from tilewright.graph.layers.reduction import Softmax
from tilewright.graph.tosa.arithmetic import log1p
from tilewright.graph.tosa.convolution import lower_matmul
from tilewright.graph.tosa.movement import broadcast, take
from tilewright.graph.tosa.reduction import averaged, reduced
from tilewright.graph.tosa.tensors import Tensor, cast, elementwise, where
from tilewright.operations.specs import Shape


def lower_batch_norm(layer: BatchNorm, x: Tensor, *vectors: Tensor) -> list[Tensor]:
    axis = layer.axis % x.ndim
    others = tuple(other for other in range(x.ndim) if other != axis)
    x = cast(x, np.float32)
    scale, shift, *given = (_along(axis, x, vector) for vector in vectors)
    mean, variance = given or _moments(x, others)
    y = (x - mean) * (elementwise("rsqrt", variance + layer.epsilon) * scale) + shift
    return [y, mean.reshape((x.shape[axis],)), variance.reshape((x.shape[axis],))]


def lower_layer_norm(layer: LayerNormKernel, x: Tensor) -> list[Tensor]:
    return _standardized(x, layer.axis, layer.epsilon)


def lower_group_norm(
    layer: GroupNormKernel, x: Tensor, scale: Tensor, shift: Tensor
) -> list[Tensor]:
    groups = x.reshape((x.shape[0], layer.groups, math.prod(x.shape[1:]) // layer.groups))
    y, *statistics = _standardized(groups, (2,), layer.epsilon)
    y = y.reshape(x.shape)
    return [y * _along(1, y, scale) + _along(1, y, shift), *statistics]


def lower_softmax(layer: Softmax, x: Tensor) -> Tensor:
    x, axes = cast(x, np.float32), layer.axes(x.ndim)
    distance = x - reduced(x, "max", axes)
    powers = elementwise("exp", distance)
    if not layer.log:
        return powers * elementwise("reciprocal", reduced(powers, "sum", axes))
    # The largest power is 1, and would swamp the others in a plain sum.
    ones = cast(distance >= 0, np.float32)
    return distance - log1p(reduced(powers - ones, "sum", axes) + (reduced(ones, "sum", axes) - 1))


def lower_attention(
    layer: Attention, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None
) -> list[Tensor]:
    operation = layer.operation(q.spec, k.spec, v.spec)
    sizes = operation.sizes
    if sizes.group > 1:
        heads = np.arange(sizes.batch[-1]) // sizes.group
        k, v = (take(x, x.ndim - 3, heads) if x.ndim > 2 else x for x in (k, v))
    columns = k.transpose((*range(k.ndim - 2), k.ndim - 1, k.ndim - 2))
    scores = lower_matmul(MatMul(), cast(q, np.float32), columns) * operation.scale
    if mask is not None and mask.dtype == bool:
        scores = where(mask, scores, -math.inf)
    elif mask is not None:
        mask = cast(mask, np.float32)
        scores = where(mask <= -math.inf, scores.like(-math.inf), scores + mask)
    if layer.causal:
        scores = where(np.tri(sizes.queries, sizes.keys, dtype=bool), scores, -math.inf)
    last = (scores.ndim - 1,)
    largest = reduced(scores, "max", last)
    is_empty = largest <= -math.inf
    powers = where(is_empty, scores.like(0), elementwise("exp", scores - largest))
    total = where(is_empty, scores.like(1), reduced(powers, "sum", last))
    y = lower_matmul(MatMul(), powers, v) * elementwise("reciprocal", total)
    log_sum = largest + elementwise("log", total)
    return [y, broadcast(log_sum, (*sizes.rows, 1)).reshape(sizes.rows)]


def _standardized(x: Tensor, axes: Shape, epsilon: float) -> list[Tensor]:
    """x in standard deviations from its mean, then the mean and the variance without `axes`."""
    x = cast(x, np.float32)
    mean, variance = _moments(x, axes)
    kept = [size for axis, size in enumerate(x.shape) if axis not in axes]
    y = (x - mean) * elementwise("rsqrt", variance + epsilon)
    return [y, mean.reshape(kept), variance.reshape(kept)]


def _moments(x: Tensor, axes: Shape) -> list[Tensor]:
    mean = averaged(x, axes)
    distance = x - mean
    return [mean, averaged(distance * distance, axes)]


def _along(axis: int, x: Tensor, vector: Tensor) -> Tensor:
    """A vector in the type of x, made to broadcast along one of its axes."""
    return cast(vector, x.dtype).reshape([n if i == axis else 1 for i, n in enumerate(x.shape)])
