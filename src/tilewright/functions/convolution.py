"""Convolution, its transpose, and their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.functions.dispatch import call
from tilewright.functions.shortcut import shortcut
from tilewright.operations.convolution import (
    Conv,
    ConvBackward,
    ConvBackwardData,
    ConvBackwardWeights,
    ConvTranspose,
    ConvTransposeBackward,
)
from tilewright.operations.operation import Results
from tilewright.operations.post_ops import PostOps
from tilewright.operations.quantization import Quantize, Tensor
from tilewright.operations.windows import Padding, PerAxis
from tilewright.planning.lookup import EngineLike


@shortcut(Conv)
def conv(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    post_ops: PostOps = (),
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    layout: str = "channels_first",
    weights_layout: str | None = None,
    algorithm: str = "auto",
    quantize: Quantize = None,
    rounding: str | None = None,
    out: Any = None,
    engine: EngineLike = None,
) -> Any:
    """Slide the filters `w` over `x`. As in every framework, the window is not flipped.

    Args:
        x: Data with 1 to 3 spatial axes. It decides the type and the memory order of the result.
        w: The filters.
        bias: One number for each output channel.
        post_ops: Steps from `tw.post`, or their names, applied in order after the bias.
        stride: The distance between windows: one integer, or one per axis.
        padding: One amount, one per axis, a (before, after) pair per axis, "valid", or "same"
            for ceil(size / stride) outputs. Negative amounts crop.
        dilation: The distance between a window's taps.
        groups: How many independent convolutions the channels are split into.
        padding_mode: "zeros", or NumPy's "edge", "reflect", "symmetric" or "wrap".
        layout: "channels_first" for (N, C, ...) data and (O, I/groups, ...) weights,
            "channels_last" for (N, ..., C) and (..., I/groups, O), or "spatial" for data and
            weights with neither batch nor channels. Names like "nchw" and "nhwc" work too.
            "spatial" takes any number of axes, if at most three have a window, stride or padding.
        weights_layout: "oihw", "hwio" or "ohwi", in place of what `layout` implies.
        algorithm: "auto", "direct", "winograd", "paired", "fft" or "reference".
        quantize: (scale, zero_point, dtype), perhaps with an axis, for a `Quantized` result.
        rounding: How an integer result is rounded: "half_even" (the default), "armnn" or "down".
        out: An array for the result. It may overlap an input.
            An array of integers gets the result rounded and saturated.
        engine: "cpu" or "cuda". By default, where the inputs lie.

    Returns:
        An array in the layout of x. Along each spatial axis it has
        (size + before + after - dilation * (taps - 1) - 1) // stride + 1 elements.
    """
    return call(Conv, locals())


@shortcut(ConvBackward)
def conv_backward(
    dy: Tensor,
    x: Tensor,
    w: Tensor,
    *,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    layout: str = "channels_first",
    weights_layout: str | None = None,
    algorithm: str = "auto",
    out: Any = None,
    engine: EngineLike = None,
) -> Any:
    """The gradients of `conv`, as the named (dx, dw).

    Where memory is the limit, dy is read once for both. The gradient for a bias is a `tw.reduce`
    of dy. The other keywords are those of the forward call.

    Args:
        dy: The gradient for the forward result, before any post-ops. It decides the type of the
            results, and the memory order of dx.
        x: The forward call's data.
        w: The forward call's filters. They decide the memory order of dw.
        out: A pair of arrays for the results.
        engine: Only "cpu" has this operation.
    """
    return call(ConvBackward, locals())


@shortcut(ConvBackwardData)
def conv_backward_data(
    dy: Tensor,
    w: Tensor,
    x_shape: Sequence[int],
    *,
    post_ops: PostOps = (),
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    layout: str = "channels_first",
    weights_layout: str | None = None,
    algorithm: str = "auto",
    quantize: Quantize = None,
    rounding: str | None = None,
    out: Any = None,
    engine: EngineLike = None,
) -> Any:
    """The gradient of `conv` for x, given the gradient `dy` for its result: the exact adjoint.

    The other keywords are those of the forward call.

    Args:
        dy: The gradient for the forward result. It decides the type and the memory order.
        w: The forward call's filters, as they are: neither flipped nor transposed.
        x_shape: The shape of x, and so of the result. With a stride, several fit one dy.
        post_ops: Steps to apply to the gradient. The forward call's post-ops are not undone here:
            pass dy through `elementwise_backward` first.
    """
    return call(ConvBackwardData, locals())


@shortcut(ConvBackwardWeights)
def conv_backward_weights(
    dy: Tensor,
    x: Tensor,
    w_shape: Sequence[int],
    *,
    with_bias: bool = False,
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    layout: str = "channels_first",
    weights_layout: str | None = None,
    algorithm: str = "auto",
    out: Any = None,
    engine: EngineLike = None,
) -> Any:
    """The gradient of `conv` for w or, `with_bias`, the named pair (dw, dbias).

    The other keywords are those of the forward call.

    Args:
        dy: The gradient for the forward result. It decides the type of the results.
        x: The forward call's data.
        w_shape: The shape of w, and so of dw, which is summed over the batch.
        with_bias: Whether to return dbias too: the sum of dy for each output channel.
        out: An array for dw, or a pair with `with_bias`.
    """
    return call(ConvBackwardWeights, locals())


@shortcut(ConvTranspose)
def conv_transpose(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    output_padding: PerAxis = 0,
    post_ops: PostOps = (),
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    layout: str = "channels_first",
    weights_layout: str | None = None,
    algorithm: str = "auto",
    quantize: Quantize = None,
    rounding: str | None = None,
    out: Any = None,
    engine: EngineLike = None,
) -> Any:
    """The adjoint of the `conv` that has these weights and keywords, plus a bias.

    Each axis of the result has the least size that `conv` would turn into the size of x, plus
    `output_padding`. With padding="same" it has size * stride.

    Args:
        x: Data with as many channels as w has filters.
        w: The filters of that `conv`. With channels first they are (C, O/groups, ...), for C
            channels of x and O of the result, as in PyTorch.
        bias: One number for each channel of the result.
        output_padding: More cells at the end of each axis: one integer, or one per axis. It must
            be below the stride or the dilation.
    """
    return call(ConvTranspose, locals())


@shortcut(ConvTransposeBackward)
def conv_transpose_backward(
    dy: Tensor,
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    *,
    output_padding: PerAxis = 0,
    post_ops: PostOps = (),
    stride: PerAxis = 1,
    padding: Padding = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
    padding_mode: str = "zeros",
    layout: str = "channels_first",
    weights_layout: str | None = None,
    algorithm: str = "auto",
    results: Results = ("dx", "dw"),
    out: Any = None,
    engine: EngineLike = None,
) -> Any:
    """The gradients of `conv_transpose`, as the named (dx, dw).

    The other arguments are those of the forward call: the gradient passes back through its
    `post_ops`, and `bias` matters only to them. That computes the forward product again.

    Args:
        dy: The gradient for the forward result. It decides the type, and the memory order of dx.
        results: "dx" or "dw", to compute only that. The other is then None.
        out: An array, or a pair of them, for the results that are asked for.
        engine: Only "cpu" has this operation.
    """
    return call(ConvTransposeBackward, locals())
