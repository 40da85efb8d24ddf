"""Vectors that hold several rows, for a last axis too short to fill one, such as three colours."""

from __future__ import annotations

from typing import NamedTuple

from tilewright.kernels.views import View
from tilewright.language.kernel import Kernel
from tilewright.language.tails import as_mask
from tilewright.language.values import Int, Value, is_known, power_of_two

# Processors may not prefetch for masked accesses, so these do, by this many elements.
_AHEAD = 512


class ShortRows(NamedTuple):
    """The first rows of a view's last two axes, laid end to end in one vector."""

    k: Kernel
    lanes: int
    rows: int
    columns: int

    def load(self, view: View) -> Value:
        lanes, (down, along) = self.lanes, view.strides[-2:]
        if self._is_dense(view):
            (view.base + _AHEAD).prefetch()
            return view.base.load(lanes, as_mask(self.k, self.rows * self.columns))
        cells = [divmod(lane % (self.rows * self.columns), self.columns) for lane in range(lanes)]
        if isinstance(down, int) and isinstance(along, int) and down and abs(along) == 1:
            return self._load_stretch(view, [row * down + column * along for row, column in cells])
        # A line is a row or a column, whichever takes fewer loads. Each lane is a place in one.
        length, between, within = self.columns, down, along
        if _effort(self.columns, along, down) < _effort(self.rows, down, along):
            cells = [(column, row) for row, column in cells]
            length, between, within = self.rows, along, down
        if is_known(between, 0):
            cells = [(0, place) for _, place in cells]

        result = self.k.constant(0, view.base.dtype, lanes)
        for line in sorted({line for line, _ in cells}):
            first = view.base + line * between
            if not is_known(down, 0):
                (first + _AHEAD).prefetch()
            part = first.load(lanes, as_mask(self.k, length), within)
            picks = [lanes + place if own == line else i for i, (own, place) in enumerate(cells)]
            result = result.shuffle(picks, part)
        return result

    def store(self, view: View, value: Value) -> None:
        if self._is_dense(view):
            (view.base + _AHEAD).prefetch()
            view.base.store(value, as_mask(self.k, self.rows * self.columns))
            return
        down, along = view.strides[-2:]
        for row in range(self.rows):
            picks = [(row * self.columns + lane) % value.lanes for lane in range(value.lanes)]
            (view.base + row * down).store(
                value.shuffle(picks), as_mask(self.k, self.columns), along
            )

    def _load_stretch(self, view: View, offsets: list[int]) -> Value:
        """Pixels that are reversed or have small gaps, as all that they span and a shuffle."""
        low, length = min(offsets), max(offsets) - min(offsets) + 1
        (view.base + _AHEAD).prefetch()
        stretch = (view.base + low).load(max(power_of_two(length), 2), as_mask(self.k, length))
        return stretch.shuffle([offset - low for offset in offsets])

    def _is_dense(self, view: View) -> bool:
        return is_known(view.strides[-2], self.columns) and is_known(view.strides[-1], 1)


def _effort(lines: int, between: Int, within: Int) -> int:
    """Roughly the loads for some lines. A stride that is not compiled in takes a gather."""
    return (1 if is_known(between, 0) else lines) * (1 if isinstance(within, int) else 16)
