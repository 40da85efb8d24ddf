"""Convolutions and matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from tilewright.errors import UnsupportedError
from tilewright.graph.layers.convolution import Convolution
from tilewright.graph.layers.matmul import Dense, MatMul
from tilewright.graph.tosa import mlir
from tilewright.graph.tosa.movement import broadcast, concatenate, pad, take
from tilewright.graph.tosa.tensors import Tensor, cast
from tilewright.graph.tosa.windows import from_channels_last, overhang, to_channels_last
from tilewright.operations import convolution
from tilewright.operations.layouts import MOST_WINDOWS
from tilewright.operations.windows import Slide, flat, window_span

_NO_SLIDE = Slide(size=1, taps=1, stride=1, dilation=1, before=0, after=0, outputs=1)
_NO_PAD = (0, 0)

_Kernel = Callable[[Tensor, Tensor, Tensor, Sequence[Slide]], Tensor]


def lower_convolution(
    layer: Convolution, x: Tensor, w: Tensor, bias: Tensor | None = None
) -> Tensor:
    operation = layer.operation_with(x.spec, w.spec)
    assert isinstance(operation, convolution.Convolution)
    geometry, result = operation.geometry, operation.outputs["y"]
    if geometry.layout.rank > MOST_WINDOWS:
        raise UnsupportedError(
            f"a convolution is exported with up to {MOST_WINDOWS} spatial axes, "
            f"but x has shape {x.shape}"
        )
    x = to_channels_last(cast(x, result.dtype), geometry.layout)
    w = to_channels_last(cast(w, result.dtype), geometry.weights_layout)
    batch, channels, *space = geometry.layout.logical(result.shape, 1)
    bias = x.like(np.zeros(channels)) if bias is None else cast(bias, x.dtype).reshape((channels,))

    if geometry.padding_mode != "zeros":
        widths = [_NO_PAD, *((s.before, s.after) for s in geometry.slides), _NO_PAD]
        x = pad(x, widths, mode=geometry.padding_mode)
    slides = geometry.after_padding().slides
    if len(slides) == 1:
        x, w = (t.reshape((t.shape[0], 1, *t.shape[1:])) for t in (x, w))
        slides = (_NO_SLIDE, *slides)

    if isinstance(operation, convolution.ConvTranspose):
        y = _in_groups(_transposed, geometry.groups, x, w, bias, slides)
    elif geometry.groups > 1 and geometry.in_channels == 1 and len(slides) == 2:
        w = w.reshape((geometry.groups, geometry.out_channels, *w.shape[1:3]))
        y = _convolve("depthwise_conv2d", x, w.transpose((2, 3, 0, 1)), bias, slides)
    else:
        y = _in_groups(_forward, geometry.groups, x, w, bias, slides)
    return from_channels_last(y.reshape((batch, *space, channels)), geometry.layout)


def lower_matmul(layer: Dense | MatMul, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype.kind != "f":
        raise UnsupportedError(f"its matrices are {a.dtype}")
    stack, depth = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-1]
    rows, columns = a.shape[-2:-1], b.shape[1:][-1:]
    height, width = math.prod(rows), math.prod(columns)
    a, b = cast(a, np.float32), cast(b, np.float32)
    if math.prod(b.shape[:-2]) == 1:
        count, height = 1, math.prod(a.shape[:-1])
    else:
        count = math.prod(stack)
        a, b = broadcast(a, (*stack, height, depth)), broadcast(b, (*stack, depth, width))
    a, b, zero = a.reshape((count, height, depth)), b.reshape((count, depth, width)), a.like([0])
    product = a.apply("matmul", (count, height, width), b, zero, zero)
    return product.reshape((*stack, *rows, *columns))


def _in_groups(
    kernel: _Kernel, groups: int, x: Tensor, w: Tensor, bias: Tensor, slides: Sequence[Slide]
) -> Tensor:
    def share(tensor: Tensor, axis: int, group: int) -> Tensor:
        size = tensor.shape[axis] // groups
        return take(tensor, axis, np.arange(size) + group * size)

    last = x.ndim - 1
    parts = [
        kernel(share(x, last, group), share(w, 0, group), share(bias, 0, group), slides)
        for group in range(groups)
    ]
    return concatenate(parts, last)


def _forward(x: Tensor, w: Tensor, bias: Tensor, slides: Sequence[Slide]) -> Tensor:
    return _convolve(f"conv{len(slides)}d", x, w, bias, slides)


def _convolve(name: str, x: Tensor, w: Tensor, bias: Tensor, slides: Sequence[Slide]) -> Tensor:
    widths = np.array([(s.before, overhang(s, s.size)) for s in slides])
    own = np.maximum(widths, 0)
    if (np.minimum(widths, 0).sum(1) + x.shape[1:-1] < 1).any():  # it reads padding alone
        own[:] = 0
    x, zero = pad(x, [_NO_PAD, *(widths - own).tolist(), _NO_PAD]), x.like([0])
    return x.apply(
        name,
        (x.shape[0], *(s.outputs for s in slides), *bias.shape),
        *(w, bias, zero, zero),
        acc_type="f32",
        dilation=mlir.integers([s.dilation for s in slides]),
        pad=mlir.integers(flat(own)),
        stride=mlir.integers([s.stride for s in slides]),
    )


def _transposed(x: Tensor, w: Tensor, bias: Tensor, slides: Sequence[Slide]) -> Tensor:
    """A transposed convolution: the adjoint of the convolution that has these `slides`."""
    if len(slides) > 2:
        raise UnsupportedError("TOSA has no transposed convolution of volumes")
    for axis, slide in enumerate(slides, start=1):
        w = _dilated(w, axis, slide.dilation)
    widths = np.array([(-s.before, -overhang(s, s.size)) for s in slides])
    own = np.maximum(widths, [[1 - s.span] for s in slides])  # TOSA crops less than a window
    sizes = [s.size for s in slides] + (own - widths).sum(1)
    zero = x.like([0])
    y = x.apply(
        "transpose_conv2d",
        (x.shape[0], *sizes.tolist(), *bias.shape),
        *(w.transpose((3, 1, 2, 0)), bias, zero, zero),
        acc_type="f32",
        out_pad=mlir.integers(flat(own)),
        stride=mlir.integers([s.stride for s in slides]),
    )
    return pad(y, [_NO_PAD, *(widths - own).tolist(), _NO_PAD])


def _dilated(w: Tensor, axis: int, dilation: int) -> Tensor:
    """The weights with `dilation - 1` zeros between their taps along an axis."""
    if dilation == 1:
        return w
    taps = w.shape[axis]
    places = np.arange(window_span(taps, dilation))
    with_zero = pad(w, [(0, int(other == axis)) for other in range(w.ndim)])
    return take(with_zero, axis, np.where(places % dilation, taps, places // dilation))
