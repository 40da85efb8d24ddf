"""Scaled dot-product attention."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce
from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

import tilewright as tw
from tilewright.errors import UnsupportedError
from tilewright.interop.torch._core.fills import fill
from tilewright.interop.torch._core.operators import (
    Call,
    Gradients,
    Operator,
    differentiate,
    joint_gradients,
)
from tilewright.interop.torch._core.tensors import compute_type, empty, require_tensor


class Attended(NamedTuple):
    y: Tensor
    log_sum: Tensor


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    causal: bool = False,
    scale: float | None = None,
) -> Attended:
    """`tw.attention`: the named (y, log_sum), of which only y has a gradient.

    A float mask may require a gradient. That one is composed of PyTorch's operators, and holds the
    whole matrix of scores.
    """
    for name, tensor in {"q": q, "k": k, "v": v}.items():
        require_tensor(f"attention: {name}", tensor)
    if isinstance(scale, Tensor) and scale.requires_grad:  # the operator would take its value alone
        raise UnsupportedError("attention: scale has no gradient. To learn one, multiply q by it.")
    return Attended(*_attention(q, k, v, mask, causal, scale))


def _rows(q: Tensor, k: Tensor, v: Tensor) -> list[int]:
    """The shape of log_sum. Shapes that do not fit each other are for the operation to refuse."""
    # The rows have the heads and the length of q, and a batch to which k and v contribute.
    batches = [(*shared.shape[:-3], 1, 1)[: shared.ndim - 1] for shared in (k, v)]
    axes = zip_longest(*map(reversed, [q.shape[:-1], *batches]), fillvalue=1)
    return [next((size for size in sizes if size != 1), 1) for sizes in axes][::-1]


def _empty(like: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """An uninitialised result whose rows lie as those of `like` do, so that heads merge again."""
    order, last = list(range(len(shape))), len(shape) - 1
    strides = [
        like.stride(axis - len(shape)) for axis in order[max(0, len(shape) - like.ndim) : last]
    ]
    if all(stride > 0 for stride in strides):
        first = last - len(strides)
        order[first:last] = sorted(order[first:last], key=lambda axis: -strides[axis - first])
    return torch.empty_permuted(shape, order, dtype=dtype, device=like.device)


def _empty_gradient(dy: Tensor, like: Tensor) -> Tensor:
    return _empty(like, like.shape, dy.dtype)


@Operator
def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None
) -> tuple[Tensor, Tensor]:
    rows = _rows(q, k, v)
    results = _empty(q, [*rows, *v.shape[-1:]], q.dtype), empty(q, rows, False, compute_type(q))
    return fill(results, tw.Attention, q, k, v, mask=mask, causal=causal, scale=scale)


_ALLOCATORS = dict.fromkeys(["q", "k", "v"], _empty_gradient)
_fused = joint_gradients(_attention, tw.AttentionBackward, ("y", "log_sum"), **_ALLOCATORS)


@differentiate(_attention, "q", "k", "v", "mask", "result", constants=1)
def _(call: Call, dy: Tensor, _: Tensor) -> Gradients:
    # No gradient may pass through a narrower type than its tensor's.
    dy = dy.to(reduce(torch.promote_types, [tensor.dtype for tensor in call.arguments[:3]]))
    return {**_fused(call, dy), "mask": lambda: _for_mask(call, dy)}


def _for_mask(call: Call, dy: Tensor) -> Tensor:
    """The gradient for the scores, summed over the axes along which the mask was broadcast."""
    q, k, v, mask, causal, scale = call.arguments
    dy, q, k, v = (tensor.to(compute_type(dy)) for tensor in (dy, q, k, v))
    if q.ndim > 2 and k.ndim > 2 and v.ndim > 2 and k.shape[-3] > 1:
        k, v = (shared.repeat_interleave(q.shape[-3] // k.shape[-3], -3) for shared in (k, v))
    with torch.autocast("cpu", enabled=False):
        scores, dweights = q @ k.mT, dy @ v.mT
    scores = scores * (1 / math.sqrt(q.shape[-1] or 1) if scale is None else scale) + mask
    is_kept = (mask != -math.inf).expand_as(scores)
    is_kept = is_kept.tril() if causal else is_kept
    # A query that attends to nothing gets scores of 0 in place of a softmax of NaN.
    hidden = torch.where(is_kept.any(-1, keepdim=True), -math.inf, 0)
    weights = scores.where(is_kept, hidden).softmax(-1)
    products = (weights * dweights).where(is_kept, 0)
    dscores = products - weights * products.sum(-1, keepdim=True)
    return dscores.where(is_kept, 0).sum_to_size(mask.shape)
