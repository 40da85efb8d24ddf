"""One axis of a convolution, a pooling or their adjoint, as a plain correlation."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.operations.pooling import geometry
from tilewright.operations.windows import Slide, extent, window_span


class Line(NamedTuple):
    """Tap j of output o reads position `o * stride + j * dilation - before`.

    Element i of the source lies at position `i * up`, with zeros in between.
    """

    size: int
    outputs: int
    taps: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    up: int = 1
    mode: str = "zeros"  # of padding; the others need `up` to be 1

    @classmethod
    def forward(cls, axis: Slide | geometry.Axis, mode: str) -> Line:
        size = axis.size if isinstance(axis, Slide) else axis.stop
        stride = axis.stride if axis.outputs > 1 else 1
        dilation = axis.dilation if axis.taps > 1 else 1
        return cls(size, axis.outputs, axis.taps, stride, dilation, axis.before, 1, mode)

    @classmethod
    def adjoint(cls, axis: Slide | geometry.Axis) -> Line:
        """The line from an axis's outputs back to its inputs, which takes the taps in reverse."""
        line = cls.forward(axis, "zeros")
        before = line.span - 1 - line.before
        return cls(axis.outputs, axis.size, line.taps, 1, line.dilation, before, line.stride)

    @property
    def span(self) -> int:
        return window_span(self.taps, self.dilation)

    @property
    def is_plain(self) -> bool:
        """Whether each output reads just the element in its own place."""
        return self == Line(self.size, self.size, mode=self.mode)

    @property
    def margins(self) -> tuple[int, int]:
        """The numbers of positions that are read before the first element, and after the last."""
        after = self.positions(self.outputs) - self.before - extent(self.size, self.up, 1)
        return max(self.before, 0), max(after, 0)

    @property
    def repeats_data(self) -> bool:
        """Whether any window reads a copy of an element."""
        return self.mode in geometry.REPEATING_MODES and any(self.margins)

    @property
    def wraps(self) -> bool:
        return self.mode == "wrap" and self.repeats_data

    def positions(self, outputs: int) -> int:
        """The number of positions under so many neighbouring windows."""
        return extent(outputs, self.stride, self.span)

    def window(self, output: int) -> slice:
        """The positions that an output reads, counted from those of the first."""
        return slice(output * self.stride, output * self.stride + self.span, self.dilation)
