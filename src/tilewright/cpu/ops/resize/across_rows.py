"""The pass along outer axes: each row of its result is a weighted sum of whole rows."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from tilewright.cpu.machine import rates
from tilewright.cpu.threading.program import Program
from tilewright.kernels.grids import Box
from tilewright.kernels.resize import Taps
from tilewright.kernels.resize_elements import write
from tilewright.kernels.views import View
from tilewright.language.arguments import Fixed, known
from tilewright.language.kernel import Kernel, Variable
from tilewright.language.memory import Pointer
from tilewright.language.module import DType
from tilewright.language.values import Int, Value, ceil_div, fma, maximum, minimum
from tilewright.runtime.arrays import CACHE_LINE

# Up to so many rows are summed by straight code, with their addresses and weights in registers.
MOST_UNROLLED = 4
_MOST_VECTORS = 8  # that share each tap


class Band(NamedTuple):
    """The taps along one axis, as compressed sparse rows."""

    starts: Pointer
    offsets: Pointer  # in the source
    weights: Pointer | None  # None where elements are only copied
    counts: tuple[int, ...]  # the numbers of taps to unroll; none if a loop takes them

    @classmethod
    def of(cls, program: Program, taps: Taps, stride: int, dtype: DType) -> Band:
        least, most = int(taps.counts.min()), int(taps.counts.max())
        return cls(
            program.table(taps.starts),
            program.table(taps.sources * stride),
            program.constants(taps.weights, dtype) if dtype.kind == "f" else None,
            tuple(map(Fixed, range(most, least - 1, -1))) if most <= MOST_UNROLLED else (),
        )


def group_size(vectors: int) -> int:
    """The vectors to compute together in a row of so many. Short rows take equal groups."""
    if vectors > 4 * _MOST_VECTORS:
        return _MOST_VECTORS
    return ceil_div(vectors, ceil_div(vectors, _MOST_VECTORS))


def row_cycles(vectors: int, terms: float) -> float:
    return 2 * rates.LOOP + terms + vectors * (1 + terms * rates.LOAD)


class _Term(NamedTuple):
    row: Pointer
    weight: Value | None = None  # None for 1

    def moved(self, offset: Int, factor: Value | None = None) -> _Term:
        if self.weight is None or factor is None:
            return _Term(self.row + offset, self.weight if factor is None else factor)
        return _Term(self.row + offset, self.weight * factor)


class Prefetch(NamedTuple):
    """How many elements past each access to prefetch, in an array that is not scratch."""

    source: Int | None = None
    fresh_taps: Int = Fixed(0)  # the last so many taps of a row are new to the caches
    target: Int | None = None


class AcrossRows(NamedTuple):
    """With several bands, their taps multiply. With none, it copies."""

    source: View
    target: View
    bands: tuple[Band | None, ...]  # for each axis outside the row; the others are one run
    lanes: int  # no row is shorter
    vectors: int  # in a group, of which only the last can hang over the shortest row
    dtype: DType
    ahead: Prefetch
    block: Int  # the columns to take through all the rows before the next ones

    def emit(self, k: Kernel, box: Box) -> None:
        outer = len(self.bands)
        first, length = (*[0] * outer, *box.start[outer:]), k.integer(prod(box.extent[outer:]))
        least = minimum(length, self.vectors * self.lanes)
        with k.loop(0, length, self.block) as start:
            block = maximum(minimum(length - start, self.block), least)
            column = minimum(start, length - block)
            source, target = (
                view.at(*first) + column * view.strides[-1] for view in (self.source, self.target)
            )
            self._replace(block=block)._descend(k, box, 0, [_Term(source)], target)

    def _descend(
        self,
        k: Kernel,
        box: Box,
        axis: int,
        terms: Sequence[_Term],
        target: Pointer,
        looped: tuple[Band, Value] | None = None,
    ) -> None:
        if axis == len(self.bands):
            if looped:
                self._long_sums(k, terms[0].row, *looped, target)
            else:
                self._sums(k, terms, target)
            return
        with k.loop(box.start[axis], box.start[axis] + box.extent[axis]) as index:
            target += index * self.target.strides[axis]
            band = self.bands[axis]
            if band is None or not terms:
                offset = index * self.source.strides[axis]
                moved = [term.moved(offset) for term in terms]
                self._descend(k, box, axis + 1, moved, target, looped)
            elif band.counts:
                for tapped in _tapped(k, band, index, terms):
                    self._descend(k, box, axis + 1, tapped, target)
            else:
                self._descend(k, box, axis + 1, terms, target, (band, index))

    def _groups(self, k: Kernel) -> Iterator[list[Value]]:
        """The columns of each group of vectors. The last ones overlap, so none needs a mask."""
        length, width = k.integer(self.block), self.vectors * self.lanes
        last_group, last_vector = (
            ceil_div(length, self.lanes) * self.lanes - width,
            length - self.lanes,
        )
        with k.loop(0, length, width) as start:
            first = minimum(start, last_group)
            *columns, last = (first + i * self.lanes for i in range(self.vectors))
            yield [*columns, minimum(last, last_vector)]

    def _sums(self, k: Kernel, terms: Sequence[_Term], target: Pointer) -> None:
        fresh = terms[::-1][: known(self.ahead.fresh_taps)]
        for columns in self._groups(k):
            for row, _ in fresh:
                self._prefetch(row, self.ahead.source, self.source, columns)
            for column in columns:
                total = k.constant(0, self.dtype, self.lanes)
                for number, (row, weight) in enumerate(terms):
                    value = self._read(row, column)
                    if weight is None:
                        total = value
                    else:
                        total = fma(value, weight, total) if number else value * weight
                self._write(target, column, total)
            self._prefetch(target, self.ahead.target, self.target, columns)

    def _long_sums(
        self, k: Kernel, source: Pointer, band: Band, index: Value, target: Pointer
    ) -> None:
        assert band.weights is not None
        first, stop = band.starts[index], band.starts[index + 1]
        loops: list[tuple[Int, Int, Int | None]] = [(first, stop, None)]
        if self.ahead.source is not None:
            fresh = maximum(first, stop - self.ahead.fresh_taps)
            loops = [(first, fresh, None), (fresh, stop, self.ahead.source)]
        for columns in self._groups(k):
            sums = [Variable(k.constant(0, self.dtype, self.lanes)) for _ in columns]
            for begin, end, ahead in loops:
                with k.loop(begin, end) as tap:
                    row, weight = source + band.offsets[tap], band.weights[tap]
                    self._prefetch(row, ahead, self.source, columns)
                    for total, column in zip(sums, columns, strict=True):
                        total.value = fma(self._read(row, column), weight, total.value)
            for total, column in zip(sums, columns, strict=True):
                self._write(target, column, total.value)
            self._prefetch(target, self.ahead.target, self.target, columns)

    def _read(self, row: Pointer, column: Int) -> Value:
        stride = self.source.strides[-1]
        return (row + column * stride).read(self.dtype, self.lanes, stride=stride)

    def _write(self, row: Pointer, column: Int, value: Value) -> None:
        stride = self.target.strides[-1]
        write(row + column * stride, value, stride)

    def _prefetch(self, row: Pointer, ahead: Int | None, view: View, columns: list[Value]) -> None:
        """One prefetch for each cache line of a group."""
        if ahead is not None:
            for column in columns[:: CACHE_LINE // (self.lanes * row.dtype.itemsize) or 1]:
                (row + ahead + column * view.strides[-1]).prefetch()


def _tapped(k: Kernel, band: Band, index: Value, terms: Sequence[_Term]) -> Iterator[list[_Term]]:
    """The terms times the taps of one index, in a branch for each number of those."""
    first = band.starts[index]
    found = band.starts[index + 1] - first
    for count in band.counts:
        with k.when(len(band.counts) == 1 or found.equals(count)):
            tapped = []
            for tap in (first + number for number in range(count)):
                offset, weight = band.offsets[tap], band.weights[tap] if band.weights else None
                tapped += [term.moved(offset, weight) for term in terms]
            yield tapped
