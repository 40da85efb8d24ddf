"""Which element a padding mode repeats at each position past the ends of an axis."""

from __future__ import annotations

import numpy as np

from tilewright.operations.intake import Array


def period(size: int, mode: str) -> int:
    """After how many positions the padding starts over. It is 0 where the ends go on for ever."""
    periods = {"wrap": size, "symmetric": 2 * size, "reflect": 2 * size - 2}
    return periods.get(mode, 0) if size > 1 else 0


def mirror(size: int, mode: str) -> int:
    """Within a period, a position past the size repeats the element at this minus itself."""
    return period(size, mode) - (mode == "symmetric")


def repeated_elements(positions: range, size: int, mode: str) -> Array:
    places = np.arange(positions.start, positions.stop, positions.step)
    if not period(size, mode):
        return places.clip(0, size - 1)
    places %= period(size, mode)
    return np.where(places < size, places, mirror(size, mode) - places)
