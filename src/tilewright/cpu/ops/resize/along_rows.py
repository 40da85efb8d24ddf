"""The pass along the fastest axis: each vector of its result picks its taps' lanes by a table."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from tilewright.cpu.ops.resize.steps import Tables
from tilewright.cpu.threading.program import Program
from tilewright.kernels.grids import Box
from tilewright.kernels.resize import Taps
from tilewright.kernels.resize_elements import write
from tilewright.kernels.views import View, dot
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel, Variable, nested
from tilewright.language.lanes import permute
from tilewright.language.memory import Pointer
from tilewright.language.module import BYTE, DType
from tilewright.language.target import Target
from tilewright.language.values import Int, Value, fma, minimum, select
from tilewright.runtime.arrays import CACHE_LINE


def most_rows(target: Target) -> int:
    """The rows that share each load of the tables. Their sums take a quarter of the registers."""
    return target.registers // 4


class Blend(NamedTuple):
    """The taps of the axis outside the rows, where the pass applies them to each window it loads.

    That saves a pass through scratch, and reads nothing but the windows.
    """

    offsets: Pointer  # [row, tap], in the source
    weights: Pointer | None  # likewise; None where each row is a copy of one
    taps: int
    has_gaps: bool  # rows with no taps, whose weights are 0

    @classmethod
    def of(cls, program: Program, taps: Taps, pitch: int, dtype: DType) -> Blend:
        sources, weights = taps.padded()
        copies = sources.shape[1] == 1 and (weights == 1).all()
        beyond = [(0, most_rows(program.target)), (0, 0)]  # for prefetching
        return cls(
            program.table(np.pad(sources * pitch, beyond, "edge")),
            None if copies else program.constants(weights, dtype),
            Fixed(sources.shape[1]),
            not taps.counts.all(),
        )


class _Row(NamedTuple):
    start: Pointer
    weight: Pointer | None = None
    ahead: Pointer | None = None  # the row to prefetch in


class Stream(NamedTuple):
    """Prefetches that go through a dense array in order, while a pass goes along several rows."""

    ahead: Int  # the elements from the start of a group's first row to the first prefetch
    pace: Int  # the bytes for each step

    def emit(self, k: Kernel, row: Pointer, step: Value) -> None:
        start = (row + self.ahead).cast(BYTE) + step * self.pace
        with k.loop(0, self.pace, CACHE_LINE) as offset:
            (start + offset).prefetch()


class AlongRows(NamedTuple):
    """The source is scratch, unless its rows have adjacent elements and hold a whole window."""

    source: View
    target: View
    tables: Tables
    blend: Blend | None
    outer: int  # the number of axes outside the rows; those between are one run of rows
    rows: int  # in a group; no run has fewer
    lanes: int  # of a vector of the result; no row is shorter
    dtype: DType
    ahead: Int | None  # how many elements past each window to prefetch, if no stream serves
    streams: tuple[Stream | None, ...]  # through the source, and through the target

    def emit(self, k: Kernel, box: Box) -> None:
        planes, run = box.split(self.outer)
        height, left, right = prod(run.extent[:-1]), run.start[-1], run.start[-1] + run.extent[-1]
        loops = (k.loop(*ends) for ends in planes.ranges)
        pitch, stride = self.target.strides[-2:]
        with nested(loops) as index, k.loop(0, height, self.rows) as row:
            top = minimum(row, height - self.rows)  # the last group overlaps the one before
            source, target = (view.at(*index) for view in (self.source, self.target))
            rows = [self._source_rows(source, run, top + i) for i in range(self.rows)]
            target += dot(run.start[:-1], self.target.strides[self.outer :]) + top * pitch
            with k.loop(left, right, self.lanes) as start:
                place = target + minimum(start, right - self.lanes) * stride
                for total in self._sums(k, rows, target, start // self.lanes):
                    write(place, total.shuffle(range(self.lanes)), stride)
                    place += pitch

    def _source_rows(self, plane: Pointer, run: Box, number: Value) -> list[_Row]:
        """The rows of the source that one row of a run is made from."""
        if self.blend is None:
            strides = self.source.strides[self.outer :]
            start = plane + dot(run.start[:-1], strides) + number * strides[-2]
            return [_Row(start, ahead=None if self.ahead is None else start + self.ahead)]
        offsets, weights, count, _ = self.blend
        return [
            _Row(
                plane + offsets[tap],
                weights and weights + tap,
                None if self.ahead is None else plane + offsets[tap + self.rows * count],
            )
            for tap in ((run.start[0] + number) * count + rank for rank in range(count))
        ]

    def _sums(
        self, k: Kernel, group: Sequence[Sequence[_Row]], target: Pointer, vector: Value
    ) -> list[Value]:
        """One vector of each row of a group."""
        tables, lanes = self.tables, k.lanes(self.dtype)
        sums = [Variable(k.zeros(self.dtype)) for _ in group]
        with k.loop(tables.starts[vector], tables.starts[vector + 1]) as step:
            base = tables.base(step)
            terms = [tables.term(k, step, number) for number in range(tables.step.terms)]
            for stream, row in zip(self.streams, (group[0][0].start, target), strict=True):
                if stream:
                    stream.emit(k, row, step)
            for total, rows in zip(sums, group, strict=True):
                columns = (base + i * lanes for i in range(tables.step.registers))
                window = [self._read(k, rows, column) for column in columns]
                for picks, weights in terms:
                    picked = permute(window, picks) if window else self._read(k, rows, base, picks)
                    if weights is None:  # a copied lane has one tap, and the others give 0
                        total.value |= picked
                    else:
                        total.value = fma(picked, weights, total.value)
        return [total.value for total in sums]

    def _read(
        self, k: Kernel, rows: Sequence[_Row], column: Value, picks: Value | None = None
    ) -> Value:
        """A register of the rows' weighted sum from a column on, or the elements at some picks."""
        total = None
        for start, weight, ahead in rows:
            place = start + column
            stored = place.load(k.lanes(self.dtype)) if picks is None else place.gather(picks)
            value = place.decode(stored, self.dtype)
            if weight is not None:
                value = value * weight[0] if total is None else fma(value, weight[0], total)
            total = value
            if ahead is not None:
                (ahead + column).prefetch()
        assert total is not None
        if weight is not None and self.blend and self.blend.has_gaps:  # 0 times a NaN is not 0
            return select(weight[0].broadcast(total.lanes).equals(0), 0, total)
        return total
