"""What all kernels for the gradient of the weights share.

A task sums one block of the weights over one split of the boxes. Boxes and splits follow from
shapes alone and are added in a fixed order, so the bits do not depend on the number of threads.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from tilewright.cpu.convolution import costs
from tilewright.cpu.convolution.axes import Axis
from tilewright.cpu.convolution.boxes import Box, Grid, even_step, round_up
from tilewright.cpu.convolution.problem import Problem
from tilewright.cpu.convolution.weights import Filters
from tilewright.cpu.program import Program
from tilewright.cpu.transfer import clear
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


def target_axes(problem: Problem) -> list[Axis]:
    """The axes along which dy is read."""
    return [Axis.plain(axis.targets) for axis in problem.axes]


def choose_splits(problem: Problem, boxes: int, cycles: float, finish_cycles: float) -> int:
    """As many as cost little beside the work, and leave each split a like number of boxes."""
    result = problem.operation.outputs[problem.weights]
    if result != dense(result):  # parts lie like the result, and are merged as flat arrays
        return 1
    size = result.size * problem.dtype.itemsize
    each = finish_cycles + 2 * size / 20 + costs.LEAST_TASK / 50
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
        return each * costs.rounds(grid.boxes, sharers)

    panels = ceil_div(p.outputs, width)
    widths = {width * ceil_div(panels, parts) for parts in (*_PARTS, panels)}
    widths = {outputs for outputs in widths if outputs * p.lanes <= most_area or outputs == width}
    return min((blocks(o, parts) for o in sorted(widths) for parts in _PARTS), key=finish_time)


def sharers(problem: Problem, cycles: float, splits: int) -> int:
    """How many threads there are for each split."""
    return ceil_div(costs.wanted_tasks(problem.machine, cycles, each=1), splits)


def assemble(
    program: Program,
    problem: Problem,
    method: Method,
    *,
    grid: Grid,
    blocks: Grid,
    splits: int,
    sums_size: int,
    filters: Callable[[Problem, Pointer], Filters],
) -> Program:
    count, result = problem.weight_count, program.array(problem.weights)
    parts = program.shared(problem.dtype, splits * count) if splits > 1 else result
    sums = program.local(problem.dtype, sums_size)
    arguments = (grid, blocks, splits, sums, sums_size, filters(problem, parts), count)
    program.step(_emit_part, splits * blocks.boxes, method, *arguments)
    if splits > 1:
        program.step(_emit_merge, ceil_div(count, _MERGE_STEP), parts, splits, result, count)
    return program


def _emit_part(
    k: Kernel,
    task: Value,
    method: Method,
    grid: Grid,
    blocks: Grid,
    splits: Int,
    sums: Pointer,
    sums_size: Int,
    filters: Filters,
    count: Int,
) -> None:
    split, block = task // blocks.boxes, blocks.box(task % blocks.boxes)
    clear(k, sums, sums_size)
    with k.loop(split * grid.boxes // splits, (split + 1) * grid.boxes // splits) as number:
        following = grid.box(minimum(number + 1, grid.boxes - 1))
        method.accumulate(k, grid.box(number), following, block, sums)
    method.finish(k, block, sums, filters._replace(view=filters.view.moved(split * count)))


def _emit_merge(
    k: Kernel, task: Value, parts: Pointer, splits: Int, result: Pointer, count: Int
) -> None:
    first, lanes = task * _MERGE_STEP, k.lanes(parts.dtype)
    for offset, width in k.strips(minimum(count - first, _MERGE_STEP), lanes):
        total = k.variable(k.zeros(parts.dtype))
        with k.loop(splits) as split:
            total.value += (parts + split * count + first + offset).load(lanes, width)
        (result + first + offset).write(total.value, width)
