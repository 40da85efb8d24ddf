"""Walks a box band by band, so that a kernel visits only the taps that fall on data."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import NamedTuple

from tilewright.cpu.threading.program import Program
from tilewright.kernels.windows import Axis
from tilewright.language.kernel import Kernel, nested
from tilewright.language.memory import Pointer
from tilewright.language.values import Int, Value, maximum, minimum

_BAND_WORDS, TAP_WORDS = 5, 2


class Part(NamedTuple):
    """What lies in a box of one band: cells counted from the box's first, and their taps."""

    first: Value
    stop: Value
    phase: Value
    taps: tuple[Value, Value]


class Bands(NamedTuple):
    """The bands and the taps of one axis, as tables that a kernel reads."""

    number: Int
    bands: Pointer
    taps: Pointer
    up: Int

    @classmethod
    def of(
        cls, program: Program, axis: Axis, offset: Callable[[int], int], weight_stride: int
    ) -> Bands:
        """The tables of an axis. `offset` turns a tap's offset into elements of the source."""
        taps = [
            (offset(tap), weight * weight_stride)
            for phase in axis.phases
            for tap, weight in zip(*phase, strict=True)
        ]
        firsts = [0, *accumulate(len(phase.offsets) for phase in axis.phases)]
        bands = [
            (first, stop, r, firsts[r] + used.start, firsts[r] + used.stop)
            for first, stop, r, used in axis.bands
        ]
        return cls(len(bands), program.table(bands), program.table(taps), axis.up)

    @contextmanager
    def parts(self, k: Kernel, start: Int, extent: Int) -> Iterator[Part]:
        with k.loop(self.number) as i:
            band = self.bands + i * _BAND_WORDS
            first, stop = maximum(band[0] - start, 0), minimum(band[1] - start, extent)
            with k.when(first < stop):
                yield Part(first, stop, band[2], (band[3], band[4]))


def list_taps(
    k: Kernel, axes: Sequence[Bands], ranges: Sequence[tuple[Value, Value]], table: Pointer
) -> Value:
    """List the taps of a window, given their range along each axis. Returns how many there are.

    Each takes `TAP_WORDS` words of the table: its offsets in the source and in the weights.
    """
    count = k.variable(0)
    with nested(k.loop(first, stop) for first, stop in ranges) as numbers:
        taps = [bands.taps + i * TAP_WORDS for bands, i in zip(axes, numbers, strict=True)]
        for word in range(TAP_WORDS):
            table[count.value * TAP_WORDS + word] = sum(tap[word] for tap in taps)
        count.value += 1
    return count.value
