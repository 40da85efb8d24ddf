"""Resampling along one axis. A task fills one box of the result, in the result's order."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from tilewright.cpu.blocks.streaming import streaming_seconds
from tilewright.cpu.blocks.transfer import sweep
from tilewright.cpu.context import Answers, Context
from tilewright.cpu.threading.program import Program
from tilewright.kernels.axes import Axis, cut_axes, merge_axes
from tilewright.kernels.grids import Box, Grid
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
    """For each output along the resampled axis, the source's indices and their weights."""

    indices: Pointer  # [tap, output], like the weights
    weights: Pointer
    entries: Int  # in either table
    outputs: Int
    last_index: Int
    stride: Int  # of the source, from one index to the next


def propose(operation: Resample, context: Context) -> Answers:
    x, y = operation.inputs["x"], operation.outputs["y"]
    axes = merge_axes(y.shape, [y.steps, x.steps], apart=[operation.axis])
    grid = cut_axes(axes, _BOX_BYTES // y.dtype.itemsize)
    yield Proposal(
        "taps",
        streaming_seconds(operation),
        partial(_build, operation, context.machine.target, axes, grid),
        {"merged shape": grid.sizes, "box": grid.steps},
    )


def _build(operation: Resample, target: Target, axes: Sequence[Axis], grid: Grid) -> Program:
    program = Program(operation, target)
    x, table = operation.inputs["x"], operation.inputs["indices"]
    resampled, order = [axis.origin for axis in axes].index(operation.axis), range(len(axes))
    source_strides = [0 if i == resampled else axis.strides[1] for i, axis in enumerate(axes)]
    taps = _Taps(
        program.array("indices"),
        program.array("weights"),
        entries=table.size,
        outputs=table.shape[1],
        last_index=x.shape[operation.axis] - 1,
        stride=x.steps[operation.axis],
    )
    program.step(
        _emit_box,
        grid,
        View.of(program.array("x"), source_strides, order),
        View.of(program.array("y"), [axis.strides[0] for axis in axes], order),
        taps,
        Fixed(resampled),
    )
    return program


def _emit_box(k: Kernel, box: Box, source: View, target: View, taps: _Taps, resampled: int) -> None:
    k.hoist_invariants()
    origin, extents = box
    source, target = source.shifted(*origin), target.shifted(*origin)
    # Along the resampled axis itself, each element has taps of its own.
    lanes = 1 if resampled == target.fast else k.lanes(target.base.dtype)

    def read(index: Sequence[Int], count: Int, entry: Int) -> Value:
        picked = minimum(maximum(taps.indices[entry], 0), taps.last_index)
        return (source.at(*index) + picked * taps.stride).load(lanes, count, source.strides[-1])

    for index, counts in sweep(k, extents, target.order, {target.fast}, lanes, streams=True):
        first, count = origin[resampled] + index[resampled], counts[-1]
        total = Variable(read(index, count, first) * taps.weights[first])
        with k.loop(first + taps.outputs, taps.entries, taps.outputs) as entry:
            total.value = fma(read(index, count, entry), taps.weights[entry], total.value)
        target.at(*index).store(total.value, count, target.strides[-1])
