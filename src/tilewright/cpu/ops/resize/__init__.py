"""Resizing and its gradient, which differ only in their taps.

A task fills one box of the result. It passes along the resized axes in turn through its thread's
scratch, so memory is read once and written once.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import prod
from typing import NamedTuple

from tilewright.cpu.blocks.streaming import streaming_seconds
from tilewright.cpu.context import Answers, Context
from tilewright.cpu.ops.resize.across_rows import AcrossRows, Band
from tilewright.cpu.ops.resize.along_rows import AlongRows, Tables
from tilewright.cpu.ops.resize.elements import typed
from tilewright.cpu.ops.resize.problem import SOURCE, TARGET, Problem, describe
from tilewright.cpu.ops.resize.schedule import (
    Schedule,
    choose_schedule,
    parts,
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
from tilewright.operations.intake import Array
from tilewright.operations.resize import Resizing
from tilewright.runtime.plan import Proposal

_START, _EXTENT = 0, 1


class _Pass(NamedTuple):
    kernel: AcrossRows | AlongRows
    sides: tuple[int, ...]  # along each axis, which of a box's ranges its result covers


def propose(operation: Resizing, context: Context) -> Answers:
    problem = describe(operation, context.machine.target)
    schedule = choose_schedule(problem, context.machine)
    yield Proposal(
        "taps",
        streaming_seconds(operation),
        partial(_build, operation, context.machine.target, problem, schedule),
        {"merged shape": tuple(axis.sizes[TARGET] for axis in problem.axes), **schedule._asdict()},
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


def _build(operation: Resizing, target: Target, problem: Problem, schedule: Schedule) -> Program:
    program, order = Program(operation, target), range(len(problem.axes))
    ranges = [parts(problem, number, step) for number, step in enumerate(schedule.box)]
    arrays = typed(operation, problem.dtype, *map(program.array, operation._specs))
    source, result = (
        View.of(arrays[side], [axis.strides[side] for axis in problem.axes], order)
        for side in (SOURCE, TARGET)
    )
    passes: list[_Pass] = []
    for axes, sides in zip(schedule.passes, sides_after(problem, schedule.passes), strict=True):
        extents = [table[:, side, _EXTENT] for table, side in zip(ranges, sides, strict=True)]
        is_last = len(passes) + 1 == len(schedule.passes)
        view = result if is_last else _scratch(program, problem, extents)
        kernel: AcrossRows | AlongRows
        if problem.last in axes:
            taps = problem.axes[-1].taps
            assert taps and schedule.step
            lanes = widest_vector(problem, taps.shape[0])
            tables = Tables.of(program, taps, schedule.step, lanes, problem.dtype)
            kernel = AlongRows(source, view, tables, Fixed(lanes))
        else:
            kernel = _across_rows(program, problem, axes, source, view, extents)
        passes.append(_Pass(kernel, tuple(map(Fixed, sides))))
        source = view
    grid = Grid.each(*map(len, ranges))
    program.step(_emit_box, grid, tuple(map(program.table, ranges)), tuple(passes))
    return program


def _scratch(program: Program, problem: Problem, extents: Sequence[Array]) -> View:
    """Room for the largest box. Long rows start on a vector, and a window may hang over the end."""
    strides, size = list[int](), 1
    for number in reversed(range(len(extents))):
        if number < problem.resized[-1] and size > problem.lanes:
            size = round_up(size, problem.lanes)
        strides.insert(0, size)
        size *= int(extents[number].max())
    overhang = permuted_vectors(program.target) * problem.lanes
    return View.of(program.local(problem.dtype, size + overhang), strides, range(len(extents)))


def _across_rows(
    program: Program,
    problem: Problem,
    axes: Sequence[int],
    source: View,
    target: View,
    extents: Sequence[Array],
) -> AcrossRows:
    def continues(outer: int) -> bool:
        """Whether the row of the axes after this one goes on along it, in both views."""
        inner = extents[outer + 1]
        strides = (view.strides[outer : outer + 2] for view in (source, target))
        nests = len(inner) == 1 and all(a == b * int(inner[0]) for a, b in strides)
        return nests and outer not in axes and outer >= max(problem.resized, default=0)

    outer = problem.last - continues(problem.last - 1)
    bands = tuple(
        Band.of(program, axis.taps, known(source.strides[number]), problem.dtype)
        if axis.taps and number in axes
        else None
        for number, axis in enumerate(problem.axes[:outer])
    )
    shortest = prod(int(each.min()) for each in extents[outer:])
    return AcrossRows(source, target, bands, Fixed(widest_vector(problem, shortest)), problem.dtype)
