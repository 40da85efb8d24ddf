"""Resizing and its gradient, which differ only in their taps.

A task fills one box of the result. It passes along the resized axes in turn through its thread's
scratch, so memory is read once and written once.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod
from operator import attrgetter
from typing import NamedTuple

from tilewright.cpu.blocks.streaming import streaming_seconds
from tilewright.cpu.context import Answers, Context
from tilewright.cpu.ops.resize.across_rows import AcrossRows, Band, group_size
from tilewright.cpu.ops.resize.along_rows import AlongRows, Step, Tables, most_rows
from tilewright.cpu.ops.resize.elements import typed
from tilewright.cpu.ops.resize.problem import SOURCE, TARGET, Problem, problems
from tilewright.cpu.ops.resize.schedule import (
    Schedule,
    choose_box,
    first_of_run,
    parts,
    schedules,
    sides_after,
    widest_vector,
)
from tilewright.cpu.threading.program import Program
from tilewright.kernels.grids import Box, Grid, round_up
from tilewright.kernels.views import View, dot
from tilewright.language.arguments import Fixed, known
from tilewright.language.kernel import Kernel
from tilewright.language.lanes import permuted_vectors
from tilewright.language.memory import Pointer
from tilewright.language.target import Target
from tilewright.language.values import ceil_div
from tilewright.operations.intake import Array
from tilewright.operations.resize import Resizing
from tilewright.operations.specs import Shape
from tilewright.runtime.plan import Proposal

_START, _EXTENT = 0, 1


class _Pass(NamedTuple):
    kernel: AcrossRows | AlongRows
    sides: tuple[int, ...]  # along each axis, which of a box's ranges its result covers


def propose(operation: Resizing, context: Context) -> Answers:
    target = context.machine.target
    found = (each for problem in problems(operation, target) for each in schedules(problem, target))
    schedule = min(found, key=attrgetter("cycles"))
    box = choose_box(schedule, context.machine)
    shape = tuple(axis.sizes[TARGET] for axis in schedule.problem.axes)
    yield Proposal(
        "taps",
        streaming_seconds(operation),
        partial(_build, operation, target, schedule, box),
        {"merged shape": shape, "passes": schedule.passes, "box": box, "step": schedule.step},
    )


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


def _build(operation: Resizing, target: Target, schedule: Schedule, box: Shape) -> Program:
    program, problem = Program(operation, target), schedule.problem
    order = range(len(problem.axes))
    ranges = [parts(problem, number, step) for number, step in enumerate(box)]
    arrays = typed(operation, problem.dtype, *map(program.array, operation._specs))
    source, result = (
        View.of(arrays[side], [axis.strides[side] for axis in problem.axes], order)
        for side in (SOURCE, TARGET)
    )
    passes: list[_Pass] = []
    for axes, sides in zip(schedule.passes, sides_after(problem, schedule.passes), strict=True):
        extents = [table[:, side, _EXTENT] for table, side in zip(ranges, sides, strict=True)]
        is_last = len(passes) + 1 == len(schedule.passes)
        view = result if is_last else _scratch(program, problem, extents, is_dense=not axes)
        kernel: AcrossRows | AlongRows
        if schedule.step and problem.last in axes:
            kernel = _along_rows(program, problem, schedule.step, source, view, extents)
        else:
            kernel = _across_rows(program, problem, axes, source, view, extents)
        passes.append(_Pass(kernel, tuple(map(Fixed, sides))))
        source = view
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


def _run(views: Sequence[View], extents: Sequence[Array], first: int, last: int) -> tuple[int, int]:
    """The outermost of these axes from which they are one run in each view, and its least length."""
    outer = last
    while outer > first and len(sizes := extents[outer]) == 1:
        if any(view.strides[outer - 1] != view.strides[outer] * int(sizes[0]) for view in views):
            break
        outer -= 1
    return outer, prod(int(sizes.min()) for sizes in extents[outer : last + 1])


def _along_rows(
    program: Program,
    problem: Problem,
    step: Step,
    source: View,
    target: View,
    extents: Sequence[Array],
) -> AlongRows:
    taps = problem.axes[-1].taps
    assert taps is not None
    outer, height = _run((source, target), extents, 0, problem.last - 1)
    rows = min(most_rows(program.target), 1 << (height.bit_length() - 1))
    lanes = widest_vector(problem, taps.shape[0])
    tables = Tables.of(program, taps, step, lanes, problem.dtype)
    return AlongRows(source, target, tables, Fixed(outer), Fixed(rows), Fixed(lanes), problem.dtype)


def _across_rows(
    program: Program,
    problem: Problem,
    axes: Sequence[int],
    source: View,
    target: View,
    extents: Sequence[Array],
) -> AcrossRows:
    outer, length = _run((source, target), extents, first_of_run(problem, axes), problem.last)
    bands = tuple(
        Band.of(program, axis.taps, known(source.strides[number]), problem.dtype)
        if axis.taps and number in axes
        else None
        for number, axis in enumerate(problem.axes[:outer])
    )
    lanes = widest_vector(problem, length)
    vectors = group_size(ceil_div(length, lanes))
    return AcrossRows(source, target, bands, Fixed(lanes), Fixed(vectors), problem.dtype)
