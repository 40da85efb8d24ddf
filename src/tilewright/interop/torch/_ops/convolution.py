"""Convolution and its transpose. Each operator's gradients are other operators of this file."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

import tilewright as tw
from tilewright.errors import ArgumentError
from tilewright.interop.torch._core.fills import fill
from tilewright.interop.torch._core.operators import (
    Call,
    Gradients,
    Operator,
    computed,
    differentiate,
)
from tilewright.interop.torch._core.tensors import (
    Form,
    ShapeError,
    empty,
    empty_like,
    is_channels_last,
    require_tensor,
)
from tilewright.interop.torch._ops.reduction import reduce
from tilewright.interop.torch._ops.windows import (
    as_window,
    paired,
    spans,
    spatial_rank,
    window_counts,
)
from tilewright.operations.convolution.geometry import ALGORITHMS
from tilewright.operations.parameters import choice, integer, per_axis
from tilewright.operations.windows import Padding, PerAxis, Widths, extent, flat

_Window: TypeAlias = tuple[list[int], list[int], list[int], int]


def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    algorithm: str = "auto",
) -> Tensor:
    """`tw.conv` for x of (N, C, ...) and w of (O, I/groups, ...).

    The result is channels last in memory if x or w is. `algorithm` must serve the forward pass.
    Each gradient uses it too if it can, and else "auto".
    """
    window = _window("conv", x, w, stride, padding, dilation, groups)
    return _conv(x, w, bias, *window, padding_mode, as_algorithm("conv", algorithm), True)


def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    output_padding: PerAxis = 0,
    stride: PerAxis = 1,
    padding: Widths = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    algorithm: str = "auto",
) -> Tensor:
    """`tw.conv_transpose` for x of (N, C, ...) and w of (C, O/groups, ...).

    The result is channels last in memory if x or w is. `algorithm` is as for `conv`.
    """
    window = _transposed_window(x, w, output_padding, stride, padding, dilation, groups)
    return _conv_transpose(x, w, bias, *window, as_algorithm("conv_transpose", algorithm), True)


def convolve_as_stock(
    x: Tensor, w: Tensor, bias: Tensor | None, algorithm: str, is_transposed: bool, *window: Any
) -> Tensor:
    """`conv` or its transpose, by the algorithm wherever it serves."""
    if is_transposed:
        return _conv_transpose(x, w, bias, *_transposed_window(x, w, *window), algorithm, False)
    return _conv(x, w, bias, *_window("conv", x, w, *window), "zeros", algorithm, False)


def as_algorithm(name: str, algorithm: Any) -> str:
    return choice(f"{name}: algorithm", algorithm, ALGORITHMS)


def _transposed_window(
    x: Tensor, w: Tensor, output_padding: Any, stride: Any, padding: Any, dilation: Any, groups: Any
) -> _Window:
    """The window of a transposed convolution, as its operator takes it."""
    name = "conv_transpose"
    if isinstance(padding, str):
        raise ArgumentError(f"{name}: on tensors, padding must be in numbers, got {padding!r}")
    strides, pads, dilations, groups = _window(name, x, w, stride, padding, dilation, groups)
    extras = per_axis(f"{name}: output_padding", output_padding, len(strides), least=0)
    if any(extras[i] >= max(strides[i], dilations[i]) for i in range(len(extras))):
        raise ArgumentError(
            f"{name}: output_padding is {extras}, but must be below "
            f"the stride {strides} or the dilation {dilations}"
        )
    # More output is less padding, in the convolution that this is the adjoint of.
    pads = flat([(before, after - extras[i]) for i, (before, after) in enumerate(paired(pads))])
    return strides, pads, dilations, groups


def _window(
    name: str, x: Tensor, w: Tensor, stride: Any, padding: Any, dilation: Any, groups: Any
) -> _Window:
    """The strides, pads, dilations and groups of a convolution, as its operator takes them."""
    require_tensor(f"{name}: w", w)
    if w.ndim != 2 + spatial_rank(name, x):
        raise ShapeError(
            f"{name}: the weights have shape {tuple(w.shape)}, but need {x.ndim} axes "
            f"to go with x {tuple(x.shape)}"
        )
    window = as_window(name, x, w.shape[2:], stride, padding, dilation)
    return *window, integer(f"{name}: groups", groups, least=1)


def _keywords(
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    padding_mode: str,
    algorithm: str,
    is_required: bool = False,
) -> dict[str, Any]:
    """The keywords for `fill`. An algorithm that is not required gives way to "auto"."""
    window = {"stride": stride, "padding": paired(padding), "dilation": dilation, "groups": groups}
    role = "algorithm" if is_required else "preferred"
    return {**window, "padding_mode": padding_mode, role: algorithm}


@Operator
def _conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    padding_mode: str,
    algorithm: str,
    is_required: bool,
) -> Tensor:
    sizes = window_counts(x.shape[2:], w.shape[2:], stride, padding, dilation)
    y = empty(x, [x.shape[0], w.shape[0], *sizes], is_channels_last(x) or is_channels_last(w))
    keywords = _keywords(stride, padding, dilation, groups, padding_mode, algorithm, is_required)
    return fill(y, tw.Conv, x, w, bias, **keywords)


@Operator
def _conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    algorithm: str,
    is_required: bool,
) -> Tensor:
    axes = zip(x.shape[2:], stride, spans(w.shape[2:], dilation), paired(padding), strict=True)
    sizes = [extent(count, step, span) - sum(pair) for count, step, span, pair in axes]
    shape = [x.shape[0], groups * w.shape[1], *sizes]
    y = empty(x, shape, is_channels_last(x) or is_channels_last(w))
    keywords = _keywords(stride, padding, dilation, groups, "zeros", algorithm, is_required)
    return fill(y, tw.ConvTranspose, x, w, bias, **keywords)


@Operator
def _conv_backward_data(
    dy: Tensor,
    w: Tensor,
    x_shape: Sequence[int],
    channels_last: bool,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    padding_mode: str,
    algorithm: str,
) -> Tensor:
    dx = empty(dy, x_shape, channels_last)
    keywords = _keywords(stride, padding, dilation, groups, padding_mode, algorithm)
    return fill(dx, tw.ConvBackwardData, dy, w, x_shape, **keywords)


@Operator
def _conv_backward_weights(
    dy: Tensor,
    x: Tensor,
    w_shape: Sequence[int],
    channels_last: bool,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    padding_mode: str,
    algorithm: str,
) -> Tensor:
    dw = empty(dy, w_shape, channels_last)
    keywords = _keywords(stride, padding, dilation, groups, padding_mode, algorithm)
    return fill(dw, tw.ConvBackwardWeights, dy, x, w_shape, **keywords)


@Operator
def _conv_backward(
    dy: Tensor,
    x: Tensor,
    w: Tensor,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    padding_mode: str,
    algorithm: str,
) -> tuple[Tensor, Tensor]:
    keywords = _keywords(stride, padding, dilation, groups, padding_mode, algorithm)
    return fill((empty_like(x), empty_like(w)), tw.ConvBackward, dy, x, w, **keywords)


def can_join_gradients(x: Tensor, w: Tensor, algorithm: str) -> bool:
    """Whether `conv_backward` serves. Apart, each gradient has its own type and algorithm."""
    return algorithm == "auto" and bool(x.dtype == w.dtype)


def _for_weights(dy: Tensor, x: Tensor, w: Tensor, window: Sequence[Any]) -> Tensor:
    """The gradient of the weights, which must not pass through a narrower type than theirs."""
    dy = dy.to(torch.promote_types(dy.dtype, w.dtype))
    return _conv_backward_weights(dy, x, *Form.of(w), *window)


def _for_bias(dy: Tensor) -> Tensor:
    """The gradient of the bias, which may be of float32 beside 16-bit data."""
    axes = (0, *range(2, dy.ndim))
    return dy.sum(axes, dtype=torch.float32) if dy.itemsize == 2 else reduce(dy, "sum", axes)


@differentiate(_conv, "x", "w")
def _(call: Call, dy: Tensor) -> Gradients:
    x, w, _, *window, _ = call.arguments
    ways: Gradients = {
        "x": lambda: _conv_backward_data(dy, w, *Form.of(x), *window),
        "w": lambda: _for_weights(dy, x, w, window),
    }
    # Only the two apart have derivatives. A compiler decides for itself whether to join them.
    is_last = type(dy) is Tensor and not torch.is_grad_enabled()
    if is_last and can_join_gradients(x, w, window[-1]) and ways.keys() <= {*call.needed}:
        ways = computed(["x", "w"], _conv_backward(dy, x, w, *window))
    return {**ways, "bias": lambda: _for_bias(dy)}


@differentiate(_conv_transpose, "x", "w")
def _(call: Call, dy: Tensor) -> Gradients:
    x, w, _, *geometry, algorithm, _ = call.arguments
    window = *geometry, "zeros", algorithm
    return {
        "x": lambda: _conv(dy, w, None, *window, False),
        "w": lambda: _for_weights(x, dy, w, window),
        "bias": lambda: _for_bias(dy),
    }


@differentiate(_conv_backward_data, "dy", "w")
def _(call: Call, ddx: Tensor) -> Gradients:
    dy, w, _, _, *window = call.arguments
    return {
        "dy": lambda: _conv(ddx, w, None, *window, False),
        "w": lambda: _for_weights(dy, ddx, w, window),
    }


@differentiate(_conv_backward_weights, "dy", "x")
def _(call: Call, ddw: Tensor) -> Gradients:
    dy, x, _, _, *window = call.arguments
    return {
        "dy": lambda: _conv(x, ddw, None, *window, False),
        "x": lambda: _conv_backward_data(dy, ddw, *Form.of(x), *window),
    }
