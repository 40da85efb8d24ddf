"""Padding and its adjoint.

Along each axis the padded array is a series of runs, each a stretch of the plain array read
forwards, backwards or at one element. A task owns a box of the result, and moves the blocks that
the runs cut from it while the box is in the cache.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from tilewright.cpu.blocks.streaming import streaming_seconds
from tilewright.cpu.blocks.transfer import sweep
from tilewright.cpu.context import Answers, Context
from tilewright.cpu.machine.processor import Machine
from tilewright.cpu.threading.program import Program
from tilewright.kernels import padding as repeats
from tilewright.kernels.axes import Axis, cut_axes, merge_axes, nests
from tilewright.kernels.grids import Box, Grid
from tilewright.kernels.views import View
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel
from tilewright.language.module import F32, F64
from tilewright.language.values import Int, Number, Value, ceil_div, maximum, minimum, select
from tilewright.operations.pad import Pad, PadBackward
from tilewright.operations.specs import dense_strides
from tilewright.runtime.plan import Proposal

_LONGEST_PIXEL = 1024  # elements
# Sums of more terms than this run in float64, so that their error does not grow with the widths.
_LONGEST_NARROW_SUM = 48
# Blocks are visited out of order, so each access prefetches one about a box further on.
_AHEAD = 4096  # elements


class _Padding(NamedTuple):
    """One axis, whose padded place p copies position p - before, folded into range(size)."""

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
    # A short unpadded last axis, such as the channels of an image, moves as one pixel of a run.
    pixel = 1
    if len(axes) > 1 and axes[-1].origin not in padded and axes[-1].size <= _LONGEST_PIXEL:
        pixel = axes[-1].size if nests(*axes[-2:]) else 1
    elements = context.machine.caches.l1 // 2 // target.dtype.itemsize
    grid = cut_axes(axes[:-1] if pixel > 1 else axes, elements // pixel)
    yield Proposal(
        "runs",
        streaming_seconds(operation),
        partial(_build, operation, context.machine, axes, grid),
        {"merged shape": tuple(axis.size for axis in axes), "box": grid.steps},
    )


def _build(
    operation: Pad | PadBackward, machine: Machine, axes: Sequence[Axis], grid: Grid
) -> Program:
    program = Program(operation, machine.target)
    boxed = axes[: len(grid.steps)]
    has_pixels = len(boxed) < len(axes)
    pixel = axes[-1].size if has_pixels else Fixed(1)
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
    paddings = tuple(_padding(operation, axis) for axis in boxed)
    is_forward, value = isinstance(operation, Pad), getattr(operation, "value", 0.0)
    action = "fill" if operation.mode == "zeros" else "copy" if is_forward else "sum"
    if action != "sum":
        program.step(_emit_box, grid, paddings, pixel, source, target, action, value)
        return program
    terms = tuple(_most_terms(each, each is paddings[-1]) for each in paddings)
    dtype = F64 if math.prod(terms) > _LONGEST_NARROW_SUM else operation.compute_type
    sums = None
    if dtype != target.base.dtype:
        order, shape = range(len(grid.steps) + 1), (*grid.steps, int(pixel))
        sums = View.of(program.local(dtype, math.prod(shape)), dense_strides(shape, order), order)
    may_be_narrow = target.base.dtype == operation.compute_type
    arrays = source, target, sums
    program.step(_emit_sums, grid, paddings, pixel, *arrays, terms if may_be_narrow else None)
    return program


def _most_terms(padding: _Padding, is_row: bool) -> int:
    """A bound on the terms that one axis adds to an element. Along a row, each run is one."""
    size, padded_size, before, period, _ = padding
    if period:
        is_plain = (padded_size, before % period) == (size, 0)
        terms = 1 if is_plain else (1 if period == size else 2) * ceil_div(padded_size, period)
    else:
        ends = maximum(before, 0), maximum(padded_size - size - before, 0)
        terms = 1 + sum(minimum(end, 1) if is_row else end for end in ends)
    assert isinstance(terms, int)
    return terms


def _padding(operation: Pad | PadBackward, axis: Axis) -> _Padding:
    before, after = operation.widths[axis.origin] if axis.origin >= 0 else (0, 0)
    if isinstance(operation, Pad):
        size, padded_size = axis.size - before - after, axis.size
    elif operation.mode == "zeros":  # the adjoint pads by the opposite widths
        size, padded_size, before = axis.size + before + after, axis.size, -before
    else:
        size, padded_size = axis.size, axis.size + before + after
    if period := repeats.period(size, operation.mode):
        before = before % period - period  # so that no position is negative
    return _Padding(size, padded_size, before, period, repeats.mirror(size, operation.mode))


def _emit_box(
    k: Kernel,
    box: Box,
    paddings: tuple[_Padding, ...],
    pixel: Int,
    source: View,
    target: View,
    action: str,
    value: Number,
) -> None:
    """The views have a last axis for a pixel's elements, which the box and the paddings lack."""
    for runs in _blocks(k, paddings, box.ranges, _runs_into):
        plain, padded = _along(runs, source), target.shifted(*(run.place for run in runs))
        if action == "fill":
            assert isinstance(value, Value)
            filler = target.base.encode(value.cast(F32) if target.base.quantizer else value)
            _emit_filled_block(k, runs, pixel, plain, padded, filler)
        else:
            _emit_block(k, runs, pixel, plain, padded)


def _emit_sums(
    k: Kernel,
    box: Box,
    paddings: tuple[_Padding, ...],
    pixel: Int,
    source: View,
    target: View,
    sums: View | None,
    terms: tuple[Int, ...] | None,
) -> None:
    """A box of the gradient, summed in the target or else in `sums`, which has a wider type.

    Given the most `terms` along each axis, only a box with long sums takes the wider type.
    """
    (origin, extents), spans = box, box.ranges
    whole_pixels, result = [*extents[:-1], 1, extents[-1] * pixel], target.shifted(*origin)
    cases: Iterable[bool] = [sums is not None]
    if sums is not None and terms is not None:
        count = k.integer(1)
        for (start, stop), padding, most in zip(spans, paddings, terms, strict=True):
            has_copies = (k.integer(start) < 1) | (stop >= padding.size) | (padding.period > 0)
            count *= select(has_copies, k.integer(most), 1)
        cases = k.cases(count > _LONGEST_NARROW_SUM)
    for is_wide in cases:
        totals = sums if sums is not None and is_wide else result
        _move(k, whole_pixels, k.zeros(totals.base.dtype), totals)
        for runs in _blocks(k, paddings, spans, _runs_from):
            plain = _along(runs, totals.shifted(*(-start for start in origin)))
            padded = source.shifted(*(run.place for run in runs))
            for is_one_element in k.cases(runs[-1].step.equals(0)):
                if is_one_element:
                    _add_rows_up(k, runs, pixel, padded, plain)
                else:
                    _emit_block(k, runs, pixel, padded, plain, accumulate=True)
        if is_wide:
            _move(k, whole_pixels, totals, result)


def _run_at(k: Kernel, padding: _Padding, place: Value) -> _Run:
    """The run from a place to its natural end."""
    position = place - padding.before
    is_periodic = k.integer(padding.period) > 0
    phase = select(is_periodic, maximum(position, 0) % maximum(padding.period, 1), position)
    is_before, is_past = phase < 0, phase >= padding.size
    is_mirrored = is_past & is_periodic
    element = minimum(maximum(phase, 0), padding.size - 1)
    step = select(is_before | is_past, 0, k.integer(1))
    end = select(is_past, padding.padded_size - padding.before, select(is_before, 0, padding.size))
    return _Run(
        place,
        select(is_mirrored, padding.mirror - phase, element),
        select(is_mirrored, -1, step),
        select(is_mirrored, padding.period, end) - phase,
    )


def _runs_into(k: Kernel, padding: _Padding, start: Int, stop: Int) -> Iterator[_Run]:
    """A run-time loop over the runs that cover a range of padded places."""
    place = k.variable(start)
    with k.repeat_while(lambda: place.value < stop):
        run = _run_at(k, padding, place.value)
        run = run._replace(length=minimum(run.length, stop - run.place))
        yield run
        place.value = run.place + run.length


def _runs_from(k: Kernel, padding: _Padding, start: Int, stop: Int) -> Iterator[_Run]:
    """A run-time loop over the parts of all runs that copy a range of elements."""
    for place, element, step, length in _runs_into(k, padding, 0, padding.padded_size):
        first = maximum(select(step < 0, element - stop + 1, start - element), 0)
        end = minimum(select(step < 0, element - start + 1, stop - element), length)
        is_inside = (element >= start) & (element < stop)
        end = select(step.equals(0), select(is_inside, length, 0), end)
        with k.when(first < end):
            yield _Run(place + first, element + first * step, step, end - first)


def _blocks(
    k: Kernel,
    paddings: Sequence[_Padding],
    spans: Sequence[tuple[Int, Int]],
    runs: Callable[[Kernel, _Padding, Int, Int], Iterator[_Run]],
) -> Iterator[list[_Run]]:
    """Nested loops over each choice of one run for each axis."""
    if not paddings:
        yield []
        return
    for run in runs(k, paddings[0], *spans[0]):
        for inner in _blocks(k, paddings[1:], spans[1:], runs):
            yield [run, *inner]


def _along(runs: Sequence[_Run], plain: View) -> View:
    """The plain array as a block of runs sees it."""
    strides = [run.step * stride for run, stride in zip(runs, plain.strides, strict=False)]
    moved = plain.shifted(*(run.element for run in runs))
    return moved._replace(strides=(*strides, plain.strides[-1]))


def _joined(runs: Sequence[_Run], pixel: Int) -> list[Int]:
    """The extents of a block whose last run goes forwards, so that its pixels form one stretch."""
    return [*(run.length for run in runs[:-1]), 1, runs[-1].length * pixel]


def _emit_filled_block(
    k: Kernel, runs: Sequence[_Run], pixel: Int, plain: View, padded: View, value: Value
) -> None:
    is_outside = runs[0].step.equals(0)
    for run in runs[1:]:
        is_outside |= run.step.equals(0)
    for is_filled in k.cases(is_outside):
        _move(k, _joined(runs, pixel), value if is_filled else plain, padded)


def _emit_block(
    k: Kernel,
    runs: Sequence[_Run],
    pixel: Int,
    source: View,
    target: View,
    accumulate: bool = False,
) -> None:
    for is_forwards in k.cases(runs[-1].step > 0):
        extents = _joined(runs, pixel) if is_forwards else [*(run.length for run in runs), pixel]
        _move(k, extents, source, target, accumulate)


def _add_rows_up(k: Kernel, runs: Sequence[_Run], pixel: Int, padded: View, plain: View) -> None:
    """Add each row of a block to the one pixel that it repeats, by way of a sum in float64."""
    lanes = k.lanes(F64) if isinstance(pixel, Value) else 1
    with k.loops(*(run.length for run in runs[:-1])) as row:
        for start, count in k.strips(pixel, lanes):
            place, stride = plain.at(*row, 0, start), plain.strides[-1]
            total = k.variable(place.read(F64, lanes, count, stride))
            with k.loop(runs[-1].length) as i:
                total.value += padded.at(*row, i, start).read(F64, lanes, count, padded.strides[-1])
            place.write(total.value, count, stride)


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
