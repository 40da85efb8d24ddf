"""How a task reads along one axis: which elements it stages, and which stands at each position."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.cpu.ops.filtering.problem import stages_copies
from tilewright.kernels.lines import Line
from tilewright.kernels.padding import Repeats, with_mirror_images
from tilewright.kernels.windows import Windows
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel
from tilewright.language.values import Int, Value, ceil_div, is_known, maximum, minimum


class Reach(NamedTuple):
    """Along one axis of a box: its outputs, the positions under them, and the slots it stages."""

    start: Int
    outputs: Int
    first: Value
    stop: Value
    low: Value
    high: Value


class Reading(NamedTuple):
    """A line for kernels. A slot is an element's index, or else a wrapped position."""

    windows: Windows
    up: Int
    repeats: Repeats | None  # without these, what is not data is filled in
    wraps: bool  # whether wrapped positions have slots
    is_whole: bool  # whether any box may read any element
    has_gaps: bool  # whether any position is not an element's own

    @classmethod
    def of(cls, line: Line) -> Reading:
        size, outputs, taps, stride, dilation, before, up, mode = line
        stride, dilation, up = (Fixed(1) if n == 1 else n for n in (stride, dilation, up))
        windows = Windows(size, outputs, taps, stride, dilation, before)
        repeats = Repeats.of(size, mode, before) if line.repeats_data else None
        wraps = stages_copies(line)
        return cls(
            windows, up, repeats, wraps, line.wraps and not wraps, any(line.margins) or up > 1
        )

    @property
    def is_filled(self) -> bool:
        return self.has_gaps and self.repeats is None

    def reach(self, k: Kernel, start: Int, outputs: Int) -> Reach:
        size, first = self.windows.size, k.integer(self.windows.bounds(start)[0])
        stop = first + self.windows.extent(outputs)
        if self.wraps:
            return Reach(start, outputs, first, stop, first, stop)
        if self.is_whole:
            return Reach(start, outputs, first, stop, k.integer(0), k.integer(size))
        ends = with_mirror_images(first, stop, size) if self.repeats else (first, stop)
        low, high = (k.integer(ceil_div(maximum(end, 0), self.up)) for end in ends)
        low = minimum(low, size - 1)
        return Reach(start, outputs, first, stop, low, maximum(minimum(high, size), low + 1))

    def element(self, k: Kernel, position: Value) -> Value:
        """The index of the element at a position, if `holds_data` says that there is one."""
        return self.repeats.element(k, position) if self.repeats else position // self.up

    def holds_data(self, position: Value) -> Value:
        if is_known(self.up, 1):
            return position.within(self.windows.size)
        return position.within(self.windows.size * self.up) & (position % self.up).equals(0)

    def slot(self, k: Kernel, position: Value) -> Value:
        return position if self.wraps else self.element(k, position)

    def element_in(self, k: Kernel, slot: Value) -> Value:
        return self.element(k, slot) if self.wraps else slot
