"""The one pooling kernel: a pipeline of stages over one box of the result."""

from __future__ import annotations

from collections.abc import Sequence
from operator import sub
from typing import NamedTuple, TypeAlias

from tilewright.cpu.ops.pooling.cursors import CHANNEL, Box
from tilewright.cpu.ops.pooling.pixels import Pixels
from tilewright.cpu.ops.pooling.rows import Rows
from tilewright.cpu.ops.pooling.runs import Runs
from tilewright.cpu.ops.pooling.stage import Stage
from tilewright.language.kernel import Kernel
from tilewright.language.values import Int, Value, minimum

Microkernel: TypeAlias = Pixels | Rows | Runs


class Cut(NamedTuple):
    """An axis of the result, cut into pieces."""

    axis: int
    size: Int
    length: Int
    pieces: Int


def pool_box(
    k: Kernel,
    task: Value,
    cuts: tuple[Cut, ...],
    microkernels: tuple[Microkernel, ...],
    stages: tuple[Stage, ...],
    lead: Int | None,
    streams: bool,
) -> None:
    """Each stage computes, into the thread's scratch, just the box that the next one reads.

    The cuts come fastest first. Prefetches run `lead` channels ahead, or else in the box of the
    next task. `streams` has the result written past the caches.
    """
    k.hoist_invariants()
    boxes = _boxes(task, cuts, microkernels, stages)
    if lead is None:
        pairs = zip(boxes, _boxes(task + 1, cuts, microkernels, stages), strict=True)
        boxes = [box._replace(ahead=tuple(map(sub, to.starts, box.starts))) for box, to in pairs]
    else:
        boxes = [box._replace(ahead=(0, lead)) for box in boxes]
    boxes[-1] = boxes[-1]._replace(streams=streams)
    for microkernel, stage, sources, targets in zip(
        microkernels, stages, boxes, boxes[1:], strict=False
    ):
        microkernel.emit(k, stage, targets, sources)
    if streams:
        k.end_streams()


def _boxes(
    task: Value, cuts: Sequence[Cut], microkernels: Sequence[Microkernel], stages: Sequence[Stage]
) -> list[Box]:
    """What each stage of a task reads, then what the last one writes.

    A last piece that is less than a tile redoes some of its neighbour's, to the same bits.
    """
    starts, stops = [task] * len(cuts), [task] * len(cuts)
    for cut in cuts:
        task, starts[cut.axis] = task // cut.pieces, task % cut.pieces * cut.length
        stops[cut.axis] = minimum(starts[cut.axis] + cut.length, cut.size)
    tile = max(microkernel.channels for microkernel in microkernels)
    starts[CHANNEL] = minimum(starts[CHANNEL], stops[CHANNEL] - tile)
    boxes = [Box(tuple(starts), tuple(stops))]
    for microkernel, stage in zip(reversed(microkernels), reversed(stages), strict=True):
        targets = microkernel.widened(boxes[0]) if isinstance(microkernel, Rows) else boxes[0]
        boxes[:1] = stage.reach(targets), targets
    return boxes
