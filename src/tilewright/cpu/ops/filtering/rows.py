"""The pass along a row, which lies in scratch with room for its padding, and the row's results.

Vectors lie along the window here, so runs of 4, 16 or more taps are first built by shifted loads.
Once a run is whole vectors long, the row can be taken for a stack of short ones, and scanned.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple, Protocol

from tilewright.cpu.ops.filtering.columns import Counts, Rows, Scan, Target, Vectors, store, tiles
from tilewright.cpu.ops.filtering.reading import Reach, Reading
from tilewright.kernels.finalizers import Outputs, TapCount
from tilewright.kernels.reducers import Extreme, State, Sum
from tilewright.kernels.views import View, dot
from tilewright.kernels.windows import indices_within
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.module import I32, I64, DType
from tilewright.language.tails import load_first, store_first
from tilewright.language.values import Int, Value, ceil_div, fma, is_known, maximum, minimum
from tilewright.runtime.arrays import CACHE_LINE

RADIX = 4  # the runs of one level that make a run of the next


class Runs(NamedTuple):
    """A window with no weights, as runs of taps. Level 0 is the row, and a scan is the last level."""

    levels: int  # of shifted loads
    scan: Scan | None
    terms: tuple[tuple[int, Int], ...]  # the level and the first tap of each run in a window


class CountsAlongRow(NamedTuple):
    """A `TapCount` whose values for a row's elements were listed, and come as the last output."""

    def at(self, outputs: Outputs) -> Value:
        return outputs[-1]


class Cursor(NamedTuple):
    """One vector of results."""

    k: Kernel
    row: Sequence[Int]  # the index of the first result of its row in the box
    column: Int
    lanes: int
    filled: Int

    def read(self, view: View, dtype: DType) -> Value:
        stride = view.strides[-1]
        stored = load_first(self.k, self._place(view), self.lanes, self.filled, stride)
        return view.base.decode(stored, dtype)

    def write(self, view: View, value: Value) -> None:
        stored = view.base.encode(value)
        store_first(self.k, self._place(view), stored, self.filled, view.strides[-1])

    def offsets(self, strides: Sequence[Int]) -> Value:
        """The offset of each lane, in an array of these strides."""
        first = dot(self.row, strides) + self.column * strides[-1]
        return self.k.vector(range(self.lanes), I64) * strides[-1] + first

    def _place(self, view: View) -> Pointer:
        return view.at(*self.row) + self.column * view.strides[-1]


class Finalizer(Protocol):
    def finalize(self, cursor: Cursor, outputs: Outputs, state: State) -> None: ...


class Row(NamedTuple):
    """The row's axis, how its window is taken, and the scratch for that."""

    reading: Reading
    unit: Int
    vectors: int
    reducer: Sum | Extreme
    window: Runs | Int  # or else where this axis's weights lie among all
    fill: Pointer  # a tile of what padding holds
    repeated: Pointer  # the slot that each position on padding repeats
    buffers: Pointer  # a row for each level above 0, one for spreading and one for picking
    pitch: Int
    counted: TapCount | None  # the divisor's share, if it varies along the row
    counts: Pointer

    def prepare(self, k: Kernel, reach: Reach) -> None:
        """List what all the rows of a box share."""
        if self.reading.repeats and not self.reading.wraps:
            for start, stop, listed in self._margins(reach):
                with k.loop(start, stop) as position:
                    slot = self.reading.slot(k, position)
                    listed[position] = (slot - reach.low) * self.unit
        if self.counted is not None:
            self._list_counts(k, reach, self.counted)

    def emit(
        self,
        k: Kernel,
        reach: Reach,
        staged: Pointer,
        weights: Pointer | None,
        finalizer: Finalizer,
        plane: Sequence[Value],
        outputs: Outputs,
        upcoming: Sequence[View],
    ) -> None:
        """Write the results of one row, from its slots."""
        first = (*plane, *outputs, reach.start * self.unit)
        lanes, windows = k.lanes(self.reducer.dtype), self.reading.windows
        length = ((reach.outputs - 1) * windows.stride + 1) * self.unit
        levels = self._levels(k, self._padded(k, reach, staged), length)

        def combine(column: Value, counts: Counts) -> Vectors:
            return self._combine(k, levels, weights, column, counts)

        picked = None if is_known(windows.stride, 1) else self.buffers + self.pitch
        if picked is not None:
            for column, counts in tiles(k, length, lanes, self.vectors, is_exact=False):
                store(picked + column, combine(column, counts))
            with k.loop(0, reach.outputs * self.unit, self.unit) as pixel:
                self._copy_pixel(k, picked + pixel * windows.stride, picked + pixel)
        vectors = self.vectors if picked is None else 1
        for column, counts in tiles(k, reach.outputs * self.unit, lanes, vectors, is_exact=True):
            values = combine(column, counts) if picked is None else [(picked + column).load(lanes)]
            for view in upcoming:
                line = CACHE_LINE // view.base.dtype.itemsize
                for first_lane in range(0, len(counts) * lanes, line):
                    view.at(column + first_lane).prefetch(level=2)
            for v, (value, count) in enumerate(zip(values, counts, strict=True)):
                cursor = Cursor(k, first, column + v * lanes, lanes, count)
                taps = [(self.counts + cursor.column).load(lanes)] if self.counted else []
                finalizer.finalize(cursor, [*outputs, *taps], [value])

    def _padded(self, k: Kernel, reach: Reach, staged: Pointer) -> Pointer:
        """The row from its first position on, with all that stands where no element does."""
        reading, unit = self.reading, self.unit
        if not is_known(reading.up, 1):
            self._fill(k, self.buffers, (reach.stop - reach.first) * unit)
            with k.loop(reach.low, reach.high) as slot:
                position = slot * reading.up - reach.first
                with k.when(position.within(reach.stop - reach.first)):
                    source = staged + (slot - reach.low) * unit
                    self._copy_pixel(k, source, self.buffers + position * unit)
            return self.buffers
        origin = staged + -reach.low * unit
        for start, stop, listed in self._margins(reach) if reading.has_gaps else ():
            if reading.is_filled:
                self._fill(k, origin + start * unit, maximum(stop - start, 0) * unit)
            elif not reading.wraps:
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
        for level in range(self.window.levels):
            source, target = levels[-1], self.buffers + (2 + level) * self.pitch
            needed = length + (windows.taps - taps * RADIX) * step
            with k.loop(0, needed, self.vectors * lanes) as column:
                parts = (
                    source.read(i * taps, column, [lanes] * self.vectors) for i in range(RADIX)
                )
                store(target + column, reduce(source.merge, parts))
            levels.append(source._replace(base=target))
            taps *= RADIX
        if scan := self.window.scan:
            source, target = levels[-1], self.buffers + (1 + len(levels)) * self.pitch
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

    def _list_counts(self, k: Kernel, reach: Reach, counted: TapCount) -> None:
        windows, lanes = counted.windows, k.lanes(I32)
        with k.loop(0, reach.outputs * self.unit + lanes, lanes) as column:
            (self.counts + column).store(k.integer(windows.taps).cast(I32).broadcast(lanes))
        last_start = counted.stop - windows.span
        first, stop = indices_within(
            windows.bounds(reach.start)[0],
            windows.stride,
            reach.outputs,
            counted.start,
            last_start + 1,
        )
        for ends in (0, first), (maximum(first, stop), reach.outputs):
            with k.loop(*ends) as output:
                count = counted._replace(axis=0).at([output + reach.start]).cast(I32)
                with k.loop(self.unit) as element:
                    self.counts[output * self.unit + element] = count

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
