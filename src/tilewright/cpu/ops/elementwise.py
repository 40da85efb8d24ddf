"""Post-ops on their own, their gradient, and changes of memory order, of type and of scale.

A task walks one box in the order of the result. An input whose vectors lie along another axis is
transposed in registers, a square at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple, TypeAlias

from tilewright.cpu.blocks.short_rows import ShortRows
from tilewright.cpu.blocks.streaming import (
    outgrows_caches,
    stream,
    streaming_cycles,
    streaming_seconds,
)
from tilewright.cpu.blocks.transfer import sweep, transposed_square
from tilewright.cpu.context import Answers, Context
from tilewright.cpu.machine.processor import Machine
from tilewright.cpu.threading.balance import balanced
from tilewright.cpu.threading.program import Program
from tilewright.kernels.axes import GRANULE, Axis, cut_axes, merge_axes
from tilewright.kernels.epilogue import Epilogue, Stage, epilogue_of, operand_strides
from tilewright.kernels.grids import Box, Grid
from tilewright.kernels.views import View
from tilewright.language.arguments import Address, Fixed
from tilewright.language.kernel import Kernel
from tilewright.language.memory import LONGEST_SHUFFLED_STRIDE, Pointer
from tilewright.language.module import DType
from tilewright.language.quantizer import Quantizer
from tilewright.language.values import Int, Value, select
from tilewright.operations.elementwise import Elementwise, ElementwiseBackward
from tilewright.operations.specs import Shape, TensorSpec
from tilewright.runtime.arrays import CACHE_LINE
from tilewright.runtime.plan import Proposal
from tilewright.symbolic.sizes import is_size
from tilewright.symbolic.traces import nominal

_BOX_BYTES = 64 << 10
_AHEAD_BYTES = 6 << 10  # at which each input is prefetched

# The result's vector as it is stored, given a function that reads the same lanes of any input.
_Formula: TypeAlias = Callable[[Callable[[View], Value]], Value]


class _Schedule(NamedTuple):
    """How a task walks its box. Each view's `order` says along which axis it is read."""

    short_row: int | None  # the length of the rows, if several may share a vector
    streams: bool  # whether the result is stored past the caches


class _Scales(NamedTuple):
    """The quantisation of an array, where it varies along an axis."""

    scales: View
    zero_points: View
    rounding: str


def propose(operation: Elementwise | ElementwiseBackward, context: Context) -> Answers:
    specs = {**operation.outputs, **operation.inputs}
    result = next(iter(specs.values()))
    strides = {name: spec.steps for name, spec in specs.items()} | operand_strides(operation)
    strides |= {_scales_of(name): row for name, s in specs.items() if (row := _scale_strides(s))}
    axes = merge_axes(result.shape, list(strides.values()))
    # Two memory orders need long runs in both, and so larger boxes.
    fast = {len(axes) - 1, *map(_fast_axis, zip(*(a.strides for a in axes), strict=True))}
    box_bytes = context.machine.caches.l2 // 4 if len(fast) > 1 else _BOX_BYTES
    grid = cut_axes(nominal(axes), box_bytes // max(s.dtype.itemsize for s in specs.values()))
    granules = [GRANULE if i in fast else 1 for i in range(len(axes))]
    grid = balanced(grid, context.machine, streaming_cycles(operation), granules)
    grid = grid.stretched(tuple(axis.size for axis in axes), [GRANULE])
    columns, lanes = axes[-1].size, context.machine.target.lanes(operation.compute_type)
    if len(axes) > 1 and not is_size(columns) and columns < lanes and grid.steps[-1] == columns:
        schedule = _Schedule(Fixed(columns), streams=False)
    else:
        streams = axes[-1].strides[0] == 1 and outgrows_caches(operation, context.machine)
        schedule = _Schedule(None, streams)
    yield Proposal(
        "map",
        streaming_seconds(operation),
        partial(_build, operation, context.machine, list(strides), axes, grid, schedule),
        {
            "merged shape": grid.sizes,
            "box": grid.steps,
            "rows in a vector": lanes // (schedule.short_row or lanes),
            "past the caches": schedule.streams,
        },
    )


def _scales_of(name: str) -> str:
    return f"scales of {name}"


def _scale_strides(spec: TensorSpec) -> Shape | None:
    if spec.quantization is None or spec.quantization.axis is None:
        return None
    return tuple(int(axis == spec.quantization.axis) for axis in range(spec.ndim))


def _build(
    operation: Elementwise | ElementwiseBackward,
    machine: Machine,
    names: Sequence[str],
    axes: Sequence[Axis],
    grid: Grid,
    schedule: _Schedule,
) -> Program:
    program = Program(operation, machine.target)
    program.in_place = tuple(operation.inputs)
    dtype = operation.compute_type

    def view_of(name: str, table: Address | None = None) -> View:
        base = table or program.array(name)
        strides = [axis.strides[names.index(name)] for axis in axes]
        last = len(axes) - 1
        if schedule.short_row is None:
            fast = last if name == names[0] else _fast_axis(strides)
            order = [*(axis for axis in range(len(axes)) if axis != fast), fast]
            return View.of(base, strides, order)
        view = View.of(base, strides, range(len(axes))).fixing(last - 1)
        if strides[-2] in (schedule.short_row, -schedule.short_row):
            return view._replace(strides=(*view.strides[:-2], Fixed(strides[-2]), view.strides[-1]))
        return view

    def scales_of(name: str, spec: TensorSpec) -> _Scales | None:
        if spec.quantization is None or _scales_of(name) not in names:
            return None
        rows = spec.quantization.scales, spec.quantization.zero_points
        scales, zeros = (view_of(_scales_of(name), program.constants(row, dtype)) for row in rows)
        return _Scales(scales, zeros, operation.rounding)

    target, *sources = (view_of(name) for name in (names[0], *operation._arrays))
    epilogue = epilogue_of(operation, view_of)
    if x := scales_of("x", operation.inputs["x"]):
        decoding = Stage("add", (-1.0,), x.zero_points), Stage("multiply", (), x.scales)
        epilogue = Epilogue((*decoding, *epilogue.stages))
    program.step(
        _emit_box,
        grid,
        target,
        tuple(sources),
        epilogue,
        scales_of(names[0], operation.outputs[names[0]]),
        dtype,
        schedule,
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
    box: Box,
    target: View,
    sources: tuple[View, ...],
    epilogue: Epilogue,
    scales: _Scales | None,
    dtype: DType,
    schedule: _Schedule,
) -> None:
    """Compute a box of target = epilogue(x) from one source, or of its gradient from (dy, x)."""
    (origin, extents), (short_row, streams) = box, schedule
    target, epilogue = target.shifted(*origin), epilogue.shifted(*origin)
    inputs = [view.shifted(*origin) for view in sources]

    def compute(read: Callable[[View], Value]) -> Value:
        if len(inputs) == 1:
            result = epilogue.apply(read(inputs[0]), read)
        else:
            result = epilogue.gradient(read(inputs[0]), read(inputs[1]), read)
        if scales is None:
            return target.base.encode(result)
        scale, zero_point = (read(view.shifted(*origin)) for view in scales[:2])
        return Quantizer(scale, zero_point, scales.rounding).encode(result, target.base.dtype)

    if short_row is not None:
        _emit_short_rows(k, dtype, extents, short_row, target, compute)
    elif transposed := [view for view in (*inputs, *epilogue.operands) if view.fast != target.fast]:
        # Any that lie along yet another axis are gathered.
        alike = [view for view in transposed if view.fast == transposed[0].fast]
        _emit_squares(k, dtype, extents, target, alike, compute, streams)
    else:
        _emit_rows(k, dtype, extents, target, compute, streams)
    if streams:
        k.end_streams()


def _reader(
    k: Kernel, dtype: DType, index: Sequence[Int], count: Int, loaded: Mapping[View, Value]
) -> Callable[[View], Value]:
    """A function that gives a view's vector at an index, from `loaded` or else from memory."""

    def read(view: View) -> Value:
        if view in loaded:
            return loaded[view]
        place, stride = view.at(*index), view.strides[-1]
        if isinstance(stride, int) and stride > 0:
            (place + _AHEAD_BYTES // place.dtype.itemsize).prefetch()
        return place.read(dtype, k.lanes(dtype), count, stride)

    return read


def _emit_rows(
    k: Kernel, dtype: DType, extents: Sequence[Int], target: View, compute: _Formula, streams: bool
) -> None:
    lanes = k.lanes(dtype)
    for index, counts in sweep(k, extents, target.order, {target.fast}, lanes, streams=True):
        place, count = target.at(*index), counts[-1]
        value = compute(_reader(k, dtype, index, count, {}))
        if streams:
            stream(k, place, value, count)
        else:
            place.store(value, count, target.strides[-1])


def _emit_squares(
    k: Kernel,
    dtype: DType,
    extents: Sequence[Int],
    target: View,
    transposed: Sequence[View],
    compute: _Formula,
    streams: bool,
) -> None:
    """Compute a box in squares, for inputs whose vectors lie along another axis.

    A square touches more streams than processors follow, so each row prefetches its next line.
    Only whole lines go past the caches, since the rest of a line would follow too late.
    """
    along, across, lanes = target.fast, transposed[0].fast, k.lanes(dtype)
    line = CACHE_LINE // target.base.dtype.itemsize
    # A short row has no later lines, and prefetches those of the same row of a later square.
    is_short = k.integer(extents[along]) <= 4 * line
    lead = select(is_short, k.integer(lanes * target.strides[across]), 2 * line)

    def store(place: Pointer, value: Value, count: Int) -> None:
        is_line = (place.address | count * value.dtype.itemsize) % CACHE_LINE < 1
        for is_streamed in k.cases(is_line) if streams and lanes == line else [False]:
            if is_streamed:
                place.stream(value)
            else:
                (place + lead).prefetch()
                place.store(value, count, target.strides[-1])

    for corner, counts in sweep(k, extents, target.order, {along, across}, lanes, streams=True):
        views = [view.shifted(*corner) for view in transposed]
        squares = [transposed_square(k, view, along, counts, dtype) for view in views]
        for view, lane in product(views, range(lanes)):
            (view.base + (lane * view.strides[along] + line)).prefetch()
        with k.loop(counts[across]) as row:
            index = [*corner[:across], corner[across] + row, *corner[across + 1 :]]
            rows = [(square + row * lanes).load(lanes) for square in squares]
            loaded = dict(zip(transposed, rows, strict=True))
            value = compute(_reader(k, dtype, index, counts[along], loaded))
            store(target.at(*index), value, counts[along])


def _emit_short_rows(
    k: Kernel, dtype: DType, extents: Sequence[Int], columns: int, target: View, compute: _Formula
) -> None:
    def emit_vector(index: Sequence[Int], rows: ShortRows) -> None:
        def read(view: View) -> Value:
            return view.base.decode(rows.load(view.shifted(*index)), dtype)

        rows.store(target.shifted(*index), compute(read))

    lanes = k.lanes(dtype)
    together = lanes // columns
    whole = extents[-2] - extents[-2] % together
    with k.loops(*extents[:-2]) as outer:
        with k.loop(0, whole, together) as row:
            emit_vector([*outer, row], ShortRows(k, lanes, together, columns))
        if together > 1:
            with k.loop(whole, extents[-2]) as row:
                emit_vector([*outer, row], ShortRows(k, lanes, 1, columns))
