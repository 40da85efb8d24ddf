"""The one pooling kernel: a pipeline of stages over one box of the result."""

from __future__ import annotations

from collections.abc import Sequence
from operator import sub

from tilewright.cpu.ops.pooling.cursors import CHANNEL, Region
from tilewright.cpu.ops.pooling.rows import Rows
from tilewright.cpu.ops.pooling.schedule import Schedule
from tilewright.cpu.ops.pooling.stage import Stage
from tilewright.kernels.grids import Box, Grid
from tilewright.language.kernel import Kernel
from tilewright.language.values import Int, minimum, select


def pool_box(k: Kernel, box: Box, schedule: Schedule, stages: tuple[Stage, ...]) -> None:
    """Each stage computes, into the thread's scratch, just the region that the next one reads."""
    k.hoist_invariants()
    regions = _regions(box, schedule, stages)
    if schedule.prefetch_distance is None:
        following = _regions(_next_box(k, box, schedule.grid), schedule, stages)
        pairs = zip(regions, following, strict=True)
        regions = [now._replace(ahead=tuple(map(sub, to.starts, now.starts))) for now, to in pairs]
    else:
        regions = [region._replace(ahead=(0, schedule.prefetch_distance)) for region in regions]
    regions[-1] = regions[-1]._replace(streams=schedule.streams)
    for i, microkernel in enumerate(schedule.microkernels):
        microkernel.emit(k, stages[i], targets=regions[i + 1], sources=regions[i])
    if schedule.streams:
        k.end_streams()


def _regions(box: Box, schedule: Schedule, stages: Sequence[Stage]) -> list[Region]:
    """What each stage reads, then what the last one writes.

    A box with fewer channels than a tile redoes some of its neighbour's, to the same bits.
    """
    starts, extents = schedule.by_axis(box.start), schedule.by_axis(box.extent)
    stops = [start + extent for start, extent in zip(starts, extents, strict=True)]
    tile = max(microkernel.channels for microkernel in schedule.microkernels)
    starts[CHANNEL] = minimum(starts[CHANNEL], stops[CHANNEL] - tile)
    regions = [Region(tuple(starts), tuple(stops))]
    for microkernel, stage in zip(reversed(schedule.microkernels), reversed(stages), strict=True):
        targets = microkernel.widened(regions[0]) if isinstance(microkernel, Rows) else regions[0]
        regions[:1] = stage.reach(targets), targets
    return regions


def _next_box(k: Kernel, box: Box, grid: Grid) -> Box:
    """The box that follows one in a grid, for prefetching. The first follows the last."""
    starts: list[Int] = []
    carry = k.integer(1)
    for start, size, step in reversed(list(zip(box.start, *grid, strict=True))):
        moved = carry * step + start
        starts.insert(0, select(moved < size, moved, 0))
        carry = select(moved < size, k.integer(0), 1)
    return Box(tuple(starts), grid.steps)
