"""Post-ops on their own, and padding."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

import tilewright as tw
from tilewright.interop.torch._core.fills import fill
from tilewright.interop.torch._core.operators import Call, Gradients, Operator, differentiate
from tilewright.interop.torch._core.post_ops import encode_post_ops
from tilewright.interop.torch._core.tensors import (
    empty,
    empty_like,
    is_channels_last,
    require_tensor,
)
from tilewright.interop.torch._ops.windows import paired
from tilewright.operations.pad import resolve_widths
from tilewright.operations.post_ops import PostOps
from tilewright.operations.windows import Widths, flat


def elementwise(x: Tensor, post_ops: PostOps = ()) -> Tensor:
    """`tw.elementwise`, for post-ops that take no array."""
    require_tensor("elementwise: x", x)
    return _elementwise(x, *encode_post_ops("elementwise", post_ops))


def pad(x: Tensor, widths: Widths, *, mode: str = "zeros", value: float = 0.0) -> Tensor:
    """`tw.pad`. As in NumPy, `widths` starts at the first axis."""
    require_tensor("pad: x", x)
    return _pad(x, flat(resolve_widths("pad", widths, x.shape)), mode, value)


@Operator
def _elementwise(x: Tensor, post_ops: str, numbers: Sequence[float]) -> Tensor:
    return fill(empty_like(x), tw.Elementwise, **locals())


@Operator
def _elementwise_backward(dy: Tensor, x: Tensor, post_ops: str, numbers: Sequence[float]) -> Tensor:
    return fill(empty_like(x), tw.ElementwiseBackward, **locals())


@Operator
def _pad(x: Tensor, widths: Sequence[int], mode: str, value: float) -> Tensor:
    pairs = paired(widths)
    shape = [size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True)]
    return fill(empty(x, shape, is_channels_last(x)), tw.Pad, x, pairs, mode=mode, value=value)


@Operator
def _pad_backward(dy: Tensor, widths: Sequence[int], mode: str) -> Tensor:
    pairs = paired(widths)
    shape = [size - sum(pair) for size, pair in zip(dy.shape, pairs, strict=True)]
    return fill(empty(dy, shape, is_channels_last(dy)), tw.PadBackward, dy, pairs, mode=mode)


@differentiate(_elementwise, "x", linear_kinds=[""])
def _(call: Call, dy: Tensor) -> Gradients:
    is_copy = not call.arguments[1]
    return {"x": lambda: dy if is_copy else _elementwise_backward(dy, *call.arguments)}


@differentiate(_pad)
def _(call: Call, dy: Tensor) -> Gradients:
    _, widths, mode, _ = call.arguments
    return {"x": lambda: _pad_backward(dy, widths, mode)}


@differentiate(_pad_backward)
def _(call: Call, ddx: Tensor) -> Gradients:
    _, widths, mode = call.arguments
    return {"dy": lambda: _pad(ddx, widths, mode, 0.0)}
