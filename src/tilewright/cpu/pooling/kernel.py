"""The one pooling kernel: a chain of stages over one box of the result."""

from __future__ import annotations

from collections.abc import Sequence
from operator import sub
from typing import NamedTuple, TypeAlias

from tilewright.cpu.pooling.pixels import Pixels
from tilewright.cpu.pooling.rows import Rows
from tilewright.cpu.pooling.runs import Runs
from tilewright.cpu.pooling.sites import CHANNEL, Box
from tilewright.cpu.pooling.stage import Stage
from tilewright.language.kernel import Kernel
from tilewright.language.values import Int, Value, minimum

Walk: TypeAlias = Pixels | Rows | Runs


class Cut(NamedTuple):
    """An axis of the result, cut into pieces. The piece advances every `period` tasks."""

    size: Int
    length: Int
    pieces: Int
    period: Int


def pool_box(
    k: Kernel,
    task: Value,
    cuts: tuple[Cut, ...],
    walks: tuple[Walk, ...],
    chain: tuple[Stage, ...],
    lead: Int | None,
) -> None:
    """Each stage computes, into the thread's scratch, just the box that the next one reads.

    Prefetches run `lead` channels ahead, or else in the box of the next task.
    """
    k.hoist_invariants()
    tile = max(walk.channels for walk in walks)
    boxes = _boxes(task, cuts, tile, chain)
    if lead is None:
        pairs = zip(boxes, _boxes(task + 1, cuts, tile, chain), strict=True)
        boxes = [box._replace(ahead=tuple(map(sub, to.starts, box.starts))) for box, to in pairs]
    else:
        boxes = [box._replace(ahead=(0, lead)) for box in boxes]
    for walk, stage, sources, targets in zip(walks, chain, boxes, boxes[1:], strict=False):
        walk.emit(k, stage, targets, sources)


def _boxes(task: Value, cuts: Sequence[Cut], tile: int, chain: Sequence[Stage]) -> list[Box]:
    """What each stage of a task reads, then what the last one writes."""
    starts = [task // cut.period % cut.pieces * cut.length for cut in cuts]
    stops = [minimum(start + cut.length, cut.size) for start, cut in zip(starts, cuts, strict=True)]
    # A last piece of less than a tile of channels redoes some of its neighbour's, to the same bits.
    starts[CHANNEL] = minimum(starts[CHANNEL], stops[CHANNEL] - tile)
    boxes = [Box(tuple(starts), tuple(stops))]
    for stage in reversed(chain):
        boxes.insert(0, stage.reach(boxes[0]))
    return boxes
