"""How a window slides along each spatial axis."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from tilewright.errors import ArgumentError, ShapeError
from tilewright.operations.parameters import choice, each_axis, integer, is_sequence, show

PerAxis: TypeAlias = int | Sequence[int]
Widths: TypeAlias = int | Sequence[int | Sequence[int]]
Padding: TypeAlias = str | Widths
Pads: TypeAlias = tuple[tuple[int, int], ...]

PADDING_MODES = ("zeros", "edge", "reflect", "symmetric", "wrap")


class Slide(NamedTuple):
    """A window on one axis: tap j of output o reads input o * stride + j * dilation - before."""

    size: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    outputs: int

    @property
    def span(self) -> int:
        return window_span(self.taps, self.dilation)

    @property
    def has_window(self) -> bool:
        """Whether the axis has several taps, a stride or padding. If not, it is like a batch."""
        return (self.taps, self.stride, self.before, self.after, self.unread) != (1, 1, 0, 0, 0)

    @property
    def unread(self) -> int:
        """The number of positions, data or padding, past the last window."""
        return self.size + self.before + self.after - extent(self.outputs, self.stride, self.span)


def window_span(taps: int, dilation: int) -> int:
    """The number of input elements from a window's first tap to its last, both included."""
    return (taps - 1) * dilation + 1


def extent(outputs: int, stride: int, span: int) -> int:
    """The number of positions, data or padding, under some neighbouring windows."""
    return (outputs - 1) * stride + span


def flat(pads: Iterable[Iterable[int]]) -> list[int]:
    """The (before, after) pairs of all axes as one list."""
    return [amount for pair in pads for amount in pair]


def resolve_padding(
    name: str, padding: Any, sizes: Sequence[int], spans: Sequence[int], strides: Sequence[int]
) -> Pads:
    """A (before, after) pair for each axis, from any of the ways to write padding."""
    if not isinstance(padding, str):
        return tuple(pad_pair(name, entry) for entry in each_axis(name, padding, len(sizes)))
    if choice(f"{name}, as a word,", padding.lower(), ("same", "valid")) == "valid":
        return ((0, 0),) * len(sizes)
    totals = (  # no symbolic size is asked whether its total is zero, which changes with parity
        0 if span == 1 else max(extent(-(-size // stride), stride, span) - size, 0)
        for size, span, stride in zip(sizes, spans, strides, strict=True)
    )
    return tuple((total // 2, total - total // 2) for total in totals)


def slide(
    name: str, axis: int, size: int, taps: int, stride: int, dilation: int, pads: tuple[int, int]
) -> Slide:
    """The `Slide` with an output for each whole window that fits in the padded input."""
    span, padded = window_span(taps, dilation), size + sum(pads)
    if padded < span:
        dilated = f" ({taps} taps, dilation {dilation})" if span != taps else ""
        raise ShapeError(
            f"{name}: on spatial axis {axis}, the window of {span}{dilated} is larger than "
            f"the input, which has size {size} and padding {pads}"
        )
    return Slide(size, taps, stride, dilation, *pads, (padded - span) // stride + 1)


def pad_pair(name: str, entry: Any) -> tuple[int, int]:
    if not is_sequence(entry):
        entry = (entry, entry)
    if len(entry) != 2:
        raise ArgumentError(f"{name} of an axis must be one amount or two, got {show(entry)}")
    return integer(name, entry[0]), integer(name, entry[1])
