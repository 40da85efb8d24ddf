"""The kernel that fills a box, pass after pass, and the program that gives it its arguments."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil, prod
from typing import NamedTuple

import numpy as np

from tilewright.cpu.machine.processor import Caches, Machine
from tilewright.cpu.ops.resize.across_rows import (
    MOST_UNROLLED,
    AcrossRows,
    Band,
    Prefetch,
    group_size,
)
from tilewright.cpu.ops.resize.along_rows import AlongRows, Blend, Stream, most_rows
from tilewright.cpu.ops.resize.boxes import parts
from tilewright.cpu.ops.resize.problem import SOURCE, TARGET, Problem
from tilewright.cpu.ops.resize.schedule import (
    Schedule,
    first_of_run,
    sides_after,
    widest_vector,
)
from tilewright.cpu.ops.resize.steps import Step, Tables
from tilewright.cpu.threading.program import Program
from tilewright.kernels.grids import Box, Grid, even_step, round_up
from tilewright.kernels.resize_elements import typed
from tilewright.kernels.views import View, dot
from tilewright.language.arguments import Fixed, known
from tilewright.language.kernel import Kernel
from tilewright.language.lanes import permuted_vectors
from tilewright.language.memory import Pointer
from tilewright.language.values import ceil_div
from tilewright.operations.intake import Array
from tilewright.operations.resize import Resizing
from tilewright.operations.specs import Shape

_START, _EXTENT = 0, 1
_PREFETCH_BYTES = 4 << 10
_BLOCK_BYTES = (2 << 10, 4 << 10)  # the least and the most of a row to take at a time


class _Pass(NamedTuple):
    kernel: AcrossRows | AlongRows
    sides: tuple[int, ...]  # along each axis, which of a box's ranges its result covers


def _emit_box(k: Kernel, box: Box, ranges: Sequence[Pointer], passes: Sequence[_Pass]) -> None:
    """Every view is indexed as the whole array would be, so scratch is moved under its box."""
    source = passes[0].kernel.source
    for number, (kernel, sides) in enumerate(passes, 1):
        columns = zip(ranges, box.start, sides, strict=True)
        entries = [table + 4 * part + 2 * side for table, part, side in columns]
        result = Box(*(tuple(entry[field] for entry in entries) for field in (_START, _EXTENT)))
        target = kernel.target
        if number < len(passes):
            target = target.moved(-dot(result.start, target.strides))
        with k.outlined():
            kernel._replace(source=source, target=target).emit(k, result)
        source = target


def build(operation: Resizing, machine: Machine, schedule: Schedule, box: Shape) -> Program:
    program, problem = Program(operation, machine.target), schedule.problem
    ranges = [parts(problem, number, step) for number, step in enumerate(box)]
    arrays = typed(operation, problem.dtype, *map(program.array, operation._specs))
    source, result = (
        View.of(arrays[side], [axis.strides[side] for axis in problem.axes], range(len(box)))
        for side in (SOURCE, TARGET)
    )
    passes: list[_Pass] = []
    for axes, sides in zip(schedule.passes, sides_after(problem, schedule.passes), strict=True):
        extents = [table[:, side, _EXTENT] for table, side in zip(ranges, sides, strict=True)]
        is_first, is_last = not passes, len(passes) + 1 == len(schedule.passes)
        target = result if is_last else _scratch(program, problem, extents, is_dense=not axes)
        layout = _Layout(
            program, problem, source, target, extents, machine.caches, (is_first, is_last)
        )
        kernel: AcrossRows | AlongRows
        if schedule.step and problem.last in axes:
            kernel = layout.along_rows(schedule.step, len(axes) > 1)
        else:
            kernel = layout.across_rows(axes)
        passes.append(_Pass(kernel, tuple(map(Fixed, sides))))
        source = target
    grid = Grid.each(*map(len, ranges))
    program.step(_emit_box, grid, tuple(map(program.table, ranges)), tuple(passes))
    return program


def _scratch(program: Program, problem: Problem, extents: Sequence[Array], is_dense: bool) -> View:
    """Room for the largest box, and for a window to hang over either end of it."""
    strides, size = list[int](), 1
    for number in reversed(range(len(extents))):
        if number < problem.resized[-1] and size > problem.lanes and not is_dense:
            size = round_up(size, problem.lanes)
        strides.insert(0, size)
        size *= int(extents[number].max())
    overhang = permuted_vectors(program.target) * problem.lanes
    base = program.local(problem.dtype, size + 2 * overhang) + overhang
    return View.of(base, strides, range(len(extents)))


class _Layout(NamedTuple):
    """The memory of one pass."""

    program: Program
    problem: Problem
    source: View
    target: View
    extents: Sequence[Array]  # of its result in each box, along each axis
    caches: Caches
    in_memory: tuple[bool, bool]  # whether its source, and its target, are not scratch

    def along_rows(self, step: Step, blends: bool) -> AlongRows:
        program, problem, source, target, *_ = self
        across, taps = (axis.taps for axis in problem.axes[-2:])
        assert taps is not None
        pitch = known(source.strides[-2])
        blend = Blend.of(program, across, pitch, problem.dtype) if across and blends else None
        outer, height = self._run(problem.last - 1 if blend else 0, problem.last - 1)
        rows = min(most_rows(program.target), 1 << (height.bit_length() - 1))
        lanes = widest_vector(problem, taps.shape[0])
        tables = Tables.of(program, taps, step, lanes, problem.dtype)
        streams = [self._stream(side, rows, blends, tables.length) for side in (SOURCE, TARGET)]
        by_window = self.in_memory[SOURCE] and not streams[SOURCE]
        ahead = _ahead(source, problem.last - 1, rows) if by_window else None
        sizes = Fixed(outer), Fixed(rows), Fixed(lanes)
        return AlongRows(
            source, target, tables, blend, *sizes, problem.dtype, ahead, tuple(streams)
        )

    def _stream(self, side: int, rows: int, blends: bool, steps: int) -> Stream | None:
        """The prefetches for the next group of rows, if it needs most of what it spans."""
        view, (across, along) = (self.source, self.target)[side], self.problem.axes[-2:]
        pitch, itemsize, halo = known(view.strides[-2]), view.base.dtype.itemsize, 0
        is_dense = len(self.extents[-1]) == 1 and 0 < pitch < 2 * along.sizes[side]
        if across.taps and blends and side == SOURCE:
            rows, halo = ceil(rows / across.growth), across.most_taps - 1
            is_dense &= len(np.unique(across.taps.sources)) == across.sizes[SOURCE]
        if not (self.in_memory[side] and is_dense and steps):
            return None
        ahead = (rows + halo) * pitch + _PREFETCH_BYTES // itemsize
        return Stream(ahead, ceil_div(rows * pitch * itemsize, steps))

    def across_rows(self, axes: Sequence[int]) -> AcrossRows:
        program, problem, source, target, extents, caches, _ = self
        outer, length = self._run(first_of_run(problem, axes), problem.last)
        bands = tuple(
            Band.of(program, axis.taps, known(source.strides[number]), problem.dtype)
            if axis.taps and number in axes
            else None
            for number, axis in enumerate(problem.axes[:outer])
        )
        taps = prod(problem.axes[number].most_taps for number in axes)
        lanes = widest_vector(problem, length)
        vectors = group_size(ceil_div(length, lanes))
        block = prod(int(sizes.max()) for sizes in extents[outer:])
        if len(axes) == 1:  # rows that several results need stay in the first cache
            fitting = np.clip(caches.l1 // 2 // taps, *_BLOCK_BYTES) // problem.dtype.itemsize
            if taps > 1 and block > 1.5 * fitting:
                block = even_step(block, fitting, vectors * lanes)
        sizes = Fixed(lanes), Fixed(vectors)
        return AcrossRows(
            source, target, bands, *sizes, problem.dtype, self._prefetch(axes, taps), block
        )

    def _prefetch(self, axes: Sequence[int], taps: int) -> Prefetch:
        """The same columns of later rows. The processor does better on rows that are read once."""
        first, last = (pick(axes, default=self.problem.last) for pick in (min, max))
        growths = [self.problem.axes[number].growth for number in sorted(axes)]
        target = _ahead(self.target, last, 1) if self.in_memory[TARGET] else None
        fresh = ceil(1 / prod(growths))
        if not self.in_memory[SOURCE] or fresh >= taps:
            return Prefetch(target=target)
        source = _ahead(self.source, first, ceil(1 / growths[0]))
        return Prefetch(source, Fixed(fresh) if taps <= MOST_UNROLLED else fresh, target)

    def _run(self, first: int, last: int) -> tuple[int, int]:
        """From which of these axes on they are one run in both views, and its least length."""
        outer = last
        while outer > first and len(sizes := self.extents[outer]) == 1:
            pairs = (view.strides[outer - 1 : outer + 1] for view in (self.source, self.target))
            if any(stride != inner * int(sizes[0]) for stride, inner in pairs):
                break
            outer -= 1
        return outer, prod(int(sizes.min()) for sizes in self.extents[outer : last + 1])


def _ahead(view: View, axis: int, rows: int) -> int:
    """The distance to prefetch at, in elements: a whole number of times so many rows."""
    step = rows * known(view.strides[axis])
    return step * ceil_div(_PREFETCH_BYTES, abs(step) * view.base.dtype.itemsize or 1)
