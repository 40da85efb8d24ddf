"""Pooling and its gradient on the CPU.

Both directions are gathers: each element of the result is written once, from the sources that
`gathers` names, by a reducer and a finalizer. `pipeline` strings such stages together, and
the microkernels `pixels`, `multipass`, `rows` and `runs` are the ways to lay vectors over one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

from tilewright.cpu.context import Answers, Context
from tilewright.cpu.machine import rates
from tilewright.cpu.ops.pooling import folding
from tilewright.cpu.ops.pooling.cursors import Data, Scratch
from tilewright.cpu.ops.pooling.kernel import pool_box
from tilewright.cpu.ops.pooling.pipeline import Pipeline, fix_small
from tilewright.cpu.ops.pooling.problem import Problem
from tilewright.cpu.ops.pooling.row_tiles import RowTiler
from tilewright.cpu.ops.pooling.schedule import Schedule, Scheduler
from tilewright.cpu.ops.pooling.stage import Stage
from tilewright.cpu.ops.pooling.tiles import Options
from tilewright.cpu.threading.program import Program
from tilewright.kernels.pooling import obstacle_to_indices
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
    yield from folding.propose(operation, context)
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
            steps, total = [], 0.0
            for part in _steps(stages):
                is_last = part.stop == len(stages)
                scheduler = Scheduler(problem, stages[part], chosen[part], machine, is_last)
                total += (own := sum(nominal(cycles[part])) + traffic)
                steps.append((scheduler, scheduler.schedule(own)))
            details = {"stages": ", ".join(map(str, chosen)), **steps[-1][1].details}
            build = partial(_build, steps, splits=stages is split)
            yield Proposal(name, rates.seconds(total), build, details)


def _obstacle(operation: Pooling) -> str | None:
    geometry, dtype = operation.geometry, next(iter(operation.inputs.values())).dtype
    if "indices" in operation.outputs and (reason := obstacle_to_indices(dtype)):
        return reason
    taps = math.prod(axis.taps for axis in geometry.axes)
    plane = math.prod(axis.size for axis in geometry.axes)
    if geometry.repeats_data and taps > plane + _MOST_REPEATED_TAPS:
        return f"a window of {taps} taps would mostly read copies of the data"
    return None


def _steps(stages: Sequence[Stage]) -> list[slice]:
    """The stages of each step. One that wraps reads too far for a box, so it starts a new step."""
    starts = [i for i, stage in enumerate(stages) if i == 0 or stage.wraps]
    return [slice(*ends) for ends in pairwise([*starts, len(stages)])]


def _build(steps: Sequence[tuple[Scheduler, Schedule]], splits: bool) -> Program:
    problem, target = steps[0][0].problem, steps[0][0].machine.target
    program = Program(problem.operation, target)
    written: list[tuple[Sequence[int], bool]] = []  # each stage's shape, and whether it is whole
    for scheduler, schedule in steps:
        extents = scheduler.extents(schedule.by_axis(schedule.grid.steps))
        written += [(shape, False) for shape in extents[1:-1]]
        written.append((problem.targets_of(scheduler.stages[-1]), True))

    def scratch(stage: int, dtype: DType) -> Data:
        (shape, is_whole), margin = written[stage], program.target.lanes(dtype)
        strides = fix_small(dense_strides(shape, problem.order), problem.order[-1])
        if is_whole:
            return View(program.shared(dtype, math.prod(shape)), strides)
        return Scratch(View(program.local(dtype, math.prod(shape) + 2 * margin) + margin, strides))

    stages = Pipeline(problem, program, scratch).stages(splits)
    for (_, schedule), part in zip(steps, _steps(stages), strict=True):
        program.step(pool_box, schedule.grid, schedule, stages[part])
    return program


def _no_scratch(program: Program, stage: int, dtype: DType) -> Scratch:
    """Stands in until the tiles are chosen, on which the size of the scratch depends."""
    return Scratch(View(program.local(dtype, 0), ()))
