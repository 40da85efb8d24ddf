"""Batch, layer and group normalization."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import tilewright as tw
from tilewright.interop.torch._core.fills import fill
from tilewright.interop.torch._core.operators import (
    Call,
    Gradients,
    Operator,
    computed,
    differentiate,
    joint_gradients,
)
from tilewright.interop.torch._core.post_ops import encode_post_ops
from tilewright.interop.torch._core.tensors import compute_type, empty, empty_like, require_tensor
from tilewright.interop.torch._ops.reduction import reduce, reduced_shape
from tilewright.operations.parameters import integer
from tilewright.operations.post_ops import PostOps
from tilewright.operations.reduction import Axes, as_axes, as_axis


class Normalized(NamedTuple):
    y: Tensor
    mean: Tensor
    variance: Tensor


def batch_norm(
    x: Tensor,
    *,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    mean: Tensor | None = None,
    variance: Tensor | None = None,
    epsilon: float = 1e-5,
    axis: int = 1,
    post_ops: PostOps = (),
) -> Normalized:
    """`tw.batch_norm`: the named (y, mean, variance), of which only y has a gradient.

    Post-ops that take no array, such as "relu", are fused into both passes. As in PyTorch, a
    `mean` and a `variance` that are given cannot require gradients.
    """
    require_tensor("batch_norm: x", x)
    axis, steps = as_axis("batch_norm", axis, x.shape), encode_post_ops("batch_norm", post_ops)
    return Normalized(*_batch_norm(x, scale, shift, mean, variance, epsilon, axis, *steps))


def layer_norm(
    x: Tensor,
    *,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    axis: Axes = -1,
    epsilon: float = 1e-5,
    center: bool = True,
    post_ops: PostOps = (),
) -> Normalized:
    """`tw.layer_norm`, with results and post-ops as for `batch_norm`."""
    require_tensor("layer_norm: x", x)
    axes, steps = as_axes("layer_norm", axis, x.shape), encode_post_ops("layer_norm", post_ops)
    return Normalized(*_layer_norm(x, scale, shift, axes, center, epsilon, *steps))


def group_norm(
    x: Tensor,
    groups: int,
    *,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    axis: int = 1,
    epsilon: float = 1e-5,
    post_ops: PostOps = (),
) -> Normalized:
    """`tw.group_norm`, with results and post-ops as for `batch_norm`."""
    require_tensor("group_norm: x", x)
    groups = integer("group_norm: groups", groups, least=1)
    axis, steps = as_axis("group_norm", axis, x.shape), encode_post_ops("group_norm", post_ops)
    return Normalized(*_group_norm(x, scale, shift, axis, groups, epsilon, *steps))


def _results(x: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """Uninitialised results: one like x, and two statistics of this shape."""
    return empty_like(x), _statistic(x, shape), _statistic(x, shape)


def _statistic(x: Tensor, shape: Sequence[int]) -> Tensor:
    return empty(x, shape, False, compute_type(x))


@Operator
def _batch_norm(
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    mean: Tensor | None,
    variance: Tensor | None,
    epsilon: float,
    axis: int,
    post_ops: str,
    numbers: Sequence[float],
) -> tuple[Tensor, Tensor, Tensor]:
    return fill(_results(x, [x.shape[axis]]), tw.BatchNorm, **locals())


@Operator
def _batch_norm_backward(
    dy: Tensor,
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    training: bool,
    epsilon: float,
    axis: int,
    post_ops: str,
    numbers: Sequence[float],
) -> tuple[Tensor, Tensor, Tensor]:
    return fill(_results(x, [x.shape[axis]]), tw.BatchNormBackward, **locals())


@Operator
def _layer_norm(
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    axis: Sequence[int],
    center: bool,
    epsilon: float,
    post_ops: str,
    numbers: Sequence[float],
) -> tuple[Tensor, Tensor, Tensor]:
    return fill(_results(x, reduced_shape(x.shape, axis, False)), tw.LayerNorm, **locals())


@Operator
def _group_norm(
    x: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    axis: int,
    groups: int,
    epsilon: float,
    post_ops: str,
    numbers: Sequence[float],
) -> tuple[Tensor, Tensor, Tensor]:
    return fill(_results(x, [x.shape[0], groups] if axis else [groups]), tw.GroupNorm, **locals())


_INPUTS = "x", "scale", "shift"
_ALLOCATORS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "x": lambda dy, x: empty_like(x),
    "scale": lambda dy, scale: _statistic(dy, scale.shape),
    "shift": lambda dy, shift: _statistic(dy, shift.shape),
}
_KEPT = "mean", "variance"
_of_layers = joint_gradients(_layer_norm, tw.LayerNormBackward, _KEPT, **_ALLOCATORS)
_of_groups = joint_gradients(_group_norm, tw.GroupNormBackward, _KEPT, **_ALLOCATORS)


@differentiate(_batch_norm, *_INPUTS, constants=1)
def _(call: Call, dy: Tensor, *_: Tensor) -> Gradients:
    x, scale, shift, mean, _, epsilon, axis, post_ops, numbers = call.arguments
    if torch.is_grad_enabled() and not post_ops:
        others, given = _other_axes(x, [axis]), () if mean is None else call.results
        return computed(_INPUTS, _composed(dy, x, scale, others, [axis], epsilon, given=given))
    options = mean is None, epsilon, axis, post_ops, numbers
    return computed(_INPUTS, _batch_norm_backward(dy, x, scale, shift, *call.results, *options))


@differentiate(_layer_norm, *_INPUTS, constants=1)
def _(call: Call, dy: Tensor, *_: Tensor) -> Gradients:
    x, scale, _, axes, center, epsilon, post_ops, _ = call.arguments
    if torch.is_grad_enabled() and not post_ops:
        return computed(_INPUTS, _composed(dy, x, scale, axes, axes, epsilon, center))
    mean, variance = call.results
    return _of_layers(call._replace(results=(mean if center else None, variance)), dy)


@differentiate(_group_norm, *_INPUTS, constants=1)
def _(call: Call, dy: Tensor, *_: Tensor) -> Gradients:
    x, scale, _, axis, groups, epsilon, post_ops, _ = call.arguments
    if torch.is_grad_enabled() and not post_ops:
        dy, x = (tensor.unflatten(axis, (groups, -1)) for tensor in (dy, x))
        dx, *vectors = _composed(dy, x, scale, _other_axes(x, [0, axis]), [axis, axis + 1], epsilon)
        return computed(_INPUTS, [dx.flatten(axis, axis + 1), *map(torch.flatten, vectors)])
    return _of_groups(call, dy)


def _other_axes(x: Tensor, axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(x.ndim) if axis not in axes]


def _composed(
    dy: Tensor,
    x: Tensor,
    scale: Tensor | None,
    axes: Sequence[int],
    channel_axes: Sequence[int],
    epsilon: float,
    center: bool = True,
    given: Sequence[Tensor] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """Any norm's gradients in steps that have derivatives themselves, for `create_graph`.

    The statistics are measured along `axes`, unless a mean and a variance are `given`. The scale
    and the shift vary along `channel_axes`.
    """
    dy, x = dy.to(compute_type(x)), x.to(compute_type(x))
    others = _other_axes(x, channel_axes)
    channels = reduced_shape(x.shape, others, True)

    def mean(terms: Tensor) -> Tensor:
        return reduce(terms, "mean", axes, keepdims=True)

    if given:
        distance, variance = x - given[0].reshape(channels), given[1].reshape(channels)
    else:
        distance = x - mean(x) if center else x
        variance = mean(distance.square())
    inverse = (variance + epsilon).rsqrt()
    normal, dnormal = distance * inverse, dy if scale is None else dy * scale.reshape(channels)
    if not given:  # x also moves its statistics
        dnormal = dnormal - normal * mean(dnormal * normal) - (mean(dnormal) if center else 0)
    return dnormal * inverse, reduce(dy * normal, "sum", others), reduce(dy, "sum", others)
