"""Padding and its adjoint.

Along each axis the padded array is a series of runs, each a stretch of the plain array read
forwards, backwards or on the spot. A task owns a box of the result, and moves the blocks that the
runs cut from it while the box is in the cache.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from tilewright.cpu.blocks.transfer import sweep
from tilewright.cpu.context import Answers, Context
from tilewright.cpu.machine.processor import Machine
from tilewright.cpu.threading.program import Program
from tilewright.kernels import padding as repeats
from tilewright.kernels.axes import (
    BYTES_PER_SECOND,
    Axis,
    Boxes,
    box_sides,
    count_boxes,
    merge_axes,
    nests,
)
from tilewright.kernels.views import View
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel
from tilewright.language.module import F32, F64
from tilewright.language.values import Int, Number, Value, ceil_div, maximum, minimum, select
from tilewright.operations.pad import Pad, PadBackward
from tilewright.operations.specs import dense_strides
from tilewright.runtime.plan import Proposal

_LONGEST_CELL = 1024
# Sums of more terms than this run in float64, so that their error does not grow with the widths.
_LONGEST_NARROW_SUM = 48
# Blocks are visited out of order, so each access asks for one about a box further on.
_AHEAD = 4096


class _Line(NamedTuple):
    """One axis. A padded place p copies position p - before, folded into range(size)."""

    size: Int
    padded_size: Int
    before: Int
    period: Int  # 0 where the ends repeat, or else are filled
    mirror: Int  # within a period, a position past the size folds to this minus itself


class _Run(NamedTuple):
    """Padded place `place + i` copies element `element + i * step`, for i below `length`."""

    place: Value
    element: Value
    step: Value
    length: Value


def propose(operation: Pad | PadBackward, context: Context) -> Answers:
    (source,), (target,) = operation.inputs.values(), operation.outputs.values()
    padded = [axis for axis, pair in enumerate(operation.widths) if any(pair)]
    axes = merge_axes(target.shape, [target.steps, source.steps], apart=padded)
    # A short unpadded last axis, such as the channels of a pixel, moves as one cell of a run.
    cell = 1
    if len(axes) > 1 and axes[-1].origin not in padded and axes[-1].size <= _LONGEST_CELL:
        cell = axes[-1].size if nests(*axes[-2:]) else 1
    elements = context.machine.caches.l1 // 2 // target.dtype.itemsize
    sides = box_sides(axes[:-1] if cell > 1 else axes, elements // cell)
    yield Proposal(
        "runs",
        (source.nbytes + target.nbytes) / BYTES_PER_SECOND,
        partial(_build, operation, context.machine, axes, sides),
        {"merged shape": tuple(axis.size for axis in axes), "box": tuple(sides)},
    )


def _build(
    operation: Pad | PadBackward, machine: Machine, axes: Sequence[Axis], sides: Sequence[int]
) -> Program:
    program = Program(operation, machine.target)
    boxed = axes[: len(sides)]
    has_cells = len(boxed) < len(axes)
    cell = axes[-1].size if has_cells else Fixed(1)
    target, source = (
        View.of(program.array(name), [*strides[: len(boxed)], strides[-1]], range(len(boxed) + 1))
        for name, strides in zip(
            (*operation.outputs, *operation.inputs),
            zip(*(axis.strides for axis in axes), strict=True),
            strict=True,
        )
    )
    if source.base.dtype == target.base.dtype:  # a scale stays too, so elements move as they are
        source = source._replace(base=source.base.quantized(None))
    lines = tuple(_line(operation, axis) for axis in boxed)
    boxes = Boxes(tuple(axis.size for axis in boxed), tuple(sides))
    is_forward, value = isinstance(operation, Pad), getattr(operation, "value", 0.0)
    action = "fill" if operation.mode == "zeros" else "copy" if is_forward else "collect"
    sums, tasks = None, count_boxes(boxed, sides)
    if action == "collect":
        is_long = math.prod(map(_most_copies, lines)) > _LONGEST_NARROW_SUM
        if (dtype := F64 if is_long else operation.compute_type) != target.base.dtype:
            order, shape = range(len(sides) + 1), (*sides, int(cell))
            scratch = program.local(dtype, math.prod(shape))
            sums = View.of(scratch, dense_strides(shape, order), order)
    program.numbered_step(_emit_box, tasks, boxes, lines, cell, source, target, sums, action, value)
    return program


def _most_copies(line: _Line) -> int:
    """A bound on the padded places that copy any one element."""
    size, padded_size, before, period, _ = line
    if period:
        is_plain = (padded_size, before % period) == (size, 0)
        copies = 1 if is_plain else 2 * ceil_div(padded_size, period)
    else:
        copies = 1 + maximum(before, 0) + maximum(padded_size - size - before, 0)
    assert isinstance(copies, int)
    return copies


def _line(operation: Pad | PadBackward, axis: Axis) -> _Line:
    before, after = operation.widths[axis.origin] if axis.origin >= 0 else (0, 0)
    if isinstance(operation, Pad):
        size, padded_size = axis.size - before - after, axis.size
    elif operation.mode == "zeros":  # the adjoint pads by the opposite widths
        size, padded_size, before = axis.size + before + after, axis.size, -before
    else:
        size, padded_size = axis.size, axis.size + before + after
    if period := repeats.period(size, operation.mode):
        before = before % period - period  # so that no position is negative
    return _Line(size, padded_size, before, period, repeats.mirror(size, operation.mode))


def _emit_box(
    k: Kernel,
    task: Value,
    boxes: Boxes,
    lines: tuple[_Line, ...],
    cell: Int,
    source: View,
    target: View,
    sums: View | None,
    action: str,
    value: Number,
) -> None:
    """The views have a last axis for the elements of a cell, which the boxes and lines lack.

    A gradient is collected in the target, or else in `sums`, which holds the box in a wider type.
    """
    origin, extents = boxes.locate(task)
    spans = [(start, start + extent) for start, extent in zip(origin, extents, strict=True)]
    whole_cells, result = [*extents[:-1], 1, extents[-1] * cell], target.shifted(*origin)
    if sums is not None:
        target = sums.shifted(*(-start for start in origin))
    if action == "collect":
        _move(k, whole_cells, k.zeros(target.base.dtype), sums or result)

    for runs in _blocks(k, lines, spans, _runs_from if action == "collect" else _runs_into):
        plain = _along(runs, target if action == "collect" else source)
        padded = (source if action == "collect" else target).shifted(*(run.place for run in runs))
        if action == "fill":
            assert isinstance(value, Value)
            filler = target.base.encode(value.cast(F32) if target.base.quantizer else value)
            _emit_filled_block(k, runs, cell, plain, padded, filler)
        else:
            _emit_block(k, runs, cell, plain, padded, is_adjoint=action == "collect")
    if sums is not None:
        _move(k, whole_cells, sums, result)


def _run_at(k: Kernel, line: _Line, place: Value) -> _Run:
    """The run from a place to its natural end."""
    position = place - line.before
    is_periodic = k.integer(line.period) > 0
    phase = select(is_periodic, maximum(position, 0) % maximum(line.period, 1), position)
    is_before, is_past = phase < 0, phase >= line.size
    is_mirrored = is_past & is_periodic
    element = minimum(maximum(phase, 0), line.size - 1)
    step = select(is_before | is_past, 0, k.integer(1))
    end = select(is_past, line.padded_size - line.before, select(is_before, 0, line.size))
    return _Run(
        place,
        select(is_mirrored, line.mirror - phase, element),
        select(is_mirrored, -1, step),
        select(is_mirrored, line.period, end) - phase,
    )


def _runs_into(k: Kernel, line: _Line, start: Int, stop: Int) -> Iterator[_Run]:
    """A run-time loop over the runs that cover a range of padded places."""
    place = k.variable(start)
    with k.repeat_while(lambda: place.value < stop):
        run = _run_at(k, line, place.value)
        run = run._replace(length=minimum(run.length, stop - run.place))
        yield run
        place.value = run.place + run.length


def _runs_from(k: Kernel, line: _Line, start: Int, stop: Int) -> Iterator[_Run]:
    """A run-time loop over the parts of all runs that copy a range of elements."""
    for place, element, step, length in _runs_into(k, line, 0, line.padded_size):
        first = maximum(select(step < 0, element - stop + 1, start - element), 0)
        end = minimum(select(step < 0, element - start + 1, stop - element), length)
        is_inside = (element >= start) & (element < stop)
        end = select(step.equals(0), select(is_inside, length, 0), end)
        with k.when(first < end):
            yield _Run(place + first, element + first * step, step, end - first)


def _blocks(
    k: Kernel,
    lines: Sequence[_Line],
    spans: Sequence[tuple[Int, Int]],
    runs: Callable[[Kernel, _Line, Int, Int], Iterator[_Run]],
) -> Iterator[list[_Run]]:
    """Nested loops over each choice of one run for each axis."""
    if not lines:
        yield []
        return
    for run in runs(k, lines[0], *spans[0]):
        for inner in _blocks(k, lines[1:], spans[1:], runs):
            yield [run, *inner]


def _along(runs: Sequence[_Run], plain: View) -> View:
    """The plain array as a block of runs sees it."""
    strides = [run.step * stride for run, stride in zip(runs, plain.strides, strict=False)]
    moved = plain.shifted(*(run.element for run in runs))
    return moved._replace(strides=(*strides, plain.strides[-1]))


def _joined(runs: Sequence[_Run], cell: Int) -> list[Int]:
    """The extents of a block whose last run goes forwards, so that its cells form one stretch."""
    return [*(run.length for run in runs[:-1]), 1, runs[-1].length * cell]


def _emit_filled_block(
    k: Kernel, runs: Sequence[_Run], cell: Int, plain: View, padded: View, value: Value
) -> None:
    is_outside = runs[0].step.equals(0)
    for run in runs[1:]:
        is_outside |= run.step.equals(0)
    for is_filled in k.cases(is_outside):
        _move(k, _joined(runs, cell), value if is_filled else plain, padded)


def _emit_block(
    k: Kernel, runs: Sequence[_Run], cell: Int, plain: View, padded: View, is_adjoint: bool
) -> None:
    source, target = (padded, plain) if is_adjoint else (plain, padded)
    for is_forwards in k.cases(runs[-1].step > 0):
        extents = _joined(runs, cell) if is_forwards else [*(run.length for run in runs), cell]
        _move(k, extents, source, target, accumulate=is_adjoint)


def _move(
    k: Kernel, extents: Sequence[Int], source: View | Value, target: View, accumulate: bool = False
) -> None:
    lanes = k.lanes(target.base.dtype) if isinstance(extents[-1], Value) else 1
    for index, counts in sweep(k, extents, target.order, {target.fast}, lanes, streams=True):
        (target.at(*index) + _AHEAD).prefetch(2)
        if isinstance(source, View):
            (source.at(*index) + _AHEAD).prefetch(2)
            value = source.at(*index).read(target.base.dtype, lanes, counts[-1], source.strides[-1])
        else:
            value = source.broadcast(lanes)
        if accumulate:
            value += target.at(*index).load(lanes, counts[-1], target.strides[-1])
        target.at(*index).store(value, counts[-1], target.strides[-1])
