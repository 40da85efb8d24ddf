"""The gradient of a max or a min over wide windows, at a cost that their size does not change.

A gather would ask every window over an element whether it won. Here each window adds its dy at its
index instead. A task owns a box of dx and visits the windows in one order, so the bits are the same
for any boxes. Vectors find and check the places, and only the additions go one by one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import ExitStack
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
from tilewright.kernels.reducers import index_type
from tilewright.kernels.views import View, dot
from tilewright.kernels.windows import Windows
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel, nested
from tilewright.language.maths import quotient
from tilewright.language.memory import Pointer
from tilewright.language.module import F64, I64, DType
from tilewright.language.values import Int, Value, maximum, power_of_two, select
from tilewright.operations.pooling import Pool, PoolBackward
from tilewright.operations.pooling.geometry import Axis
from tilewright.runtime.parts import Part
from tilewright.runtime.plan import Proposal
from tilewright.symbolic.traces import is_symbolic, nominal, pinned

_NAME = "scatter"
_LEAST_OVERLAP = 16  # windows over one element; with fewer, a gather of vectors always wins
_SPANS_PER_BOX = 4  # so that a box looks at few windows of its neighbours
_SHORTEST_RUN = 16  # what a span counts as along the vectors, so that boxes share few cache lines
_LEAST_LANES = 4  # fewer gain less than it costs to take them apart
_ADDITION_CYCLES = 8  # for each window, which often waits for the last one's store
_CYCLES_PER_AXIS = 1.5  # to find one coordinate of an index, and to check it


class _Scatter(NamedTuple):
    """Arrays with the axes (batch, channel, *space)."""

    dy: View
    indices: View
    dx: View
    windows: tuple[Windows, ...]
    sizes: tuple[Int, ...]
    counted: tuple[int, ...]  # the axes that an index counts along
    order: tuple[int, ...]  # the axes as the grid has them
    lanes: int  # along the last of them
    index_type: DType  # the narrowest that holds every index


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
    each = _ADDITION_CYCLES + _CYCLES_PER_AXIS * axes
    cycles = math.prod(sample.y_shape) * each + math.prod(sample.x_shape)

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
    strides = {name: geometry.layout.logical(s.steps, 0) for name, s in operation._specs.items()}
    order = sorted(by_stride(strides["dx"], range(len(axes))), key=lambda i: axes[i].size > 1)
    dy, indices, dx = (
        View.of(program.array(name), strides[name], order) for name in ("dy", "indices", "dx")
    )
    tasks, steps = float(rates.wanted_tasks(machine, cycles)), []
    for i in order:
        axis = axes[i]
        least = _SPANS_PER_BOX * max(axis.span - 1, _SHORTEST_RUN * (i == order[-1]))
        steps.append(even_step(axis.size, max(axis.size / tasks, least)))
        tasks = max(1, tasks * steps[-1] / axis.size)
    windows = tuple(windows_of(axis, geometry.padding_mode, is_extreme=True) for axis in axes)
    sizes = tuple(axis.size for axis in axes)
    counted = [i for i in range(SPACE, len(axes)) if sizes[i] > 1 or axes[i].has_window]
    lanes = min(machine.target.lanes(I64), power_of_two(axes[order[-1]].outputs))
    scatter = _Scatter(
        dy,
        indices,
        dx,
        windows,
        sizes,
        tuple(map(Fixed, counted)),
        tuple(map(Fixed, order)),
        Fixed(lanes if lanes >= _LEAST_LANES else 1),
        index_type(math.prod(sizes[SPACE:])),
    )
    program.step(_emit, Grid(tuple(sizes[i] for i in order), tuple(steps)), scatter)
    return program


def _emit(k: Kernel, box: Box, scatter: _Scatter) -> None:
    dy, indices, dx, windows, _, _, (*outer, last), lanes, _ = scatter
    k.hoist_invariants()

    def by_axis(numbers: Sequence[Int]) -> list[Value]:
        return [k.integer(numbers[scatter.order.index(axis)]) for axis in range(len(windows))]

    starts, extents = map(by_axis, box)
    ranges = dict(zip(scatter.order, box.ranges, strict=True))
    with nested(k.loop(*ranges[axis]) for axis in outer) as row:
        for start, count in k.strips(extents[last], lanes):
            zeros = k.constant(0, dx.base.dtype, lanes)
            dx.at(*by_axis([*row, starts[last] + start])).store(zeros, count, dx.strides[last])

    nowhere = k.stack(dx.base.dtype, 1)
    nowhere[0] = 0
    with ExitStack() as loops:
        row = []
        for axis in outer:
            low, high = loops.enter_context(windows[axis].ranges_reading(k, *ranges[axis]))
            row.append(loops.enter_context(k.loop(low, high)))
        low, high = loops.enter_context(windows[last].ranges_reading(k, *ranges[last]))
        for start, count in k.strips(maximum(k.integer(high - low), 0), lanes):
            first = by_axis([*row, low + start])
            index = indices.at(*first).load(lanes, count, indices.strides[last])
            shares = dy.at(*first).read(dx.base.dtype, lanes, count, dy.strides[last])
            window = by_axis([*row, first[last] + k.vector(range(lanes), I64)])
            element, counts = _winners(k, scatter, window, index)
            counts &= k.first_lanes(lanes, count)
            for axis in scatter.counted:
                counts &= (element[axis] - starts[axis]).within(extents[axis])
            places = dx.base.address + dot(element, dx.strides) * dx.base.dtype.itemsize
            places = select(counts, places, nowhere.address)
            for lane in range(lanes):
                Pointer.at(places.lane(lane), dx.base.dtype)[0] += shares.lane(lane)


def _winners(
    k: Kernel, scatter: _Scatter, window: Sequence[Value], index: Value
) -> tuple[list[Value], Value]:
    """The coordinates of the element at each window's index, and whether the window reads it."""
    element, sizes, counted = list(window), scatter.sizes, scatter.counted
    is_read = index.within(math.prod(sizes[axis] for axis in counted))
    index = select(is_read, index, 0)
    for axis in reversed(counted):
        element[axis] = index
        if axis != counted[0]:
            reciprocal = 1 / k.real(sizes[axis], F64)
            index = quotient(index.cast(scatter.index_type), reciprocal).cast(I64)
            element[axis] -= index * sizes[axis]
        is_read &= scatter.windows[axis].reads(k, window[axis], element[axis])
    return element, is_read
