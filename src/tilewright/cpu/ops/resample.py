"""Resampling along one axis. A task fills one box of the result, in the result's order."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from tilewright.cpu.blocks.transfer import sweep
from tilewright.cpu.context import Answers, Context
from tilewright.cpu.threading.program import Program
from tilewright.kernels.axes import (
    BYTES_PER_SECOND,
    Axis,
    Boxes,
    box_sides,
    count_boxes,
    merge_axes,
)
from tilewright.kernels.views import View
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel, Variable
from tilewright.language.memory import Pointer
from tilewright.language.target import Target
from tilewright.language.values import Int, Value, fma, maximum, minimum
from tilewright.operations.resample import Resample
from tilewright.runtime.plan import Proposal

_BOX_BYTES = 64 << 10


class _Taps(NamedTuple):
    indices: Pointer  # [tap, output], like the weights
    weights: Pointer
    cells: Int  # in either table
    outputs: Int
    last_index: Int
    stride: Int  # of the source, from one index to the next


def propose(operation: Resample, context: Context) -> Answers:
    x, y = operation.inputs["x"], operation.outputs["y"]
    axes = merge_axes(y.shape, [y.steps, x.steps], apart=[operation.axis])
    sides = box_sides(axes, _BOX_BYTES // y.dtype.itemsize)
    yield Proposal(
        "taps",
        (x.nbytes + y.nbytes) / BYTES_PER_SECOND,
        partial(_build, operation, context.machine.target, axes, sides),
        {"merged shape": tuple(axis.size for axis in axes), "box": tuple(sides)},
    )


def _build(
    operation: Resample, target: Target, axes: Sequence[Axis], sides: Sequence[int]
) -> Program:
    program, x, table = (
        Program(operation, target),
        operation.inputs["x"],
        operation.inputs["indices"],
    )
    resampled, order = [axis.origin for axis in axes].index(operation.axis), range(len(axes))
    source_strides = [0 if i == resampled else axis.strides[1] for i, axis in enumerate(axes)]
    taps = _Taps(
        program.array("indices"),
        program.array("weights"),
        cells=table.size,
        outputs=table.shape[1],
        last_index=x.shape[operation.axis] - 1,
        stride=x.steps[operation.axis],
    )
    program.numbered_step(
        _emit_box,
        count_boxes(axes, sides),
        Boxes(tuple(axis.size for axis in axes), tuple(sides)),
        View.of(program.array("x"), source_strides, order),
        View.of(program.array("y"), [axis.strides[0] for axis in axes], order),
        taps,
        Fixed(resampled),
    )
    return program


def _emit_box(
    k: Kernel, task: Value, boxes: Boxes, source: View, target: View, taps: _Taps, resampled: int
) -> None:
    k.hoist_invariants()
    origin, extents = boxes.locate(task)
    source, target = source.shifted(*origin), target.shifted(*origin)
    # Along the resampled axis itself, each element has taps of its own.
    lanes = 1 if resampled == target.fast else k.lanes(target.base.dtype)

    def read(index: Sequence[Int], count: Int, cell: Int) -> Value:
        picked = minimum(maximum(taps.indices[cell], 0), taps.last_index)
        return (source.at(*index) + picked * taps.stride).load(lanes, count, source.strides[-1])

    for index, counts in sweep(k, extents, target.order, {target.fast}, lanes, streams=True):
        first, count = origin[resampled] + index[resampled], counts[-1]
        total = Variable(read(index, count, first) * taps.weights[first])
        with k.loop(first + taps.outputs, taps.cells, taps.outputs) as cell:
            total.value = fma(read(index, count, cell), taps.weights[cell], total.value)
        target.at(*index).store(total.value, count, target.strides[-1])
