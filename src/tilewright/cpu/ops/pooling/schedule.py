"""Cuts the result into boxes, one for each task. No sum is cut, so any cut gives the same bits."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilewright.cpu.blocks.streaming import outgrows_caches
from tilewright.cpu.machine.processor import Caches, Machine
from tilewright.cpu.ops.pooling.cursors import CHANNEL, IMAGE, SPACE
from tilewright.cpu.ops.pooling.gathers import known
from tilewright.cpu.ops.pooling.kernel import Cut, Microkernel
from tilewright.cpu.ops.pooling.pixels import Pixels
from tilewright.cpu.ops.pooling.problem import Problem
from tilewright.cpu.ops.pooling.rows import Rows
from tilewright.cpu.ops.pooling.stage import Stage
from tilewright.language.arguments import Fixed
from tilewright.language.values import ceil_div
from tilewright.runtime.arrays import CACHE_LINE

_LEAD_BYTES = 8 << 10  # what memory delivers during its latency, and some more
_LEAST_RUN_BYTES = 4 << 10  # shorter runs stream badly
_LEAST_ROWS = 4  # over which the set-up of a tile pays off
_TASKS_PER_THREAD = 2
_HALOS_PER_BOX = 4  # so that at most a quarter of an earlier stage is done twice


def box_extents(
    stages: Sequence[Stage], microkernels: Sequence[Microkernel], last: Sequence[int]
) -> list[list[int]]:
    """The most that each stage reads along each axis, then `last`, which the stages writes."""
    extents = [list(last)]
    for stage, microkernel in zip(reversed(stages), reversed(microkernels), strict=True):
        if isinstance(microkernel, Rows) and len(extents) > 1:  # its box grows to whole tiles
            extents[0][-1] = min(extents[0][-1] + 2 * microkernel.width, known(microkernel.extent))
        pairs = zip(stage.axes, extents[0][SPACE:], strict=True)
        extents.insert(0, [*last[:SPACE], *(axis.most_sources(n) for axis, n in pairs)])
    return extents


def cut_result(
    problem: Problem, stages: Sequence[Stage], microkernels: Sequence[Microkernel], machine: Machine
) -> list[Cut]:
    """Halve the slowest axes until a box touches few enough bytes of any one array."""
    sizes = [axis.outputs if problem.is_forward else axis.size for axis in problem.axes]
    units = [1] * len(sizes)
    units[CHANNEL], units[-1] = (
        max(microkernel.channels for microkernel in microkernels),
        microkernels[-1].width,
    )
    lengths = list(sizes)
    for axis in problem.order:
        least = max(units[axis], _least_length(problem, stages, microkernels, axis))
        is_shared = math.prod(map(ceil_div, sizes, lengths)) >= _TASKS_PER_THREAD * machine.threads
        if axis == CHANNEL and _follows_memory(microkernels) and is_shared:
            least = max(least, _LEAST_RUN_BYTES // problem.itemsize)
        elements = _box_bytes(problem, microkernels, machine.caches, axis) // problem.itemsize
        while max(map(math.prod, box_extents(stages, microkernels, lengths))) > elements:
            half = ceil_div(lengths[axis], 2 * units[axis]) * units[axis]
            if not least <= half < lengths[axis]:
                break
            lengths[axis] = half
    return [
        Cut(Fixed(axis), size, length, ceil_div(size, length))
        for axis, (size, length) in enumerate(zip(sizes, lengths, strict=True))
    ]


def prefetch_distance(problem: Problem, microkernels: Sequence[Microkernel]) -> int | None:
    """How many elements ahead to prefetch, if the microkernels follow the order of memory."""
    if not _follows_memory(microkernels):
        return None
    lead = _LEAD_BYTES // problem.itemsize
    return lead - lead % min(lead, problem.channels)  # whole pixels, as a box may lack channels


def is_streamed(problem: Problem, microkernels: Sequence[Microkernel], machine: Machine) -> bool:
    """Whether to write past the caches, which takes pixels of whole cache lines."""
    is_lined = all(
        problem.strides[name][CHANNEL] == 1
        and problem.channels * spec.dtype.itemsize % CACHE_LINE == 0
        for name, spec in problem.operation.outputs.items()
    )
    return (
        is_lined and _follows_memory(microkernels) and outgrows_caches(problem.operation, machine)
    )


def _follows_memory(microkernels: Sequence[Microkernel]) -> bool:
    return isinstance(microkernels[-1], Pixels) and microkernels[-1].channels_inside


def _box_bytes(
    problem: Problem, microkernels: Sequence[Microkernel], caches: Caches, axis: int
) -> int:
    if not _follows_memory(microkernels):
        return caches.l1 // 3  # for this box, the one being prefetched, and the result
    breaks_streams = axis not in (IMAGE, SPACE)
    return caches.l2 // (2 if breaks_streams else 8)


def _least_length(
    problem: Problem, stages: Sequence[Stage], microkernels: Sequence[Microkernel], axis: int
) -> int:
    if axis < SPACE:
        return 1
    windows = problem.axes[axis]
    is_redone = len(stages) > 1 and (not problem.is_forward or axis == len(problem.axes) - 1)
    halo = windows.span - 1 if is_redone else 0
    shares_setup = microkernels[-1].width > 1 and axis == len(problem.axes) - 2
    return max(halo * _HALOS_PER_BOX, _LEAST_ROWS if shares_setup else 1)
