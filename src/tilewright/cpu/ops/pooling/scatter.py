"""The gradient of a max or a min over wide windows, at a cost that their size does not change.

A gather would ask every window over an element whether it won. Here each window adds its dy at its
index instead. A task owns a box of dx and visits the windows in one order, so the bits are the same
for any boxes.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from tilewright.cpu.composite import compose
from tilewright.cpu.context import Answers, Context
from tilewright.cpu.machine import rates
from tilewright.cpu.machine.processor import Machine
from tilewright.cpu.ops import widening
from tilewright.cpu.ops.pooling.cursors import SPACE
from tilewright.cpu.threading.program import Program
from tilewright.kernels.axes import by_stride
from tilewright.kernels.grids import Box, Grid, even_step
from tilewright.kernels.pooling import windows_of
from tilewright.kernels.views import View
from tilewright.kernels.windows import Windows
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel, nested
from tilewright.language.values import Int, Value
from tilewright.operations.pooling import Pool, PoolBackward
from tilewright.operations.pooling.geometry import Axis
from tilewright.runtime.parts import Part
from tilewright.runtime.plan import Proposal
from tilewright.symbolic.traces import is_symbolic, nominal, pinned

_NAME = "scatter"
_LEAST_OVERLAP = 16  # windows over one element; with fewer, a gather of vectors always wins
_SPANS_PER_BOX = 4  # so that a box looks at few windows of its neighbours
_CYCLES_PER_AXIS = 6  # to find one coordinate of an index, and to check it


class _Scatter(NamedTuple):
    """Arrays with the axes (batch, channel, *space)."""

    dy: View
    indices: View
    dx: View
    windows: tuple[Windows, ...]
    sizes: tuple[Int, ...]
    counted: tuple[int, ...]  # the axes that an index counts along
    order: tuple[int, ...]  # the axes as the grid has them


def propose(operation: PoolBackward, context: Context) -> Answers:
    geometry, sample = operation.geometry, nominal(operation.geometry)
    overlap = math.prod(axis.taps / axis.stride for axis in sample.axes)
    if not geometry.is_extreme or geometry.is_fitted or overlap < _LEAST_OVERLAP:
        return ()
    if operation.outputs["dx"].dtype != operation.compute_type:  # it would round each sum
        return [each for each in widening.propose(operation, context) if _NAME in each.name]
    if "indices" not in operation.inputs:
        return _after_finding_indices(operation, context)
    axes = sum(axis.size > 1 for axis in sample.axes)
    cycles = math.prod(sample.y_shape) * _CYCLES_PER_AXIS * (1 + axes) + math.prod(sample.x_shape)

    def build() -> Program:
        return _build(pinned(operation), context.machine, cycles)

    return [Proposal(_NAME, rates.seconds(cycles + rates.PLANNING * is_symbolic(operation)), build)]


def _after_finding_indices(operation: PoolBackward, context: Context) -> Answers:
    x, geometry = operation.inputs["x"], operation.geometry
    if x.dtype.kind != "f" and geometry.has_initial:  # the forward call would round that
        return ()
    ignored = ("dy", "indices", "out", "empty")
    options = {key: value for key, value in operation._arguments.items() if key not in ignored}
    forward = Pool(**options, return_indices=True)
    main = Part(operation._replace(x=x.shape, indices=forward.outputs["indices"]), {})
    answers = compose(operation, context, [Part(forward, {}), main], main)
    return [answer for answer in answers if answer.name == _NAME]


def _build(operation: PoolBackward, machine: Machine, cycles: float) -> Program:
    geometry, program = operation.geometry, Program(operation, machine.target)
    axes = [*(Axis(n, n, taps=1) for n in (geometry.batch, geometry.channels)), *geometry.axes]
    dy, indices, dx = (
        View(program.array(name), geometry.layout.logical(operation._specs[name].steps, 0))
        for name in ("dy", "indices", "dx")
    )
    order = by_stride(geometry.layout.logical(operation.outputs["dx"].steps, 0), range(len(axes)))
    tasks, steps = float(rates.wanted_tasks(machine, cycles)), []
    for axis in (axes[i] for i in order):
        steps.append(even_step(axis.size, max(axis.size / tasks, _SPANS_PER_BOX * (axis.span - 1))))
        tasks = max(1, tasks * steps[-1] / axis.size)
    windows = tuple(windows_of(axis, geometry.padding_mode, is_extreme=True) for axis in axes)
    sizes = tuple(axis.size for axis in axes)
    counted = [i for i in range(SPACE, len(axes)) if sizes[i] > 1 or axes[i].has_window]
    scatter = _Scatter(
        dy, indices, dx, windows, sizes, tuple(map(Fixed, counted)), tuple(map(Fixed, order))
    )
    program.step(_emit, Grid(tuple(sizes[i] for i in order), tuple(steps)), scatter)
    return program


def _emit(k: Kernel, box: Box, scatter: _Scatter) -> None:
    dy, indices, dx, windows, sizes, counted, order = scatter
    k.hoist_invariants()

    def by_axis(numbers: Sequence[Int]) -> list[Value]:
        return [k.integer(numbers[order.index(axis)]) for axis in range(len(order))]

    ranges = [(start, start + extent) for start, extent in zip(*box, strict=True)]
    with nested(k.loop(*ends) for ends in ranges) as element:
        dx.at(*by_axis(element))[0] = 0
    starts, extents = map(by_axis, box)
    readers = (windows[axis].outputs_of(*ends) for axis, ends in zip(order, ranges, strict=True))
    with nested(k.loop(*ends) for ends in readers) as numbers:
        window = by_axis(numbers)
        index = indices.at(*window)[0]
        with k.when(index.within(math.prod(sizes[axis] for axis in counted))):
            element, misses = list(window), k.integer(0)
            for axis in reversed(counted):
                if axis == counted[0]:
                    element[axis] = index
                else:
                    element[axis], index = index % sizes[axis], index // sizes[axis]
                is_inside = (element[axis] - starts[axis]).within(extents[axis])
                counts = is_inside & windows[axis].reads(k, window[axis], element[axis])
                misses |= (~counts).cast(misses.dtype)
            with k.when(misses.equals(0)):
                place = dx.at(*element)
                place[0] += dy.at(*window).read(place.dtype, 1)
