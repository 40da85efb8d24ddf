"""The pass along a row, which lies in scratch with room for its padding.

Vectors lie along the window here, so runs of 4, 16 or more taps are first built by shifted loads.
Once a run is whole vectors long, the row can be taken for a stack of short ones, and scanned.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from tilewright.cpu.ops.filtering.columns import Counts, Rows, Scan, Target, Vectors, store, tiles
from tilewright.cpu.ops.filtering.reading import Reach, Reading
from tilewright.kernels.reducers import Extreme, Sum
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.tails import store_first
from tilewright.language.values import Int, Value, ceil_div, fma, maximum, minimum

RADIX = 4  # the runs of one level that make a run of the next


class Runs(NamedTuple):
    """A window with no weights, as runs of taps. Level 0 is the row, and a scan's is the last."""

    levels: tuple[Pointer, ...]  # where the runs of shifted loads are kept
    scan: tuple[Scan, Pointer] | None
    terms: tuple[tuple[int, Int], ...]  # the level and the first tap of each run in a window


class Row(NamedTuple):
    """The row's axis, how its window is taken, and the scratch for that."""

    reading: Reading
    unit: Int
    vectors: int
    reducer: Sum | Extreme
    window: Runs | Int  # or else where this axis's weights lie among all
    fill: Pointer  # a tile of what padding holds
    repeated: Pointer  # the slot that each position on padding repeats
    spread: Pointer | None  # the row with zeros between its elements, in a strided adjoint
    picked: Pointer | None  # the windows at every position, of which a stride keeps some

    def list_repeats(self, k: Kernel, reach: Reach) -> None:
        if self.reading.repeats and not self.reading.wraps:
            for start, stop, listed in self._margins(reach):
                with k.loop(start, stop) as position:
                    listed[position] = (self.reading.slot(k, position) - reach.low) * self.unit

    def windows(
        self, k: Kernel, reach: Reach, staged: Pointer, weights: Pointer | None
    ) -> Iterator[tuple[Value, Counts, Vectors]]:
        """Loop over the tiles of a row's results, each with its column and its counts."""
        lanes, stride = k.lanes(self.reducer.dtype), self.reading.windows.stride
        results, dense = reach.outputs * self.unit, ((reach.outputs - 1) * stride + 1) * self.unit
        levels = self._levels(k, self._padded(k, reach, staged), dense)
        for column, counts in tiles(k, dense, lanes, self.vectors, is_exact=not self.picked):
            vectors = self._combine(k, levels, weights, column, counts)
            if self.picked:
                store(self.picked + column, vectors)
            else:
                yield column, counts, vectors
        if self.picked:
            with k.loop(0, results, self.unit) as pixel:
                self._copy_pixel(k, self.picked + pixel * stride, self.picked + pixel)
            for column, count in k.strips(results, lanes):
                yield column, [count], [(self.picked + column).load(lanes)]

    def _padded(self, k: Kernel, reach: Reach, staged: Pointer) -> Pointer:
        """The row from its first position on, with all that stands where no element does."""
        reading, unit = self.reading, self.unit
        if self.spread:
            self._fill(k, self.spread, (reach.stop - reach.first) * unit)
            with k.loop(reach.low, reach.high) as slot:
                position = slot * reading.up - reach.first
                with k.when(position.within(reach.stop - reach.first)):
                    source = staged + (slot - reach.low) * unit
                    self._copy_pixel(k, source, self.spread + position * unit)
            return self.spread
        origin = staged + -reach.low * unit
        for start, stop, listed in self._margins(reach):
            if reading.is_filled:
                self._fill(k, origin + start * unit, maximum(stop - start, 0) * unit)
            elif reading.repeats and not reading.wraps:
                with k.loop(start, stop) as position:
                    self._copy_pixel(k, staged + listed[position], origin + position * unit)
        return origin + reach.first * unit

    def _margins(self, reach: Reach) -> list[tuple[Value, Value, Pointer]]:
        """The positions before the data and after it, each with the origin of its list."""
        before, after = minimum(reach.stop, 0), maximum(reach.first, self.reading.windows.size)
        listed = maximum(before - reach.first, 0)
        return [
            (reach.first, before, self.repeated + -reach.first),
            (after, reach.stop, self.repeated + (listed - after)),
        ]

    def _levels(self, k: Kernel, row: Pointer, length: Int) -> list[Rows]:
        """The runs of each level, as rows that start one tap apart."""
        windows, lanes = self.reading.windows, k.lanes(self.reducer.dtype)
        step, taps = windows.dilation * self.unit, 1
        levels = [Rows(k, self.reducer, row, step)]
        if not isinstance(self.window, Runs):
            return levels
        tile = [lanes] * self.vectors
        for target in self.window.levels:
            source, needed = levels[-1], length + (windows.taps - taps * RADIX) * step
            with k.loop(0, needed, sum(tile)) as column:
                parts = (source.read(i * taps, column, tile) for i in range(RADIX))
                store(target + column, reduce(source.merge, parts))
            levels.append(source._replace(base=target))
            taps *= RADIX
        if self.window.scan:
            source, (scan, target) = levels[-1], self.window.scan
            run, runs = taps * step, windows.taps // taps
            rows = ceil_div(length + windows.taps % taps * step, run)
            with k.loop(0, rows, runs) as first:
                block = Target(target + first * run, run, minimum(rows - first, runs), run)
                stack = source._replace(base=source.base + first * run, step=run)
                scan.emit(stack, runs, block, None)
            levels.append(source._replace(base=target))
        return levels

    def _combine(
        self,
        k: Kernel,
        levels: Sequence[Rows],
        weights: Pointer | None,
        column: Value,
        counts: Counts,
    ) -> Vectors:
        """The windows of a tile."""
        row = levels[0]
        if isinstance(self.window, Runs):
            terms = (levels[level].read(tap, column, counts) for level, tap in self.window.terms)
            return reduce(row.merge, terms)
        assert weights is not None
        weights += self.window
        sums = [k.variable(weights[0] * vector) for vector in row.read(0, column, counts)]
        with k.loop(1, self.reading.windows.taps) as tap:
            for total, vector in zip(sums, row.read(tap, column, counts), strict=True):
                total.value = fma(weights[tap], vector, total.value)
        return [total.value for total in sums]

    def _fill(self, k: Kernel, place: Pointer, length: Int) -> None:
        vector = self.fill.load(k.lanes(place.dtype))
        for column, count in k.strips(length, vector.lanes):
            store_first(k, place + column, vector, count)

    def _copy_pixel(self, k: Kernel, source: Pointer, target: Pointer) -> None:
        lanes = k.lanes(source.dtype)
        if isinstance(self.unit, int):  # a masked store would hold up the loads that follow it
            for element in range(self.unit):
                target[element] = source[element]
            return
        for column, count in k.strips(self.unit, lanes):
            store_first(k, target + column, (source + column).load(lanes), count)
