"""Along one axis, the sources that each target gathers from.

Forward, a target is a window and its sources are its taps. Backward, a target is an element of x
and its sources are the windows that cover it. Both have closed forms, so there are no tables, and
planners and kernels run the same arithmetic.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel
from tilewright.language.values import Int, Value, ceil_div, maximum, minimum, select
from tilewright.operations.pooling.geometry import Axis

_LONGEST_FIXED_STRIDE = 4  # a compiled-in stride saves the backward pass its divisions


class Forward(NamedTuple):
    """The taps of each window. They read data in range(stop)."""

    stop: Int
    outputs: Int
    taps: Int
    stride: Int
    dilation: Int
    before: Int
    is_adaptive: bool = False
    repeats_edges: bool = False

    @classmethod
    def of(cls, axis: Axis, padding_mode: str = "ignore") -> Forward:
        stride = axis.stride if axis.outputs > 1 else axis.span
        return cls(
            axis.stop,
            axis.outputs,
            axis.taps,
            Fixed(stride) if stride <= _LONGEST_FIXED_STRIDE else stride,
            Fixed(1) if axis.dilation == 1 or axis.taps == 1 else axis.dilation,
            axis.before,
            axis.is_adaptive,
            repeats_edges=padding_mode == "edge" and leaves_data(axis),
        )

    @property
    def span(self) -> Int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def is_dense(self) -> bool:
        """Whether each window is one run of neighbours, each of which it reads once."""
        return isinstance(self.dilation, int) and self.dilation == 1 and not self.repeats_edges

    @property
    def advance(self) -> int | None:
        """How many sources the next target has that this one lacks, if that is compiled in."""
        is_fixed = isinstance(self.stride, int) and self.stride <= _LONGEST_FIXED_STRIDE
        return known(self.stride) if is_fixed and not self.is_adaptive else None

    @property
    def period(self) -> tuple[Int, Int]:
        """The pattern of evenly spaced windows repeats after this many sources and targets."""
        return self.stride, 1

    def listed(self, window: int) -> list[int | None]:
        """For planners: the position of each tap, or None if that is outside the data."""
        taps = range(*map(known, (*self.bounds(window), self.dilation)))
        return [position if 0 <= position < known(self.stop) else None for position in taps]

    def bounds(self, window: Int) -> tuple[Int, Int]:
        """Where a window starts and stops, be that outside the data."""
        if self.is_adaptive:
            low = window * self.stop
            return low // self.outputs, ceil_div(low + self.stop, self.outputs)
        low = window * self.stride - self.before
        return low, low + self.span

    def first(self, window: Int) -> Int:
        """The first position that a window reads, if it reads any."""
        low, _ = self.bounds(window)
        if self.repeats_edges:
            return minimum(maximum(low, 0), self.stop - 1)
        if self.is_dense:
            return maximum(low, 0)
        return low + self._taps_below(0, low) * self.dilation

    def taps_within(self, window: Int, start: Int, stop: Int) -> Int:
        """How many of a window's taps lie in range(start, stop)."""
        low, high = self.bounds(window)
        if self.is_dense:
            return maximum(minimum(high, stop) - maximum(low, start), 0)
        return maximum(self._taps_below(minimum(high, stop), low) - self._taps_below(start, low), 0)

    def reach(self, start: Int, stop: Int) -> tuple[Int, Int]:
        """A range of sources that holds all those of a range of targets."""
        low, high = maximum(self.bounds(start)[0], 0), minimum(self.bounds(stop - 1)[1], self.stop)
        if self.repeats_edges:
            return minimum(low, self.stop - 1), maximum(high, 1)
        return low, high

    def most_sources(self, targets: int) -> int:
        """For planners: the longest `reach` of this many targets."""
        stop, outputs, span, stride = map(known, (self.stop, self.outputs, self.span, self.stride))
        if self.is_adaptive:
            return min(stop, targets * stop // outputs + 2)
        return min(stop, (targets - 1) * stride + span)

    @property
    def usual_sources(self) -> float:
        """For planners: how many sources a target tends to have."""
        taps = known(self.taps)
        return taps if self.repeats_edges else min(taps, known(self.stop))

    @contextmanager
    def sources(self, k: Kernel, window: Value) -> Iterator[Value]:
        low, high = self.bounds(window)
        if self.repeats_edges:
            with k.loop(low, high, self.dilation) as position:
                yield minimum(maximum(position, 0), self.stop - 1)
        else:
            with k.loop(self.first(window), minimum(high, self.stop), self.dilation) as position:
                yield position

    def _taps_below(self, limit: Int, low: Int) -> Int:
        return ceil_div(maximum(limit - low, 0), self.dilation)


class Adjoint(NamedTuple):
    """The windows that read each position."""

    windows: Forward
    counts_repeats: bool  # whether a window that reads an edge twice is a source twice
    is_disjoint: bool  # whether no position has two windows

    @classmethod
    def of(cls, windows: Forward, counts_repeats: bool) -> Adjoint:
        is_apart = known(windows.span) <= known(windows.stride) and not windows.is_adaptive
        return cls(windows, counts_repeats, is_apart and windows.is_dense)

    @property
    def advance(self) -> int:
        return 1

    @property
    def period(self) -> tuple[Int, Int]:
        return 1, self.windows.stride

    def listed(self, position: int) -> list[int | None]:
        """For planners: the windows that read a position, or None where one does not exist."""
        windows = self.windows
        if position >= known(windows.stop):
            return []
        taps = range(0, known(windows.span), known(windows.dilation))
        starts = [
            divmod(position + known(windows.before) - tap, known(windows.stride)) for tap in taps
        ]
        numbers = [number for number, rest in reversed(starts) if rest == 0]
        return [number if 0 <= number < known(windows.outputs) else None for number in numbers]

    def first(self, position: Int) -> Int:
        return self.bounds(position)[0]

    def bounds(self, position: Int) -> tuple[Int, Int]:
        """The first window that stops after a position, and the first that starts after it."""
        windows = self.windows
        if windows.is_adaptive:
            return self._converse.bounds(position)
        shifted = position + (windows.before + windows.stride)
        low, high = maximum(shifted - windows.span, 0), maximum(shifted, 0)
        return low // windows.stride, high // windows.stride

    def run_stop(self, position: Value) -> Value:
        """Where the run of positions stops that have the same dense windows as this one."""
        low, high = self.bounds(position)
        change = minimum(self.windows.bounds(low)[1], self.windows.bounds(high)[0])
        return select(position < self.windows.stop, minimum(change, self.windows.stop), change)

    def reach(self, start: Int, stop: Int) -> tuple[Int, Int]:
        """A range of sources that holds all those of a range of targets."""
        windows = self.windows
        low, high = self.bounds(start)[0], minimum(self.bounds(stop - 1)[1], windows.outputs)
        if windows.repeats_edges:  # windows that lie wholly outside read the edges too
            low *= minimum(start, 1)
            high = maximum(high, windows.outputs * minimum(maximum(stop + 1 - windows.stop, 0), 1))
        return low, high

    def most_sources(self, targets: int) -> int:
        """For planners: the longest `reach` of this many targets."""
        windows, outputs = self.windows, known(self.windows.outputs)
        if windows.is_adaptive:
            return self._converse.most_sources(targets)
        if windows.repeats_edges:
            return outputs
        return min(outputs, ceil_div(targets - 1 + known(windows.span), known(windows.stride)))

    @property
    def usual_sources(self) -> float:
        """For planners: how many sources a target tends to have."""
        windows = self.windows
        return windows.usual_sources * known(windows.outputs) / max(1, known(windows.stop))

    @property
    def _converse(self) -> Forward:
        """Adaptive windows cover a position just as it would cover them."""
        return self.windows._replace(stop=self.windows.outputs, outputs=self.windows.stop)

    @contextmanager
    def sources(self, k: Kernel, position: Value) -> Iterator[Value]:
        windows = self.windows
        low, high = self.reach(position, position + 1)
        high = select(position < windows.stop, k.integer(high), 0)
        if self.is_disjoint:  # with no loop, the window's address can be hoisted
            with k.when(low < high):
                yield k.integer(low)
            return
        with k.loop(low, high) as window:
            if windows.is_dense:
                yield window
                return
            start, stop = position, position + 1
            if windows.repeats_edges:
                first, last = windows.bounds(window)
                start = select(start > 0, start, first)
                stop = select(stop < windows.stop, stop, last)
            reads = windows.taps_within(window, start, stop)
            with k.loop(reads if self.counts_repeats else minimum(reads, 1)):
                yield window


Gather: TypeAlias = Forward | Adjoint


def known(number: Int) -> int:
    """A number that a planner holds, and that only becomes a run-time value in the kernel."""
    assert isinstance(number, int)
    return int(number)


def leaves_data(axis: Axis) -> bool:
    """Whether any tap lies outside the data."""
    last = (axis.outputs - 1) * axis.stride - axis.before + axis.span
    return not axis.is_adaptive and (axis.before > 0 or last > axis.stop)


def may_miss_data(axis: Axis) -> bool:
    """Whether there may be a window with no tap on the data."""
    last = (axis.outputs - 1) * axis.stride - axis.before
    is_outside = axis.before >= axis.span or last >= axis.stop
    return leaves_data(axis) and (is_outside or axis.dilation > axis.stop)
