"""What TOSA asks of every sliding window: channels last, and no input left over at the end."""

from __future__ import annotations

from tilewright.graph.tosa.tensors import Tensor, inverse
from tilewright.operations.layouts import Layout
from tilewright.operations.pooling.geometry import Axis
from tilewright.operations.windows import Slide, extent


def to_channels_last(x: Tensor, layout: Layout) -> Tensor:
    """A tensor with its channels last: data as (N, ..., C), and weights as (O, ..., I)."""
    if layout.name == "spatial":
        return x.reshape((1, *x.shape, 1))
    return x.transpose(layout.channels_last)


def from_channels_last(y: Tensor, layout: Layout) -> Tensor:
    if layout.name == "spatial":
        return y.reshape(y.shape[1:-1])
    return y.transpose(inverse(layout.channels_last))


def overhang(axis: Axis | Slide, size: int) -> int:
    """How far the last window reaches past the data. It is negative if it stops short."""
    return extent(axis.outputs, axis.stride, axis.span) - axis.before - size
