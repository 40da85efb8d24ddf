"""What all kernels for the gradient of the weights share.

A task sums one block of the weights over one split of the boxes. Boxes and splits follow from
shapes alone and are added in a fixed order, so the bits do not depend on the number of threads.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from tilewright.cpu.blocks.transfer import clear
from tilewright.cpu.gemm.accuracy import LONGEST_SUM
from tilewright.cpu.gemm.packing import Filters
from tilewright.cpu.machine import rates
from tilewright.cpu.ops.convolution.problem import Problem
from tilewright.cpu.ops.convolution.weights import filters_of
from tilewright.cpu.threading.program import Program
from tilewright.kernels.grids import Box, Grid, even_step, round_up
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.values import Int, Value, ceil_div, minimum
from tilewright.operations.specs import dense

_MOST_SPLITS = 64
_MERGE_STEP = 4096
_PARTS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)  # into which a block's axis may be cut


class Method(Protocol):
    def accumulate(self, k: Kernel, box: Box, following: Box, block: Box, sums: Pointer) -> None:
        """Add one box's share to the sums, which start as zero. `following` may be prefetched."""

    def finish(self, k: Kernel, block: Box, sums: Pointer, filters: Filters) -> None:
        """Write the block of weights."""


class Fallback(Method, Protocol):
    """Sums again what a method that checks its results has failed on."""

    def is_worth_trying(self) -> Value:
        """Whether to run the checked method at all."""

    def failures(self, k: Kernel, block: Box) -> Iterator[tuple[Box, Int]]:
        """Yields each part of the block that has failures, and the size of its sums."""


def choose_splits(problem: Problem, boxes: int, cycles: float, finish_cycles: float) -> int:
    """The most splits that cost little beside the work, and each get a like number of boxes."""
    result = problem.operation.outputs[problem.weights]
    if result != dense(result):  # parts lie like the result, and are merged as flat arrays
        return 1
    size = result.size * problem.dtype.itemsize
    each = finish_cycles + 2 * size / rates.L3_BYTES + rates.LEAST_TASK / 50
    most = min(
        _MOST_SPLITS,
        boxes,
        1 + 0.02 * cycles / each,
        problem.machine.caches.l3 / 4 / size,
    )
    splits = 1 << max(0, int(most).bit_length() - 1)
    while splits > 2 and ceil_div(boxes, splits) * splits > 1.25 * boxes:
        splits //= 2
    return splits


def choose_blocks(
    problem: Problem, width: int, most_area: float, rereads: tuple[float, float], sharers: int
) -> Grid:
    """Blocks [group, output, input] of at most `most_area` weights, which finish soonest.

    Reading an input's x costs as much as multiplying it by rereads[0] outputs, and reading an
    output's dy as much as rereads[1] inputs. `sharers` threads work on each split.
    """
    p = problem

    def blocks(outputs: int, parts: int) -> Grid:
        inputs = even_step(p.inputs, min(most_area / outputs, ceil_div(p.inputs, parts)), p.lanes)
        return Grid((p.groups, p.outputs, p.inputs), (1, outputs, inputs))

    def finish_time(grid: Grid) -> float:
        _, outputs, inputs = grid.steps
        outputs = min(outputs, round_up(p.outputs, p.lanes))
        each = outputs * inputs + rereads[0] * inputs + rereads[1] * outputs
        return each * rates.rounds(grid.boxes, sharers)

    panels = ceil_div(p.outputs, width)
    widths = {width * ceil_div(panels, parts) for parts in (*_PARTS, panels)}
    widths = {outputs for outputs in widths if outputs * p.lanes <= most_area or outputs == width}
    return min((blocks(o, parts) for o in sorted(widths) for parts in _PARTS), key=finish_time)


def sharers(problem: Problem, cycles: float, splits: int) -> int:
    """The number of threads for each split."""
    return ceil_div(rates.wanted_tasks(problem.machine, cycles, each=1), splits)


def assemble(
    program: Program,
    problem: Problem,
    method: Method,
    *,
    grid: Grid,
    blocks: Grid,
    splits: int,
    sums_size: int,
    additions: int = 1,
    fallback: Fallback | None = None,
) -> Program:
    """Add the steps that sum and merge. One box adds to each sum at most `additions` times."""
    count, result = problem.weight_count, program.array(problem.weights)
    parts = program.shared(problem.dtype, splits * count) if splits > 1 else result
    stretch = max(1, LONGEST_SUM // 2 // additions)
    task = _Task(
        grid=grid,
        splits=splits,
        sums=program.local(problem.dtype, sums_size),
        totals=program.local(problem.dtype, sums_size) if grid.boxes > splits * stretch else None,
        stretch=stretch,
        filters=filters_of(problem, parts),
        part_size=count,
    )
    program.step(_emit_part, Grid.each(splits).times(blocks), task, method, sums_size, fallback)
    if splits > 1:
        program.step(_emit_merge, Grid((count,), (_MERGE_STEP,)), parts, splits, result, count)
    return program


class _Task(NamedTuple):
    grid: Grid
    splits: Int
    sums: Pointer
    totals: Pointer | None  # for a split so long that its sums must start afresh now and then
    stretch: Int  # the boxes after which they do
    filters: Filters  # where the first split writes
    part_size: Int

    def run(self, k: Kernel, split: Int, block: Box, method: Method, size: Int) -> None:
        boxes = self.grid.boxes
        first, stop = split * boxes // self.splits, (split + 1) * boxes // self.splits
        clear(k, self.sums, size)
        if self.totals:
            clear(k, self.totals, size)
        with k.loop(first, stop) as box:
            following = self.grid.box(minimum(box + 1, boxes - 1))
            method.accumulate(k, self.grid.box(box), following, block, self.sums)
            if self.totals:
                with k.when(((stop - 1 - box) % self.stretch).equals(0)):
                    _drain(k, self.sums, self.totals, size)
        part = self.filters._replace(view=self.filters.view.moved(split * self.part_size))
        method.finish(k, block, self.totals or self.sums, part)


def _drain(k: Kernel, sums: Pointer, totals: Pointer, size: Int) -> None:
    """Add the sums to the totals, and start them again from zero."""
    zeros = k.zeros(sums.dtype)
    with k.loop(0, size, zeros.lanes) as i:
        (totals + i).store((totals + i).load(zeros.lanes) + (sums + i).load(zeros.lanes))
        (sums + i).store(zeros)


def _emit_part(
    k: Kernel, box: Box, task: _Task, method: Method, size: Int, fallback: Fallback | None
) -> None:
    ((split,), _), block = box.split(1)
    with k.when(fallback is None or fallback.is_worth_trying()):
        task.run(k, split, block, method, size)
    if fallback:
        for part, part_size in fallback.failures(k, block):
            task.run(k, split, part, fallback, part_size)


def _emit_merge(
    k: Kernel, box: Box, parts: Pointer, splits: Int, result: Pointer, count: Int
) -> None:
    ((first,), (length,)), lanes = box, k.lanes(parts.dtype)
    for offset, width in k.strips(length, lanes):
        total = k.variable(k.zeros(parts.dtype))
        with k.loop(splits) as split:
            total.value += (parts + split * count + first + offset).load(lanes, width)
        (result + first + offset).write(total.value, width)
