"""Resizing and its gradient, which differ only in their taps.

A task fills one box of the result. It passes along the resized axes in turn through its thread's
scratch, so memory is read once and written once.
"""

from __future__ import annotations

from functools import partial
from operator import attrgetter

from tilewright.cpu.blocks.streaming import streaming_seconds
from tilewright.cpu.context import Answers, Context
from tilewright.cpu.ops.resize.boxes import choose_box
from tilewright.cpu.ops.resize.problem import TARGET, problems
from tilewright.cpu.ops.resize.program import build
from tilewright.cpu.ops.resize.schedule import schedules
from tilewright.operations.resize import Resizing
from tilewright.runtime.plan import Proposal


def propose(operation: Resizing, context: Context) -> Answers:
    machine = context.machine
    found = (
        schedule
        for problem in problems(operation, machine.target)
        for schedule in schedules(problem, machine)
    )
    schedule = min(found, key=attrgetter("cycles"))
    box = choose_box(schedule, machine)
    shape = tuple(axis.sizes[TARGET] for axis in schedule.problem.axes)
    yield Proposal(
        "taps",
        streaming_seconds(operation),
        partial(build, operation, machine, schedule, box),
        {"merged shape": shape, "passes": schedule.passes, "box": box, "step": schedule.step},
    )
