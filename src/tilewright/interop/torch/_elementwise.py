"""Post-ops on their own, and padding."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

from torch import Tensor

import tilewright as tw
from tilewright.errors import UnsupportedError
from tilewright.interop.torch._bridge import (
    Call,
    Gradients,
    differentiate,
    empty,
    empty_like,
    fill,
    is_channels_last,
    operator,
    require_tensor,
)
from tilewright.interop.torch._windows import paired
from tilewright.operations.pad import resolve_widths
from tilewright.operations.parameters import choice
from tilewright.operations.post_ops import KINDS, PostOp, PostOps, as_post_ops
from tilewright.operations.windows import Widths, flat


def elementwise(x: Tensor, post_ops: PostOps = ()) -> Tensor:
    """`tw.elementwise`, for post-ops that take no array."""
    require_tensor("elementwise: x", x)
    return _elementwise(x, *encode_post_ops("elementwise", post_ops))


def pad(x: Tensor, widths: Widths, *, mode: str = "zeros", value: float = 0.0) -> Tensor:
    """`tw.pad`. As in NumPy, `widths` starts at the first axis."""
    require_tensor("pad: x", x)
    return _pad(x, flat(resolve_widths("pad", widths, x.shape)), mode, value)


def encode_post_ops(name: str, post_ops: PostOps) -> tuple[str, list[float]]:
    """Post-ops as an operator takes them: the kinds in one text, and their numbers in one list."""
    steps = as_post_ops(name, post_ops)
    for step in steps:
        if step.operand is not None:
            raise UnsupportedError(
                f"{name}: on tensors, a post-op cannot take an array, as {step.kind!r} does. "
                "Use PyTorch's own operator for that step."
            )
    return " ".join([step.kind for step in steps]), [n for step in steps for n in step.numbers]


def decode_post_ops(kinds: str, numbers: Sequence[float]) -> list[PostOp]:
    rest, names = iter(numbers), [choice("a post-op", kind, KINDS) for kind in kinds.split()]
    return [PostOp(kind, tuple(islice(rest, len(KINDS[kind])))) for kind in names]


@operator
def _elementwise(x: Tensor, post_ops: str, numbers: Sequence[float]) -> Tensor:
    return fill(empty_like(x), tw.elementwise, x, decode_post_ops(post_ops, numbers))


@operator
def _elementwise_backward(dy: Tensor, x: Tensor, post_ops: str, numbers: Sequence[float]) -> Tensor:
    return fill(empty_like(x), tw.elementwise_backward, dy, x, decode_post_ops(post_ops, numbers))


@operator
def _pad(x: Tensor, widths: Sequence[int], mode: str, value: float) -> Tensor:
    pairs = paired(widths)
    shape = [size + sum(pair) for size, pair in zip(x.shape, pairs, strict=True)]
    return fill(empty(x, shape, is_channels_last(x)), tw.pad, x, pairs, mode=mode, value=value)


@operator
def _pad_backward(dy: Tensor, widths: Sequence[int], mode: str) -> Tensor:
    pairs = paired(widths)
    shape = [size - sum(pair) for size, pair in zip(dy.shape, pairs, strict=True)]
    return fill(empty(dy, shape, is_channels_last(dy)), tw.pad_backward, dy, pairs, mode=mode)


@differentiate(_elementwise, "x")
def _(call: Call, dy: Tensor) -> Gradients:
    return {"x": lambda: _elementwise_backward(dy, *call.arguments)}


@differentiate(_pad)
def _(call: Call, dy: Tensor) -> Gradients:
    _, widths, mode, _ = call.arguments
    return {"x": lambda: _pad_backward(dy, widths, mode)}


@differentiate(_pad_backward)
def _(call: Call, ddx: Tensor) -> Gradients:
    _, widths, mode = call.arguments
    return {"dy": lambda: _pad(ddx, widths, mode, 0.0)}
