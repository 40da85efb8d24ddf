"""What all kernels for the gradient of the weights share.

A task sums one block of the weights over one split of the boxes. Boxes and splits follow from
shapes alone and are added in a fixed order, so the bits do not depend on the number of threads.

If that makes too few tasks, each box of each block is one. A second step then adds their sums as
the split's task would have, and a third finishes the blocks.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple, Protocol

from tilewright.cpu.blocks.transfer import clear
from tilewright.cpu.gemm.accuracy import LONGEST_SUM
from tilewright.cpu.gemm.packing import Filters
from tilewright.cpu.gemm.panels import Panels
from tilewright.cpu.machine import rates
from tilewright.cpu.ops.convolution.problem import Problem
from tilewright.cpu.ops.convolution.weights import filters_of
from tilewright.cpu.threading.balance import speedup
from tilewright.cpu.threading.program import Program
from tilewright.kernels.grids import Box, Grid, even_step, round_up
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.values import Int, Value, ceil_div, minimum
from tilewright.operations.specs import dense

_MOST_SPLITS = 64
_MERGE_STEP, _MERGED_TERMS = 4096, 1 << 16  # the most sums in a merging task, and their terms
_PARTS = (1, 2, 3, 4, 6, 8, 12, 16, 32, 64)  # into which a block's axis may be cut


class Method(Protocol):
    def accumulate(self, k: Kernel, box: Box, following: Box, block: Box, sums: Pointer) -> None:
        """Add one box's share to the sums, which start as zero. `following` may be prefetched."""

    def finish(self, k: Kernel, block: Box, sums: Pointer, filters: Filters) -> None:
        """Write the block of weights."""


class DataKernel(Protocol):
    def compute(self, k: Kernel, box: Box, block: Box) -> None:
        """Write dx for one box, and for the channels of a block of weights."""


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
    problem: Problem,
    width: int,
    most_area: float,
    rereads: tuple[float, float],
    sharers: int,
    least_inputs: int,
) -> Grid:
    """Blocks [group, output, input] of at most `most_area` weights, which finish soonest.

    Reading an input's x costs as much as multiplying it by rereads[0] outputs, and reading an
    output's dy as much as rereads[1] inputs. `sharers` threads work on each split. A block
    has whole vectors of inputs, unless that leaves some of them idle, and `least_inputs` or more.
    """
    p = problem
    granule = max(p.lanes, least_inputs) if _most_blocks(p, width) >= sharers else least_inputs

    def blocks(outputs: int, parts: int) -> Grid:
        inputs = even_step(p.inputs, min(most_area / outputs, ceil_div(p.inputs, parts)), granule)
        return Grid((p.groups, p.outputs, p.inputs), (1, outputs, inputs))

    def finish_time(grid: Grid) -> float:
        _, outputs, inputs = grid.steps
        outputs = min(outputs, round_up(p.outputs, p.lanes))
        read = inputs if granule == p.lanes else round_up(inputs, p.lanes)
        each = outputs * inputs + rereads[0] * read + rereads[1] * outputs
        return each * rates.rounds(grid.boxes, sharers)

    panels = ceil_div(p.outputs, width)
    widths = {width * ceil_div(panels, parts) for parts in (*_PARTS, panels)}
    widths = {outputs for outputs in widths if outputs * p.lanes <= most_area or outputs == width}
    return min((blocks(o, parts) for o in sorted(widths) for parts in _PARTS), key=finish_time)


def sharers(problem: Problem, cycles: float, splits: int) -> int:
    """The number of threads for each split."""
    return ceil_div(rates.wanted_tasks(problem.machine, cycles, each=1), splits)


def choose_panels(problem: Problem, cycles: float, boxes: int) -> Panels:
    """Narrower panels than usual, if even the smallest blocks would leave threads without a box."""
    p = problem
    is_enough = _most_blocks(p, p.panels.width) >= sharers(p, cycles, boxes)
    return p.panels if is_enough else p.panels.narrowest(p.machine.target, p.outputs)


def _most_blocks(p: Problem, width: int) -> int:
    """The number of blocks of one panel and one vector of inputs."""
    return p.groups * ceil_div(p.outputs, width) * ceil_div(p.inputs, p.lanes)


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
    cycles: float = 0,
    beside: DataKernel | None = None,
) -> Program:
    """Add the steps that sum and merge. One box adds to each sum at most `additions` times.

    The work's `cycles` let boxes be tasks. They are for a method whose box adds just once.
    A kernel `beside` the method gets each box next, while its dy is in the cache.
    """
    method = method if beside is None else _WithData(method, beside)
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
    by_split, by_box = (Grid.each(n).times(blocks) for n in (splits, grid.boxes))
    if _pays_by_box(problem, cycles, by_split, by_box, sums_size):
        pitch = blocks.boxes * sums_size
        boxes = _BoxSums(program.shared(problem.dtype, grid.boxes * pitch), pitch, blocks)
        program.step(_emit_box, by_box, task, method, sums_size, fallback, boxes)
        runs = Grid((splits, pitch), (1, _merge_step(grid.boxes // splits)))
        program.step(_emit_split, runs, task, boxes)
        program.step(_emit_finish, by_split, task, method, sums_size, fallback, boxes)
    else:
        program.step(_emit_part, by_split, task, method, sums_size, fallback)
    if splits > 1:
        runs = Grid((count,), (_merge_step(splits),))
        program.step(_emit_merge, runs, parts, splits, result, count)
    return program


def _pays_by_box(problem: Problem, cycles: float, few: Grid, many: Grid, sums_size: int) -> bool:
    """Whether `many` tasks, whose sums all pass through the last cache, clearly beat `few`."""
    machine, size = problem.machine, many.boxes * sums_size * problem.dtype.itemsize
    by_split = cycles / speedup(few, machine.threads)
    by_box = (cycles + 2 * size / rates.L3_BYTES) / speedup(many, machine.threads)
    return size <= machine.caches.l3 and by_box + rates.LEAST_TASK / 2 < 0.7 * by_split


def _merge_step(terms: int) -> int:
    """The number of sums, of so many terms each, that one task adds up."""
    return min(_MERGE_STEP, round_up(ceil_div(_MERGED_TERMS, terms), 256))


class _WithData(NamedTuple):
    weights: Method
    data: DataKernel

    def accumulate(self, k: Kernel, box: Box, following: Box, block: Box, sums: Pointer) -> None:
        self.weights.accumulate(k, box, following, block, sums)
        self.data.compute(k, box, block)

    def finish(self, k: Kernel, block: Box, sums: Pointer, filters: Filters) -> None:
        self.weights.finish(k, block, sums, filters)


class _BoxSums(NamedTuple):
    """The sums of every box, as [box, block, sum]. A split's total replaces its first box's."""

    base: Pointer
    pitch: Int
    blocks: Grid

    def at(self, box: Int, block: Box, size: Int) -> Pointer:
        return self.base + box * self.pitch + self.blocks.number(block) * size


class _Task(NamedTuple):
    grid: Grid
    splits: Int
    sums: Pointer
    totals: Pointer | None  # for a split so long that its sums must start afresh now and then
    stretch: Int  # the boxes after which they do
    filters: Filters  # where the first split writes
    part_size: Int

    def boxes(self, split: Int) -> tuple[Int, Int]:
        """The number of a split's first box, and that of the next split's."""
        return split * self.grid.boxes // self.splits, (split + 1) * self.grid.boxes // self.splits

    def ends_stretch(self, box: Value, stop: Int) -> Value:
        return ((stop - 1 - box) % self.stretch).equals(0)

    def part(self, split: Int) -> Filters:
        return self.filters._replace(view=self.filters.view.moved(split * self.part_size))

    def run(self, k: Kernel, split: Int, block: Box, method: Method, size: Int) -> None:
        first, stop = self.boxes(split)
        clear(k, self.sums, size)
        if self.totals:
            clear(k, self.totals, size)
        with k.loop(first, stop) as box:
            following = self.grid.box(minimum(box + 1, self.grid.boxes - 1))
            method.accumulate(k, self.grid.box(box), following, block, self.sums)
            if self.totals:
                with k.when(self.ends_stretch(box, stop)):
                    _drain(k, self.sums, self.totals, size)
        method.finish(k, block, self.totals or self.sums, self.part(split))

    def redo(self, k: Kernel, split: Int, block: Box, fallback: Fallback | None) -> None:
        if fallback:
            for part, size in fallback.failures(k, block):
                self.run(k, split, part, fallback, size)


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
    task.redo(k, split, block, fallback)


def _emit_box(
    k: Kernel,
    box: Box,
    task: _Task,
    method: Method,
    size: Int,
    fallback: Fallback | None,
    boxes: _BoxSums,
) -> None:
    ((number,), _), block = box.split(1)
    own, sums = task.grid.box(k.integer(number)), boxes.at(number, block, size)
    clear(k, sums, size)
    with k.when(fallback is None or fallback.is_worth_trying()):
        method.accumulate(k, own, own, block, sums)


def _emit_split(k: Kernel, box: Box, task: _Task, boxes: _BoxSums) -> None:
    (split, start), (_, length) = box
    (first, stop), zeros = task.boxes(split), k.zeros(boxes.base.dtype)
    for offset, width in k.strips(length, zeros.lanes):
        place, total, running = boxes.base + start + offset, k.variable(zeros), k.variable(zeros)
        with k.loop(first, stop) as number:
            running.value += (place + number * boxes.pitch).load(zeros.lanes, width)
            with k.when(task.ends_stretch(number, stop)):
                total.value, running.value = total.value + running.value, zeros
        (place + first * boxes.pitch).store(total.value, width)


def _emit_finish(
    k: Kernel,
    box: Box,
    task: _Task,
    method: Method,
    size: Int,
    fallback: Fallback | None,
    boxes: _BoxSums,
) -> None:
    ((split,), _), block = box.split(1)
    with k.when(fallback is None or fallback.is_worth_trying()):
        method.finish(k, block, boxes.at(task.boxes(split)[0], block, size), task.part(split))
    task.redo(k, split, block, fallback)


def _emit_merge(
    k: Kernel, box: Box, parts: Pointer, splits: Int, result: Pointer, count: Int
) -> None:
    ((first,), (length,)), lanes = box, k.lanes(parts.dtype)
    for offset, width in k.strips(length, lanes):
        total = k.variable(k.zeros(parts.dtype))
        with k.loop(splits) as split:
            total.value += (parts + split * count + first + offset).load(lanes, width)
        (result + first + offset).write(total.value, width)
