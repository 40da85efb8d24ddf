"""The one kernel of all filters: the passes along each axis, over one box of the results."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilewright.cpu.ops.filtering.columns import (
    MOST_VECTORS,
    NO_ROW,
    Method,
    Rows,
    Scan,
    Target,
    store,
)
from tilewright.cpu.ops.filtering.reading import Reach, Reading
from tilewright.cpu.ops.filtering.results import Cursor, Finalizer, ListedCounts
from tilewright.cpu.ops.filtering.rows import Row
from tilewright.kernels.grids import Box
from tilewright.kernels.reducers import initial_state
from tilewright.kernels.views import View, dot, find_in
from tilewright.language.kernel import Kernel, nested
from tilewright.language.memory import Pointer
from tilewright.language.values import Int, Value, ceil_div, minimum, select
from tilewright.runtime.arrays import CACHE_LINE


class Column(NamedTuple):
    """One of the slow axes. Its pass takes a block of outputs at a time, into its own scratch."""

    reading: Reading
    method: Method
    block: Int
    table: Pointer  # for each position of a box, the offset of the row that stands there
    fill: Pointer | None
    scratch: Pointer  # [output, *later slots, row]
    strides: tuple[Int, ...]  # of the scratch, but for its rows

    def list_rows(self, k: Kernel, reach: Reach, stride: Int, is_first: bool) -> None:
        """Fill the table, for the source or else for scratch. It goes on for a tile's overhang."""
        reading = self.reading
        overhang = 0 if isinstance(self.method, Scan) else self.method.rows - 1
        with k.loop(reach.first, reach.stop + overhang * reading.windows.dilation) as place:
            position = minimum(place, reach.stop - 1)
            if is_first:
                offset = reading.element(k, position) * stride
            else:
                offset = (reading.slot(k, position) - reach.low) * stride
            if reading.is_filled:
                offset = select(reading.holds_data(position), offset, NO_ROW)
            self.table[place - reach.first] = offset


class Filter(NamedTuple):
    """A problem's arrays and passes. Views are indexed [*planes, *columns, element of the row]."""

    source: View
    fill: Pointer  # what padding holds that repeats nothing, as the source stores it
    # What an element counts for: "itself", its "square", its "product" with the one weight of a
    # box, or itself if it is a "number" and else nothing.
    item: str
    weights: View | None  # [*planes]
    columns: tuple[Column, ...]
    joins_rows: bool  # whether the rows adjoin, so that a pass may take several as one
    row: Row
    finalizer: Finalizer


def filter_box(k: Kernel, box: Box, kernel: Filter) -> None:
    planes, space = box.split(len(box.start) - len(kernel.columns) - 1)
    readings = [*(column.reading for column in kernel.columns), kernel.row.reading]
    reaches = [axis.reach(k, *part) for axis, *part in zip(readings, *space, strict=True)]
    for i, column in enumerate(kernel.columns):
        stride = kernel.columns[i - 1].strides[1] if i else kernel.source.strides[len(planes.start)]
        column.list_rows(k, reaches[i], stride, is_first=not i)
    kernel.row.list_repeats(k, reaches[-1])
    for counts in find_in(kernel.finalizer, ListedCounts):
        counts.fill(k, reaches[-1], kernel.row.unit)
    fill, dtype = kernel.row.fill, kernel.row.reducer.dtype
    store(fill, [kernel.source.base.decode(kernel.fill.load(k.lanes(dtype)), dtype)] * MOST_VECTORS)
    with nested(k.loop(*ends) for ends in planes.ranges) as plane:
        weights = kernel.weights and kernel.weights.at(*plane)
        _Task(k, kernel, reaches, plane, weights).descend(kernel.source.at(*plane), [])


class _Task(NamedTuple):
    """One plane of a box."""

    k: Kernel
    kernel: Filter
    reaches: Sequence[Reach]
    plane: Sequence[Value]
    weights: Pointer | None

    def descend(self, source: Pointer, outputs: list[Value]) -> None:
        """Run the remaining passes on what the earlier ones gave for these outputs."""
        k, level = self.k, len(outputs)
        if level == len(self.kernel.columns):
            with k.outlined():
                self._finish(source, outputs)
            return
        column, reach = self.kernel.columns[level], self.reaches[level]
        _, _, taps, stride, dilation, *_ = column.reading.windows
        # Outputs a dilation apart share their rows. A scan also gives the rows between strides.
        apart = stride if isinstance(column.method, Scan) else 1
        with (
            k.loop(minimum(dilation, reach.outputs)) as residue,
            k.loop(residue, reach.outputs, column.block * dilation) as first,
        ):
            count = minimum(ceil_div(reach.outputs - first, dilation), column.block)
            table, rows = column.table + first * stride, (count - 1) * apart + 1
            with k.outlined():
                for part, offset, length in self._parts(level, source):
                    part = part._replace(table=table, step=dilation, fill=column.fill)
                    target = Target(column.scratch + offset, column.strides[0], rows, length)
                    column.method.emit(part, taps, target, self.weights)
            with k.loop(count) as i:
                output = first + reach.start + i * dilation
                self.descend(column.scratch + i * apart * column.strides[0], [*outputs, output])

    def _parts(self, level: int, source: Pointer) -> Iterator[tuple[Rows, Int, Int]]:
        """Loop over the stretches of a pass, each with its offset in scratch and its length."""
        k, kernel, row = self.k, self.kernel, self.kernel.row
        later, (*reaches, along) = kernel.columns[level + 1 :], self.reaches[level + 1 :]
        joined = reaches[-1] if kernel.joins_rows and later else None
        stops = [reach.low + 1 if reach is joined else reach.high for reach in reaches]
        rows = joined.high - joined.low if joined else 1
        with nested(map(k.loop, [reach.low for reach in reaches], stops)) as slots:
            places = [slot - reach.low for slot, reach in zip(slots, reaches, strict=True)]
            offset = dot(places, kernel.columns[level].strides[1:])
            if level:
                source += dot(places, kernel.columns[level - 1].strides[2:])
                length = (along.high - along.low) * row.unit * rows
                yield Rows(k, row.reducer, source, 0), offset, length
                return
            *strides, stride = kernel.source.strides[len(self.plane) + 1 :]
            pairs = zip(later, slots, strict=True)
            source += dot([column.reading.element_in(k, slot) for column, slot in pairs], strides)
            slot = k.variable(along.low)  # wrapped slots start over at the row's end
            with k.repeat_while(lambda: slot.value < along.high):
                start, element = slot.value, row.reading.element_in(k, slot.value)
                count = minimum(along.high - start, row.reading.windows.size - element)
                slot.value = start + count
                first = source + element * row.unit * stride
                part = Rows(k, row.reducer, first, 0, stride=stride, item=self._item)
                yield part, offset + (start - along.low) * row.unit, count * row.unit * rows

    def _finish(self, staged: Pointer, outputs: Sequence[Value]) -> None:
        """Write the results of one row, from its slots."""
        k, row, reach = self.k, self.kernel.row, self.reaches[-1]
        first, upcoming = (*self.plane, *outputs, reach.start * row.unit), self._upcoming(outputs)
        for column, counts, windows in row.windows(k, reach, staged, self.weights):
            lanes = windows[0].lanes
            for view in upcoming:
                for lane in range(0, len(counts) * lanes, CACHE_LINE // view.base.dtype.itemsize):
                    view.at(column + lane).prefetch(level=2)
            for v, (count, window) in enumerate(zip(counts, windows, strict=True)):
                own = column + v * lanes
                cursor = Cursor(k, first, own, lanes, count)
                self.kernel.finalizer.finalize(cursor, [*outputs, own], [window])

    def _upcoming(self, outputs: Sequence[Value]) -> list[View]:
        """The rows to prefetch: one that the next block reads, and the next of the results."""
        kernel, along = self.kernel, self.reaches[-1]
        first, unit = kernel.columns[0], kernel.row.unit
        ends = [
            c.reading.windows.bounds(i)[1] for c, i in zip(kernel.columns, outputs, strict=True)
        ]
        ends[0] += first.block * first.reading.windows.stride - 1
        source = kernel.source.shifted(*self.plane, *ends, along.low * unit)
        target: View = next(find_in(kernel.finalizer, View))
        target = target.shifted(*self.plane, *outputs[:-1], outputs[-1] + 1, along.start * unit)
        return [View(view.base, view.strides[-1:]) for view in (source, target)]

    def _item(self, element: Value) -> Value:
        item, reducer = self.kernel.item, self.kernel.row.reducer
        if item == "product":
            assert self.weights is not None
            return element * self.weights.invariant(0)
        if item == "number":
            return reducer.add(initial_state(self.k, reducer, element.lanes), [element])[0]
        return element * element if item == "square" else element
