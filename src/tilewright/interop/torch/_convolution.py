"""Convolution and its transpose. The gradients of each operator here are others of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

import tilewright as tw
from tilewright.errors import ArgumentError, ShapeError
from tilewright.interop.torch._bridge import (
    Call,
    Form,
    Gradients,
    differentiate,
    empty,
    fill,
    is_channels_last,
    operator,
    require_tensor,
)
from tilewright.interop.torch._reduction import reduce
from tilewright.interop.torch._windows import (
    as_window,
    flat,
    paired,
    spans,
    spatial_rank,
    window_counts,
)
from tilewright.operations.parameters import integer, per_axis
from tilewright.operations.windows import Padding, PerAxis, Widths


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
) -> Tensor:
    """`tw.conv` for x of (N, C, ...) and w of (O, I/groups, ...).

    The result is channels last in memory if x or w is.
    """
    return _conv(
        x, w, bias, *_window("conv", x, w, stride, padding, dilation, groups), padding_mode
    )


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
) -> Tensor:
    """`tw.conv_transpose` for x of (N, C, ...) and w of (C, O/groups, ...).

    The result is channels last in memory if x or w is.
    """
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
    return _conv_transpose(x, w, bias, strides, pads, dilations, groups)


def _window(
    name: str, x: Tensor, w: Tensor, stride: Any, padding: Any, dilation: Any, groups: Any
) -> tuple[list[int], list[int], list[int], int]:
    require_tensor(f"{name}: w", w)
    if w.ndim != 2 + spatial_rank(name, x):
        raise ShapeError(
            f"{name}: the weights have shape {tuple(w.shape)}, but need {x.ndim} axes "
            f"to go with x {tuple(x.shape)}"
        )
    window = as_window(name, x, w.shape[2:], stride, padding, dilation)
    return *window, integer(f"{name}: groups", groups, least=1)


def _keywords(
    stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], groups: int, mode: str
) -> dict[str, Any]:
    window = {"stride": stride, "padding": paired(padding), "dilation": dilation}
    return {**window, "groups": groups, "padding_mode": mode}


@operator
def _conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    padding_mode: str,
) -> Tensor:
    sizes = window_counts(x.shape[2:], w.shape[2:], stride, padding, dilation)
    y = empty(x, [x.shape[0], w.shape[0], *sizes], is_channels_last(x) or is_channels_last(w))
    return fill(
        y, tw.conv, x, w, bias, **_keywords(stride, padding, dilation, groups, padding_mode)
    )


@operator
def _conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
) -> Tensor:
    axes = zip(x.shape[2:], stride, spans(w.shape[2:], dilation), paired(padding), strict=True)
    sizes = [(count - 1) * step + span - sum(pair) for count, step, span, pair in axes]
    shape = [x.shape[0], groups * w.shape[1], *sizes]
    y = empty(x, shape, is_channels_last(x) or is_channels_last(w))
    keywords = _keywords(stride, padding, dilation, groups, "zeros")
    return fill(y, tw.conv_transpose, x, w, bias, **keywords)


@operator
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
) -> Tensor:
    keywords = _keywords(stride, padding, dilation, groups, padding_mode)
    return fill(
        empty(dy, x_shape, channels_last), tw.conv_backward_data, dy, w, x_shape, **keywords
    )


@operator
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
) -> Tensor:
    dw = empty(dy, w_shape, channels_last)
    keywords = _keywords(stride, padding, dilation, groups, padding_mode)
    return fill(dw, tw.conv_backward_weights, dy, x, w_shape, **keywords)


def _for_bias(dy: Tensor) -> Tensor:
    return reduce(dy, "sum", (0, *range(2, dy.ndim)))


@differentiate(_conv, "x", "w")
def _(call: Call, dy: Tensor) -> Gradients:
    x, w, _, *window = call.arguments
    return {
        "x": lambda: _conv_backward_data(dy, w, *Form.of(x), *window),
        "w": lambda: _conv_backward_weights(dy, x, *Form.of(w), *window),
        "bias": lambda: _for_bias(dy),
    }


@differentiate(_conv_transpose, "x", "w")
def _(call: Call, dy: Tensor) -> Gradients:
    x, w, _, *window = *call.arguments, "zeros"
    return {
        "x": lambda: _conv(dy, w, None, *window),
        "w": lambda: _conv_backward_weights(x, dy, *Form.of(w), *window),
        "bias": lambda: _for_bias(dy),
    }


@differentiate(_conv_backward_data, "dy", "w")
def _(call: Call, ddx: Tensor) -> Gradients:
    dy, w, _, _, *window = call.arguments
    return {
        "dy": lambda: _conv(ddx, w, None, *window),
        "w": lambda: _conv_backward_weights(dy, ddx, *Form.of(w), *window),
    }


@differentiate(_conv_backward_weights, "dy", "x")
def _(call: Call, ddw: Tensor) -> Gradients:
    dy, x, _, _, *window = call.arguments
    return {
        "dy": lambda: _conv(x, ddw, None, *window),
        "x": lambda: _conv_backward_data(dy, ddw, *Form.of(x), *window),
    }
