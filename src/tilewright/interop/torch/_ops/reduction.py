"""Reductions and moments."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

import tilewright as tw
from tilewright.interop.torch._core.fills import fill
from tilewright.interop.torch._core.operators import Call, Gradients, Operator, differentiate
from tilewright.interop.torch._core.tensors import (
    compute_type,
    empty,
    empty_like,
    is_channels_last,
    require_tensor,
)
from tilewright.operations.reduction import POSITIONS, SUMS, Axes, as_axes


class Statistics(NamedTuple):
    mean: Tensor
    variance: Tensor


def reduce(x: Tensor, kind: str, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """`tw.reduce`. The first extreme takes the whole gradient, where `torch.amax` shares it."""
    require_tensor("reduce: x", x)
    return _reduce(x, kind, as_axes("reduce", axis, x.shape), keepdims)


def moments(x: Tensor, axis: Axes = None, *, keepdims: bool = False, ddof: int = 0) -> Statistics:
    """`tw.moments`: the named pair (mean, variance)."""
    require_tensor("moments: x", x)
    return Statistics(*_moments(x, as_axes("moments", axis, x.shape), keepdims, ddof))


def reduced_shape(shape: Sequence[int], axes: Sequence[int], keepdims: bool) -> list[int]:
    return [1 if i in axes else size for i, size in enumerate(shape) if keepdims or i not in axes]


def _result(x: Tensor, axes: Sequence[int], keepdims: bool, dtype: torch.dtype) -> Tensor:
    return empty(x, reduced_shape(x.shape, axes, keepdims), keepdims and is_channels_last(x), dtype)


@Operator
def _reduce(x: Tensor, kind: str, axes: Sequence[int], keepdims: bool) -> Tensor:
    y = _result(x, axes, keepdims, torch.int64 if kind in POSITIONS else x.dtype)
    return fill(y, tw.Reduce, x, kind, axes, keepdims=keepdims)


@Operator
def _reduce_backward(dy: Tensor, x: Tensor, kind: str, axes: Sequence[int]) -> Tensor:
    return fill(empty_like(x), tw.ReduceBackward, dy, x, kind, axes)


@Operator
def _moments(x: Tensor, axes: Sequence[int], keepdims: bool, ddof: int) -> tuple[Tensor, Tensor]:
    dtype = compute_type(x)
    results = _result(x, axes, keepdims, dtype), _result(x, axes, keepdims, dtype)
    return fill(results, tw.Moments, x, axes, keepdims=keepdims, ddof=ddof)


@differentiate(_reduce, "x", linear_kinds=SUMS)
def _(call: Call, dy: Tensor) -> Gradients:
    x, kind, axes, _ = call.arguments
    if kind not in SUMS:
        return {"x": lambda: _reduce_backward(dy, x, kind, axes)}
    share = dy if kind == "sum" else dy / math.prod(x.shape[axis] for axis in axes)
    return {"x": lambda: share.reshape(reduced_shape(x.shape, axes, True)).expand(x.shape)}


@differentiate(_moments, "x")
def _(call: Call, dmean: Tensor, dvariance: Tensor) -> Gradients:
    x, axes, _, ddof = call.arguments
    count, shape = math.prod(x.shape[axis] for axis in axes), reduced_shape(x.shape, axes, True)
    slope = 2 * dvariance.reshape(shape) / torch.sym_max(count - ddof, 1)
    return {
        "x": lambda: dmean.reshape(shape) / count + slope * (x - _reduce(x, "mean", axes, True))
    }
