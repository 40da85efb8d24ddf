"""Pooling and its gradient on the CPU.

Both directions are gathers: each element of the result is written once, from the sources that
`gathers` names, by a reducer and a finalizer. `pipeline` strings such stages together, and
the microkernels `pixels`, `multipass`, `rows` and `runs` are the ways to lay vectors over one.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from tilewright.cpu.context import Answers, Context
from tilewright.cpu.machine import rates
from tilewright.cpu.ops.pooling.cursors import Scratch
from tilewright.cpu.ops.pooling.kernel import pool_box
from tilewright.cpu.ops.pooling.pipeline import Pipeline, fix_small
from tilewright.cpu.ops.pooling.problem import Problem
from tilewright.cpu.ops.pooling.row_tiles import RowTiler
from tilewright.cpu.ops.pooling.schedule import Schedule, Scheduler
from tilewright.cpu.ops.pooling.tiles import Options
from tilewright.cpu.threading.program import Program
from tilewright.kernels.views import View
from tilewright.language.module import DType
from tilewright.operations.pooling import Pooling
from tilewright.operations.specs import dense_strides
from tilewright.runtime.plan import Declined, Proposal
from tilewright.symbolic.traces import nominal

_MOST_REPEATED_TAPS = 1 << 20

# Each candidate's tiles for one stage, and why there may be none.
_CANDIDATES: dict[str, tuple[Callable[[RowTiler], Options], str]] = {
    "pixels": (RowTiler.pixels, ""),
    "rows": (RowTiler.rows, "needs small, evenly spaced windows over planes or few channels"),
    "runs": (RowTiler.rows_or_runs, "needs windows of neighbouring taps over planes"),
}


def propose(operation: Pooling, context: Context) -> Answers:
    if reason := _obstacle(operation):
        yield Declined("pooling", reason)
        return
    problem, machine = Problem.of(operation), context.machine
    program = Program(operation, machine.target)
    draft = Pipeline(problem, program, partial(_no_scratch, program))
    whole, split = draft.stages(splits=False), draft.stages(splits=True)
    traffic = rates.traffic(machine, nominal(operation._nbytes))
    for way, (tiles, reason) in _CANDIDATES.items():
        can_split = len(split) > len(whole) and way != "rows"  # rows take the axes apart anyway
        for stages in (whole, split) if can_split else (whole,):
            name = way if stages is whole else f"{way}, last axis apart"
            options = [list(tiles(RowTiler(problem, stage, machine))) for stage in stages]
            if not all(options):
                yield Declined(name, reason)
                break
            best = (min(each, key=lambda option: nominal(option[0])) for each in options)
            cycles, chosen = zip(*best, strict=True)
            scheduler = Scheduler(problem, stages, chosen, machine)
            total = sum(nominal(cycles)) + traffic
            schedule = scheduler.schedule(total)
            build = partial(_build, scheduler, schedule, splits=stages is split)
            yield Proposal(name, rates.seconds(total), build, schedule.details)


def _obstacle(operation: Pooling) -> str | None:
    geometry, dtype = operation.geometry, next(iter(operation.inputs.values())).dtype
    if dtype.kind in "iu" and dtype.itemsize == 8 and len(operation.outputs) > 1:
        return f"indices are sought among floats, and none holds every {dtype}"
    if geometry.repeats_data and geometry.padding_mode != "edge":
        return f"no kernel reads through padding_mode {geometry.padding_mode!r}"
    taps = math.prod(axis.taps for axis in geometry.axes)
    plane = math.prod(axis.size for axis in geometry.axes)
    if geometry.padding_mode == "edge" and taps > plane + _MOST_REPEATED_TAPS:
        return f"a window of {taps} taps would mostly repeat the edges"
    return None


def _build(scheduler: Scheduler, schedule: Schedule, splits: bool) -> Program:
    problem = scheduler.problem
    program = Program(problem.operation, scheduler.machine.target)
    extents = scheduler.extents(schedule.by_axis(schedule.grid.steps))

    def scratch(stage: int, dtype: DType) -> Scratch:
        shape, margin = extents[stage + 1], program.target.lanes(dtype)
        strides = fix_small(dense_strides(shape, problem.order), problem.order[-1])
        return Scratch(View(program.local(dtype, math.prod(shape) + 2 * margin) + margin, strides))

    program.step(
        pool_box, schedule.grid, schedule, Pipeline(problem, program, scratch).stages(splits)
    )
    return program


def _no_scratch(program: Program, stage: int, dtype: DType) -> Scratch:
    """Stands in until the tiles are chosen, on which the size of the scratch depends."""
    return Scratch(View(program.local(dtype, 0), ()))
