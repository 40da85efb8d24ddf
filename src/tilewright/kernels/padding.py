"""Which element a padding mode repeats at each position past the ends of an axis."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tilewright.kernels.grids import round_up
from tilewright.language.kernel import Kernel
from tilewright.language.values import Int, Value, maximum, minimum, select
from tilewright.operations.intake import Array


def period(size: int, mode: str) -> int:
    """After how many positions the padding starts over. It is 0 where the ends go on for ever."""
    periods = {"wrap": size, "symmetric": 2 * size, "reflect": 2 * size - 2}
    return periods.get(mode, 0) if size > 1 else 0


def mirror(size: int, mode: str) -> int:
    """Within a period, a position past the size repeats the element at this minus itself."""
    return period(size, mode) - (mode == "symmetric")


def with_mirror_images(start: Int, stop: Int, size: Int) -> tuple[Int, Int]:
    """A range of positions, widened to hold what a mirror at either end of the data shows in it."""
    return minimum(start, 2 * size - 1 - stop), maximum(stop, 1 - start)


def repeated_elements(places: range | Array, size: int, mode: str) -> Array:
    if isinstance(places, range):
        places = np.arange(places.start, places.stop, places.step)
    if not period(size, mode):
        return places.clip(0, size - 1)
    places = places % period(size, mode)
    return np.where(places < size, places, mirror(size, mode) - places)


class Repeats(NamedTuple):
    """How the padding of one axis repeats the data, for kernels."""

    size: Int
    period: Int
    mirror: Int
    lift: Int  # whole periods, enough to leave no position negative

    @classmethod
    def of(cls, size: int, mode: str, before: int) -> Repeats:
        """For planners: the repeats at the positions from `-before` on."""
        length = period(size, mode)
        return cls(size, length, mirror(size, mode), round_up(max(0, before), length or 1))

    def element(self, k: Kernel, position: Value) -> Value:
        """The index in the array that a position reads."""
        element = k.variable(minimum(maximum(position, 0), self.size - 1))
        with k.when(element.value.differs(position) & (self.period > 0)):
            phase = (position + self.lift) % self.period
            element.value = select(phase < self.size, phase, self.mirror - phase)
        return element.value
