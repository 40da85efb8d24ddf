"""What TOSA asks of every sliding window: channels last, and no input left over at the end."""

from __future__ import annotations

from collections.abc import Iterable

from tilewright.graph.tosa.tensors import Tensor, inverse
from tilewright.operations.layouts import Layout
from tilewright.operations.pooling.geometry import Axis
from tilewright.operations.windows import Slide


def to_channels_last(x: Tensor, layout: Layout) -> Tensor:
    """A tensor with its channels last: data as (N, ..., C), and weights as (O, ..., I)."""
    if layout.name == "spatial":
        return x.reshape((1, *x.shape, 1))
    return x.transpose(_channels_last(layout))


def from_channels_last(y: Tensor, layout: Layout) -> Tensor:
    if layout.name == "spatial":
        return y.reshape(y.shape[1:-1])
    return y.transpose(inverse(_channels_last(layout)))


def overhang(axis: Axis | Slide, size: int) -> int:
    """How far the last window reaches past the data. It is negative if it stops short."""
    return (axis.outputs - 1) * axis.stride + axis.span - axis.before - size


def flat(pairs: Iterable[Iterable[int]]) -> list[int]:
    return [amount for pair in pairs for amount in pair]


def _channels_last(layout: Layout) -> tuple[int, ...]:
    return layout.order((0, *range(2, 2 + layout.rank), 1))
