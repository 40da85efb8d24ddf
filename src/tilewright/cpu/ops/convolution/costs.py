"""The rates behind every estimate, in cycles of one core. They rank plans, and promise nothing."""

from __future__ import annotations

from tilewright.cpu.machine.processor import Machine
from tilewright.cpu.ops.convolution.problem import CHANNELS_FIRST, Problem, X
from tilewright.language.values import ceil_div

CYCLES_PER_SECOND = 3.3e9
FMA = 0.5  # of one vector
COPY = 1.5  # of one vector, between caches
TRANSPOSE = 6.0
# Below this, a task costs less than handing it to another thread.
LEAST_TASK = 20_000
_TASKS_PER_THREAD = 4


def seconds(cycles: float) -> float:
    return cycles / CYCLES_PER_SECOND


def traffic(machine: Machine, size: float, footprint: float | None = None) -> float:
    """Streaming `size` bytes from wherever a working set of `footprint` bytes lives."""
    footprint = size if footprint is None else footprint
    if footprint <= machine.caches.l2 * 0.75:
        return size / 48
    return size / (22 if footprint <= machine.caches.l3 * 0.5 else 11)


def array_traffic(problem: Problem) -> float:
    """Reading or writing the source and the target once."""
    return traffic(problem.machine, problem.array_bytes)


def overlapped(arithmetic: float, memory: float) -> float:
    """Work that the processor can do at the same time, though never perfectly."""
    return max(arithmetic, memory) + 0.3 * min(arithmetic, memory)


def moving(problem: Problem, name: str, channels: int) -> float:
    """Taking one pixel's channels between an array and scratch that lies by channels."""
    lanes, axis = problem.lanes, problem.axes[X]
    if problem.order(name) != CHANNELS_FIRST:
        return COPY * ceil_div(channels, lanes)
    row = axis.sources if name == problem.source else axis.targets
    return TRANSPOSE * ceil_div(channels, lanes) * lanes * ceil_div(row, lanes) / row


def staging(problem: Problem, pixels: float) -> float:
    """Copying that many of the source's pixels into patches that lie by channels."""
    return problem.groups * pixels * moving(problem, problem.source, problem.inputs)


def unstaging(problem: Problem) -> float:
    """Writing the whole target from scratch that lies by channels."""
    each = moving(problem, problem.target, problem.outputs)
    return problem.groups * problem.target_pixels * each


def wanted_tasks(machine: Machine, cycles: float, each: int = _TASKS_PER_THREAD) -> int:
    """Enough to keep every thread busy to the end, unless the work is too small to share."""
    enough = 1 if machine.threads == 1 else machine.threads * each
    return max(1, min(enough, int(cycles / LEAST_TASK)))


def rounds(tasks: int, threads: int) -> float:
    """How many tasks the last thread waits for. Cores differ in pace, which adds part of one."""
    return ceil_div(tasks, threads) + 0.25 * (threads > 1)
