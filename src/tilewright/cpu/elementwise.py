"""Post-ops on their own, their gradient, and changes of memory order.

A task walks one box in the order of the result. An input whose vectors lie along another axis is
first transposed into the thread's scratch, which stays in the cache.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import count

from tilewright.cpu.boxes import BYTES_PER_SECOND, Axis, Boxes, box_sides, count_boxes, merge_axes
from tilewright.cpu.context import Answers, Context
from tilewright.cpu.epilogue import Epilogue, epilogue_of, operand_strides
from tilewright.cpu.machine import Machine
from tilewright.cpu.program import Program
from tilewright.cpu.short_rows import ShortRows
from tilewright.cpu.transfer import sweep, transfer
from tilewright.cpu.views import View
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel
from tilewright.language.memory import LONGEST_SHUFFLED_STRIDE
from tilewright.language.values import Int, Value
from tilewright.operations.elementwise import Elementwise, ElementwiseBackward
from tilewright.operations.specs import dense_strides
from tilewright.runtime.plan import Proposal

_BOX_BYTES = 64 << 10


def propose(operation: Elementwise | ElementwiseBackward, context: Context) -> Answers:
    specs = {**operation.outputs, **operation.inputs}
    result = next(iter(specs.values()))
    strides = {name: spec.steps for name, spec in specs.items()} | operand_strides(operation)
    axes = merge_axes(result.shape, list(strides.values()))
    sides = box_sides(axes, _BOX_BYTES // result.dtype.itemsize)
    yield Proposal(
        "map",
        sum(spec.nbytes for spec in specs.values()) / BYTES_PER_SECOND,
        partial(_build, operation, context.machine, list(strides), axes, sides),
        {"merged shape": tuple(axis.size for axis in axes), "box": tuple(sides)},
    )


def _build(
    operation: Elementwise | ElementwiseBackward,
    machine: Machine,
    names: Sequence[str],
    axes: Sequence[Axis],
    sides: Sequence[int],
) -> Program:
    program = Program(operation, machine.target)
    program.in_place = tuple(operation.inputs)
    dtype, columns = operation.inputs["x"].dtype, axes[-1].size
    has_short_rows = len(axes) > 1 and sides[-1] == columns < machine.target.lanes(dtype)

    def view_of(name: str) -> View:
        strides = [axis.strides[names.index(name)] for axis in axes]
        last = len(axes) - 1
        if not has_short_rows:
            fast = last if name == names[0] else _fast_axis(strides)
            order = [*(axis for axis in range(len(axes)) if axis != fast), fast]
            return View.of(program.array(name), strides, order)
        view = View.of(program.array(name), strides, range(len(axes))).fixing(last - 1)
        if strides[-2] == columns:
            return view._replace(strides=(*view.strides[:-2], Fixed(columns), view.strides[-1]))
        return view

    target, *sources = (view_of(name) for name in (names[0], *operation._arrays))
    epilogue = epilogue_of(operation, view_of)
    crossed = sum(view.fast != target.fast for view in (*sources, *epilogue.operands))
    buffer = program.local(dtype, crossed * math.prod(sides))
    program.step(
        _emit_box,
        count_boxes(axes, sides),
        Boxes(tuple(axis.size for axis in axes), tuple(sides)),
        target,
        tuple(sources),
        epilogue,
        View.of(buffer, dense_strides(sides, target.order), target.order),
        Fixed(columns) if has_short_rows else None,
    )
    return program


def _fast_axis(strides: Sequence[int]) -> int:
    """The last axis, unless reading along it takes gathers that a transposition would avoid."""
    last = len(strides) - 1
    if abs(strides[last]) <= LONGEST_SHUFFLED_STRIDE:
        return last
    near = [axis for axis, stride in enumerate(strides) if 0 < stride <= LONGEST_SHUFFLED_STRIDE]
    return min(near, key=strides.__getitem__, default=last)


def _emit_box(
    k: Kernel,
    task: Value,
    boxes: Boxes,
    target: View,
    sources: tuple[View, ...],
    epilogue: Epilogue,
    buffers: View,
    short_columns: int | None,
) -> None:
    """With one source, target = epilogue(x). With (dy, x), it is the gradient of that."""
    origin, extents = boxes.locate(task)
    target, used_buffers = target.shifted(*origin), count()

    def in_box(view: View) -> View:
        if view.fast == target.fast:
            return view.shifted(*origin)
        buffer = buffers.shifted(next(used_buffers) * boxes.sides[0])
        transfer(k, extents, view.shifted(*origin), buffer, order=view.order)
        return buffer

    inputs, epilogue = [in_box(view) for view in sources], epilogue.with_operands(in_box)

    def compute(read: Callable[[View], Value]) -> Value:
        if len(inputs) == 1:
            return epilogue.apply(read(inputs[0]), read)
        return epilogue.gradient(read(inputs[0]), read(inputs[1]), read)

    if short_columns is None:
        _emit_strips(k, extents, target, compute)
    else:
        _emit_short_rows(k, extents, short_columns, target, compute)


_Formula = Callable[[Callable[[View], Value]], Value]


def _emit_strips(k: Kernel, extents: Sequence[Int], target: View, compute: _Formula) -> None:
    lanes = k.lanes(target.base.dtype)

    def emit_vector(index: Sequence[Int], size: Int) -> None:
        value = compute(lambda view: view.at(*index).load(lanes, size, view.strides[-1]))
        target.at(*index).store(value, size, target.strides[-1])

    for index, counts in sweep(k, extents, target.order, {target.fast}, lanes):
        emit_vector(index, counts[-1])


def _emit_short_rows(
    k: Kernel, extents: Sequence[Int], columns: int, target: View, compute: _Formula
) -> None:
    def emit_vector(index: Sequence[Int], rows: ShortRows) -> None:
        rows.store(target.shifted(*index), compute(lambda view: rows.load(view.shifted(*index))))

    together = k.lanes(target.base.dtype) // columns
    whole = extents[-2] - extents[-2] % together
    with k.loops(*extents[:-2]) as outer:
        with k.loop(0, whole, together) as row:
            emit_vector([*outer, row], ShortRows(k, together, columns))
        if together > 1:
            with k.loop(whole, extents[-2]) as row:
                emit_vector([*outer, row], ShortRows(k, 1, columns))
