"""Convolution and its transpose. Each operator's gradients are other operators of this file."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

import tilewright as tw
from tilewright.errors import ArgumentError, ShapeError, UnsupportedError
from tilewright.interop.torch._bridge import (
    Call,
    Form,
    Gradients,
    differentiate,
    empty,
    fill,
    is_channels_last,
    is_traced,
    operator,
    require_tensor,
)
from tilewright.interop.torch._reduction import reduce
from tilewright.interop.torch._windows import as_window, paired, spans, spatial_rank, window_counts
from tilewright.language.bounded import BoundedCache
from tilewright.operations.convolution.geometry import ALGORITHMS
from tilewright.operations.parameters import choice, integer, per_axis
from tilewright.operations.windows import Padding, PerAxis, Widths, extent, flat

_Window: TypeAlias = tuple[list[int], list[int], list[int], int]

# The calls that their algorithm cannot serve, since to find that out again would mean planning.
_unserved: BoundedCache[str, bool] = BoundedCache(1024)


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


def run_layer(layer: Any, x: Tensor, padding_mode: str, algorithm: str) -> Tensor:
    """The result of one of PyTorch's convolution layers, by the algorithm wherever it serves."""
    w, given = layer.weight, (layer.stride, layer.padding, layer.dilation, layer.groups)
    if layer.transposed:
        window = _transposed_window(x, w, layer.output_padding, *given)
        return _conv_transpose(x, w, layer.bias, *window, algorithm, False)
    return _conv(x, w, layer.bias, *_window("conv", x, w, *given), padding_mode, algorithm, False)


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
    stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], groups: int, mode: str
) -> dict[str, Any]:
    window = {"stride": stride, "padding": paired(padding), "dilation": dilation}
    return {**window, "groups": groups, "padding_mode": mode}


def _fill(
    out: Tensor,
    function: Callable[..., Any],
    arguments: Sequence[Any],
    keywords: dict[str, Any],
    algorithm: str,
    is_required: bool = False,
) -> Tensor:
    """Call `fill` with an algorithm. Unless it is required, "auto" serves where it declines."""
    if is_required or algorithm == "auto" or is_traced(out):
        return fill(out, function, *arguments, **keywords, algorithm=algorithm)
    forms = [
        (a.shape, a.stride(), a.dtype) if isinstance(a, Tensor) else a for a in (out, *arguments)
    ]
    key = repr((function.__name__, algorithm, forms, keywords))
    if not _unserved.get(key):
        try:
            return fill(out, function, *arguments, **keywords, algorithm=algorithm)
        except UnsupportedError:
            pass
    fill(out, function, *arguments, **keywords)
    _unserved.put(key, True)  # only now, since another cause of the error would have recurred
    return out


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
    algorithm: str,
    is_required: bool,
) -> Tensor:
    sizes = window_counts(x.shape[2:], w.shape[2:], stride, padding, dilation)
    y = empty(x, [x.shape[0], w.shape[0], *sizes], is_channels_last(x) or is_channels_last(w))
    keywords = _keywords(stride, padding, dilation, groups, padding_mode)
    return _fill(y, tw.conv, (x, w, bias), keywords, algorithm, is_required)


@operator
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
    keywords = _keywords(stride, padding, dilation, groups, "zeros")
    return _fill(y, tw.conv_transpose, (x, w, bias), keywords, algorithm, is_required)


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
    algorithm: str,
) -> Tensor:
    dx = empty(dy, x_shape, channels_last)
    keywords = _keywords(stride, padding, dilation, groups, padding_mode)
    return _fill(dx, tw.conv_backward_data, (dy, w, x_shape), keywords, algorithm)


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
    algorithm: str,
) -> Tensor:
    dw = empty(dy, w_shape, channels_last)
    keywords = _keywords(stride, padding, dilation, groups, padding_mode)
    return _fill(dw, tw.conv_backward_weights, (dy, x, w_shape), keywords, algorithm)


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
    return {
        "x": lambda: _conv_backward_data(dy, w, *Form.of(x), *window),
        "w": lambda: _for_weights(dy, x, w, window),
        "bias": lambda: _for_bias(dy),
    }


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
