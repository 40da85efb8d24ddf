"""Along one axis, the sources that each target gathers from.

Forward, a target is a window and its sources are its taps. Backward, a target is an element of x
and its sources are the windows that cover it. These classes give both directions one face.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import NamedTuple, TypeAlias

from tilewright.kernels.padding import repeated_elements
from tilewright.kernels.pooling import LONGEST_FIXED_STRIDE
from tilewright.kernels.windows import Windows
from tilewright.language.arguments import Fixed, known
from tilewright.language.kernel import Kernel
from tilewright.language.values import Int, Value, ceil_div, minimum, select
from tilewright.symbolic.sizes import lesser


class Forward(NamedTuple):
    """Gathers the taps of each window."""

    windows: Windows

    @classmethod
    def one_to_one(cls, size: int) -> Forward:
        """The gather in which each target has just the source in its own place."""
        return cls(Windows(size, size, Fixed(1), Fixed(1), Fixed(1), Fixed(0)))

    @property
    def advance(self) -> int | None:
        """How many sources the next target has that this one lacks, if that is compiled in."""
        stride = self.windows.stride
        is_fixed = isinstance(stride, int) and stride <= LONGEST_FIXED_STRIDE
        return known(stride) if is_fixed and not self.windows.is_adaptive else None

    @property
    def period(self) -> tuple[Int, Int]:
        """The numbers of sources and of targets after which evenly spaced windows repeat."""
        return self.windows.stride, 1

    def listed(self, target: int) -> list[int | None]:
        """For planners: a target's sources in order, with None for each that does not exist."""
        windows = self.windows
        taps = range(*map(known, (*windows.bounds(target), windows.dilation)))
        if windows.margins and not 0 <= taps[0] <= taps[-1] < known(windows.size):
            return [*map(int, repeated_elements(taps, known(windows.size), windows.margins.mode))]
        return [position if 0 <= position < known(windows.size) else None for position in taps]

    def bounds(self, target: Int) -> tuple[Int, Int]:
        """The range of a target's sources, whether they exist or not."""
        return self.windows.bounds(target)

    def first(self, target: Int) -> Int:
        """A target's first source, if it has any."""
        return self.windows.first_read(target)

    def reach(self, start: Int, stop: Int) -> tuple[Int, Int]:
        """A range of sources that holds all those of a range of targets."""
        return self.windows.inputs_of(start, stop)

    def most_sources(self, targets: int) -> int:
        """For planners: the longest `reach` of this many targets, away from any margins."""
        windows, size = self.windows, known(self.windows.size)
        if windows.is_adaptive:
            return min(size, targets * size // known(windows.outputs) + 2)
        return lesser(size, known(windows.extent(targets)))

    def longest_reach(self, targets: int) -> int:
        """For planners: the longest `reach` of this many targets, unless the windows wrap."""
        return self.most_sources(targets + _spill(self.windows))

    @property
    def usual_sources(self) -> float:
        """For planners: how many sources a target tends to have."""
        taps = known(self.windows.taps)
        return taps if self.windows.margins else lesser(taps, known(self.windows.size))

    @contextmanager
    def sources(self, k: Kernel, target: Value) -> Iterator[Value]:
        """Loop over a target's sources."""
        windows = self.windows
        low, high = windows.bounds(target)
        if windows.margins is None:
            low, high = windows.first_read(target), minimum(high, windows.size)
        with k.loop(low, high, windows.dilation) as position:
            yield windows.element(k, position) if windows.margins else position


class Adjoint(NamedTuple):
    """Gathers the windows that read each element of x. Its methods mirror those of `Forward`."""

    windows: Windows
    counts_repeats: bool  # whether a window that reads an element twice is a source twice
    is_disjoint: bool  # whether no element has two windows

    @classmethod
    def of(cls, windows: Windows, counts_repeats: bool) -> Adjoint:
        is_apart = known(windows.span) <= known(windows.stride) and not windows.is_adaptive
        return cls(windows, counts_repeats, is_apart and windows.is_dense)

    @property
    def advance(self) -> int:
        return 1

    @property
    def period(self) -> tuple[Int, Int]:
        return 1, self.windows.stride

    def listed(self, target: int) -> list[int | None]:
        size, outputs, taps, stride, dilation, before = map(known, self.windows[:6])
        offsets = [before - tap * dilation for tap in reversed(range(taps))]
        copies = self._copies(target)
        starts = [divmod(at + offset, stride) for at in (target, *copies) for offset in offsets]
        numbers = [number for number, rest in starts if rest == 0 and target < size]
        if not copies:
            return [number if 0 <= number < outputs else None for number in numbers]
        numbers = [number for number in numbers if 0 <= number < outputs]
        return [*sorted(numbers if self.counts_repeats else set(numbers))]

    def _copies(self, target: int) -> list[int]:
        """The positions in the margins that hold a copy of a target."""
        margins, size = self.windows.margins, known(self.windows.size)
        if margins is None or target in range(*map(known, margins.uncopied)):
            return []
        front, back = map(known, self.windows.overhangs)
        return [
            position
            for side in (range(-front, 0), range(size, size + back))
            for position in compress(side, repeated_elements(side, size, margins.mode) == target)
        ]

    def bounds(self, target: Int) -> tuple[Int, Int]:
        return self.windows.covering(target)

    def first(self, target: Int) -> Int:
        return self.bounds(target)[0]

    def reach(self, start: Int, stop: Int) -> tuple[Int, Int]:
        return self.windows.outputs_of(start, stop)

    def most_sources(self, targets: int) -> int:
        windows, outputs = self.windows, known(self.windows.outputs)
        if windows.is_adaptive:
            return min(outputs, targets * outputs // known(windows.size) + 2)
        return min(outputs, ceil_div(targets - 1 + known(windows.span), known(windows.stride)))

    def longest_reach(self, targets: int) -> int:
        return self.most_sources(targets + 2 * _spill(self.windows))

    @property
    def usual_sources(self) -> float:
        windows = self.windows
        return Forward(windows).usual_sources * known(windows.outputs) / max(1, known(windows.size))

    @contextmanager
    def sources(self, k: Kernel, target: Value) -> Iterator[Value]:
        windows = self.windows
        if self.is_disjoint:  # with no loop, the window's address can be hoisted
            low, high = windows.outputs_of(target, target + 1)
            with k.when(low < select(target < windows.size, k.integer(high), 0)):
                yield k.integer(low)
            return
        with windows.readers(k, target, not self.counts_repeats) as (window, reads), k.loop(reads):
            yield window

    def run_stop(self, target: Value) -> Value:
        """Where the run of targets stops that have the same dense windows as this one."""
        windows, (low, high) = self.windows, self.bounds(target)
        change = minimum(windows.bounds(low)[1], windows.bounds(high)[0])
        return select(target < windows.size, minimum(change, windows.size), change)


Gather: TypeAlias = Forward | Adjoint


def _spill(windows: Windows) -> int:
    """A bound on the positions by which margins lengthen a reach: their own, and their copies'."""
    return sum(map(known, windows.overhangs)) + 1 if windows.margins else 0


def count_terms(axes: Sequence[Gather]) -> float:
    """For planners: how many sources a target tends to have, over several axes."""
    return math.prod(axis.usual_sources for axis in axes)
