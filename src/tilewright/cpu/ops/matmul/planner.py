"""Offers the schedules of a matrix product or its gradients, and builds their programs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from math import prod

from tilewright.cpu.context import Context
from tilewright.cpu.gemm.dot_products import DotProduct, pack_words
from tilewright.cpu.gemm.epilogue import plan_result
from tilewright.cpu.gemm.packing import Filters, PanelPacker, pack_panels
from tilewright.cpu.gemm.panels import padded_pitch
from tilewright.cpu.machine import rates
from tilewright.cpu.ops.matmul.factors import Factor, Staging
from tilewright.cpu.ops.matmul.kernel import Product, emit
from tilewright.cpu.ops.matmul.results import Result
from tilewright.cpu.ops.matmul.schedule import Schedule
from tilewright.cpu.threading.program import Program
from tilewright.kernels.contraction import BY_COLUMN, contraction_of
from tilewright.kernels.grids import Grid, round_up
from tilewright.kernels.views import View
from tilewright.language.arguments import Fixed
from tilewright.language.memory import Pointer
from tilewright.language.values import ceil_div
from tilewright.operations.matmul import Matmul, MatrixProduct
from tilewright.operations.post_ops import operands
from tilewright.operations.specs import dense_strides
from tilewright.runtime.plan import Proposal

_ROW, _COLUMN, _DEPTH = range(3)


def propose(operation: MatrixProduct, context: Context) -> Iterator[Proposal]:
    """One proposal for each form of product, in which the other result takes its best."""
    *others, last = (dict(_schedules(operation, context, name)) for name in operation.outputs)
    best = [min(forms.values(), key=lambda schedule: schedule.cycles) for forms in others]
    for name, own in last.items():
        schedules = [*best, own]
        seconds = rates.seconds(sum(schedule.cycles for schedule in schedules))
        details = {f"schedule of {s.contraction.result}": s for s in schedules}
        yield Proposal(name, seconds, partial(_build, schedules), details)


def _schedules(
    operation: MatrixProduct, context: Context, result: str
) -> Iterator[tuple[str, Schedule]]:
    machine, c = context.machine, contraction_of(operation, result)
    is_prepared = False
    if isinstance(operation, Matmul):
        a, b, *_ = (spec.dtype for spec in operation.inputs.values())
        is_prepared = "b" in context.constant
        if product := DotProduct.choose(machine.target, a, b, c.depth[-1], operation.sums):
            yield "dot products", Schedule(operation, machine, c, False, product, True, is_prepared)
        if operation.sums:
            return
    yield "outer products", Schedule(operation, machine, c, False, None, is_prepared, is_prepared)
    yield "inner products", Schedule(operation, machine, c, is_inner=True)
    c = contraction_of(operation, result, transposed=True)
    yield "outer products, transposed", Schedule(operation, machine, c, is_inner=False)
    yield "inner products, transposed", Schedule(operation, machine, c, is_inner=True)


def _build(schedules: Sequence[Schedule]) -> Program:
    operation = schedules[0].operation
    program = Program(operation, schedules[0].machine.target)
    program.in_place = tuple(operands(operation.post_ops))
    for s in schedules:
        c = s.contraction
        product = Product(
            panels=s.panels,
            dtype=s.dtype,
            is_inner=s.is_inner,
            is_ragged=c.columns * s.column_lanes % s.lanes > 0,
            dot_product=s.dot_product,
            left=_left(program, s),
            right=_packed(program, s) if s.is_packed else _right(program, s),
            result=_result(program, s),
            columns=c.columns,
            band=s.band,
            chunks=Grid(c.depth, (*[Fixed(1)] * len(c.depth[:-1]), s.chunk)),
            partial=_partial_sums(program, s) if s.is_chunked else None,
        )
        program.step(emit, s.grid, product)
    return program


def _factor(s: Schedule, base: Pointer, name: str, line: int) -> Factor:
    """An array that is read where it lies."""
    steps, fast = s.contraction.steps(name), s.fast_axis(name, line, _DEPTH)
    block = View.of(base, (steps[line], steps[_DEPTH]), (0, 1) if fast == _DEPTH else (1, 0))
    return Factor(View(base, s.contraction.strides[name]), block, None, True, None)


def _staged(factor: Factor, staging: Staging) -> Factor:
    return factor._replace(staging=staging, is_array=False)


def _ahead(s: Schedule, factor: Factor) -> int:
    """Staging prefetches this many elements in front: a vector's worth of its runs."""
    stride = factor.block.strides[factor.block.order[0]]
    assert isinstance(stride, int)
    return stride * s.lanes


def _by_lines(program: Program, s: Schedule, factor: Factor, lines: int) -> Staging:
    """A copy in which each line lies along the depth."""
    dtype = s.dot_product.element if s.dot_product else s.dtype
    pitch = padded_pitch(round_up(s.chunk, s.word), dtype)
    size = round_up(lines * pitch, s.machine.target.lanes(dtype))
    copy = View.of(program.local(dtype, size), (pitch, 1), (0, 1))
    is_cleared = s.dot_product and s.contraction.depth[-1] % s.word
    return Staging(copy, copy, None, size if is_cleared else None, _ahead(s, factor))


def _left(program: Program, s: Schedule) -> Factor:
    name = s.contraction.left
    base = program.array(name)
    factor = _factor(s, base.quantized(None) if s.dot_product else base, name, _ROW)
    if s.left == "in place":
        return factor
    if s.word > 1 or factor.block.fast == 1:
        return _staged(factor, _by_lines(program, s, factor, s.band))
    pitch = padded_pitch(s.band, s.dtype)
    copy = View.of(program.local(s.dtype, s.chunk * pitch), (1, pitch), (1, 0))
    return _staged(factor, Staging(copy, copy, None, None, _ahead(s, factor)))


def _right(program: Program, s: Schedule) -> Factor:
    name, columns, width = s.contraction.right, s.grid.steps[-1], s.panels.width
    factor = _factor(s, program.array(name), name, _COLUMN)
    if s.is_chunked and not s.is_inner:
        factor = factor._replace(chunk=s.chunk)
    if s.right == "in place":
        return factor
    if s.is_inner:
        return _staged(factor, _by_lines(program, s, factor, columns))
    base = program.local(s.dtype, round_up(columns, width) * s.chunk)
    copy, opened = View.of(base, (1, width), (1, 0)), View(base, (s.chunk, Fixed(width)))
    return _staged(factor, Staging(copy, opened, Fixed(width), None, _ahead(s, factor)))


def _packed(program: Program, s: Schedule) -> Factor:
    """B as [*batch, panel, depth, column], once for each matrix that differs."""
    c, product, width = s.contraction, s.dot_product, s.panels.width
    (depth,), (*along_batch, _, along_columns, along_depth) = c.depth, c.strides[c.right]
    batch = [size if stride else 1 for size, stride in zip(c.batch, along_batch, strict=True)]
    strides = (0, 0, 0, along_depth, along_columns, *along_batch)
    filters = Filters.of(program.array(c.right), (1, 1, 1), (depth, c.columns), strides)
    packer = PanelPacker.of(filters, (*batch, c.columns, depth), width, s.lanes, s.dtype)
    if product:
        base = pack_words(program, c.right, packer, product, s.operation.sums)
    else:
        base = pack_panels(program, c.right, packer, s.dtype)
    rows = product.rows(depth) if product else depth
    shape = (*batch, round_up(c.columns, width), rows)
    *along_batch, _, _ = dense_strides(shape, range(len(shape)))
    along_batch = [stride * (size > 1) for stride, size in zip(along_batch, batch, strict=True)]
    block = View(base, (rows, Fixed(width // s.word)))
    return Factor(View(base, (*along_batch, 0, *block.strides)), block, None, False, None)


def _partial_sums(program: Program, s: Schedule) -> View:
    *_, rows, columns = s.grid.steps
    panels, width = ceil_div(columns, s.panel_columns), s.panels.width
    base = program.local(s.dtype, panels * (rows + 1) * width)
    return View(base, (Fixed(width), (rows + 1) * s.column_lanes))


def _result(program: Program, s: Schedule) -> Result:
    c = s.contraction
    strides = {name: each[: len(c.batch) + 2] for name, each in c.strides.items()}
    base, epilogue = plan_result(program, s.operation, c.result, strides, strides[BY_COLUMN])
    fast = s.fast_axis(c.result, _ROW, _COLUMN) if s.is_buffered else _COLUMN
    axis = len(c.batch) + fast
    along_result = (*strides[c.result][:-1], strides[c.result][-1] or 1)
    target = View(base, along_result, (Fixed(1 - fast), Fixed(fast))).fixing(axis)
    epilogue = epilogue.with_operands(lambda view: view.fixing(axis))
    if not s.is_buffered:
        return Result(target, epilogue, None)

    # A tile may overhang the band by a row, or store a whole vector of rows at its end.
    rows, columns = s.band + (s.lanes if s.is_inner else 1), round_up(s.grid.steps[-1], s.lanes)
    shape = (
        (padded_pitch(rows, s.dtype), columns)
        if s.is_inner
        else (rows, padded_pitch(columns, s.dtype))
    )
    order = (1, 0) if s.is_inner else (0, 1)
    buffer = View.of(program.local(s.dtype, prod(shape)), dense_strides(shape, order), order)
    return Result(target, epilogue, buffer)
