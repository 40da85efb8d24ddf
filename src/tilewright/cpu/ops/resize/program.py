"""The kernel that fills a box, pass after pass, and the program that gives it its arguments."""

from __future__ import annotations

from collections.abc import Sequence
from math import ceil, prod
from typing import NamedTuple

import numpy as np

from tilewright.cpu.blocks.streaming import outgrows_caches
from tilewright.cpu.machine.processor import Caches, Machine
from tilewright.cpu.ops.resize.across_rows import (
    MOST_UNROLLED,
    AcrossRows,
    Band,
    Prefetch,
    group_size,
)
from tilewright.cpu.ops.resize.along_rows import AlongRows, Blend, Step, Tables, most_rows
from tilewright.cpu.ops.resize.boxes import parts
from tilewright.cpu.ops.resize.elements import typed
from tilewright.cpu.ops.resize.problem import SOURCE, TARGET, Problem
from tilewright.cpu.ops.resize.schedule import (
    Schedule,
    first_of_run,
    sides_after,
    widest_vector,
)
from tilewright.cpu.threading.program import Program
from tilewright.kernels.grids import Box, Grid, even_step, round_up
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
_PREFETCH_BYTES = 2 << 10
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
        layout = _Layout(program, problem, source, target, extents, machine.caches)
        kernel: AcrossRows | AlongRows
        if schedule.step and problem.last in axes:
            kernel = layout.along_rows(schedule.step, len(axes) > 1, is_first)
        else:
            kernel = layout.across_rows(
                axes, is_first, is_last and outgrows_caches(operation, machine)
            )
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

    def along_rows(self, step: Step, blends: bool, prefetches: bool) -> AlongRows:
        program, problem, source, target, *_ = self
        across, taps = (axis.taps for axis in problem.axes[-2:])
        assert taps is not None
        pitch = known(source.strides[-2])
        blend = Blend.of(program, across, pitch, problem.dtype) if across and blends else None
        outer, height = self._run(problem.last - 1 if blend else 0, problem.last - 1)
        rows = min(most_rows(program.target), 1 << (height.bit_length() - 1))
        lanes = widest_vector(problem, taps.shape[0])
        tables = Tables.of(program, taps, step, lanes, problem.dtype)
        ahead = _ahead(source, problem.last - 1, rows) if prefetches else None
        sizes = Fixed(outer), Fixed(rows), Fixed(lanes)
        return AlongRows(source, target, tables, blend, *sizes, problem.dtype, ahead)

    def across_rows(self, axes: Sequence[int], prefetches: bool, writes_memory: bool) -> AcrossRows:
        program, problem, source, target, extents, caches = self
        outer, length = self._run(first_of_run(problem, axes), problem.last)
        bands = tuple(
            Band.of(program, axis.taps, known(source.strides[number]), problem.dtype)
            if axis.taps and number in axes
            else None
            for number, axis in enumerate(problem.axes[:outer])
        )
        ahead = Prefetch(target=_ahead(target, problem.last, 1) if writes_memory else None)
        if prefetches:
            leading = min(axes, default=problem.last)
            rows = ceil(1 / problem.axes[leading].growth)
            ahead = ahead._replace(source=_ahead(source, leading, rows))
            if len(axes) == 1:
                is_unrolled = problem.axes[leading].most_taps <= MOST_UNROLLED
                fresh = Fixed(min(rows, MOST_UNROLLED)) if is_unrolled else rows
                ahead = ahead._replace(fresh_taps=fresh)
        lanes = widest_vector(problem, length)
        vectors = group_size(ceil_div(length, lanes))
        block = prod(int(sizes.max()) for sizes in extents[outer:])
        if len(axes) == 1:  # rows that several results need stay in the first cache
            taps = problem.axes[axes[0]].most_taps
            fitting = np.clip(caches.l1 // 2 // taps, *_BLOCK_BYTES) // problem.dtype.itemsize
            if taps > 1 and block > 1.5 * fitting:
                block = even_step(block, fitting, vectors * lanes)
        sizes = Fixed(lanes), Fixed(vectors)
        return AcrossRows(source, target, bands, *sizes, problem.dtype, ahead, block)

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
