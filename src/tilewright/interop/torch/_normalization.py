"""Batch normalization."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import tilewright as tw
from tilewright.interop.torch._bridge import (
    Call,
    Gradients,
    differentiate,
    empty,
    empty_like,
    fill,
    operator,
    require_tensor,
)
from tilewright.interop.torch._elementwise import decode_post_ops, encode_post_ops
from tilewright.operations.post_ops import PostOps
from tilewright.operations.reduction import as_axis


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


def _results(x: Tensor, axis: int) -> tuple[Tensor, Tensor, Tensor]:
    """Uninitialised results: one with the shape of x, and two per-channel vectors."""
    vector = [x.shape[axis]], False, torch.promote_types(x.dtype, torch.float32)
    return empty_like(x), empty(x, *vector), empty(x, *vector)


@operator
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
    vectors = {"scale": scale, "shift": shift, "mean": mean, "variance": variance}
    options = {"epsilon": epsilon, "axis": axis, "post_ops": decode_post_ops(post_ops, numbers)}
    return fill(_results(x, axis), tw.batch_norm, x, **vectors, **options)


@operator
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
    vectors = {"scale": scale, "shift": shift, "mean": mean, "variance": variance}
    options = {"epsilon": epsilon, "axis": axis, "post_ops": decode_post_ops(post_ops, numbers)}
    results = _results(x, axis)
    return fill(results, tw.batch_norm_backward, dy, x, **vectors, training=training, **options)


@differentiate(_batch_norm, "x", "scale", "shift", constants=1)
def _(call: Call, dy: Tensor, *_: Tensor) -> Gradients:
    x, scale, shift, given_mean, _, epsilon, axis, post_ops, numbers = call.arguments
    (mean, variance), training = call.constants, given_mean is None
    if torch.is_grad_enabled() and not post_ops:
        dx, dscale, dshift = _differentiable(dy, x, scale, mean, variance, training, epsilon, axis)
    else:
        dx, dscale, dshift = _batch_norm_backward(
            dy, x, scale, shift, mean, variance, training, epsilon, axis, post_ops, numbers
        )
    return {"x": lambda: dx, "scale": lambda: dscale, "shift": lambda: dshift}


def _differentiable(
    dy: Tensor,
    x: Tensor,
    scale: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    training: bool,
    epsilon: float,
    axis: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients by PyTorch's operator, which has second derivatives, for `create_graph`."""
    data = (tensor.movedim(axis, -1).reshape(-1, len(mean)).to(mean.dtype) for tensor in (dy, x))
    scale = torch.ones_like(mean) if scale is None else scale.to(mean.dtype)
    statistics = mean, variance, mean, (variance + epsilon).rsqrt()
    dx, dscale, dshift = torch.ops.aten.native_batch_norm_backward(
        *data, scale, *statistics, training, epsilon, [True] * 3
    )
    return dx.view(x.movedim(axis, -1).shape).movedim(-1, axis), dscale, dshift
