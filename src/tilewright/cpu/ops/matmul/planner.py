"""Offers the schedules of a matrix product or its gradients, and builds their programs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import prod
from operator import attrgetter

from tilewright.cpu.context import Context
from tilewright.cpu.gemm.dot_products import DotProduct, pack_words
from tilewright.cpu.gemm.epilogue import plan_result
from tilewright.cpu.gemm.packing import Filters, PanelPacker, pack_panels
from tilewright.cpu.gemm.pairs.columns import lines_of, pack_scaled
from tilewright.cpu.gemm.pairs.rows import ScaledRows
from tilewright.cpu.gemm.panels import padded_pitch
from tilewright.cpu.gemm.upcoming import Upcoming
from tilewright.cpu.machine import rates
from tilewright.cpu.ops.matmul.factors import Factor, Staging
from tilewright.cpu.ops.matmul.form import COLUMN, DEPTH, ROW, Form
from tilewright.cpu.ops.matmul.kernel import Product, emit
from tilewright.cpu.ops.matmul.results import Result
from tilewright.cpu.ops.matmul.schedule import Schedule, Scheduler
from tilewright.cpu.threading.program import Program
from tilewright.kernels.contraction import BY_COLUMN, contraction_of
from tilewright.kernels.grids import Grid, round_up
from tilewright.kernels.views import View
from tilewright.language.arguments import Fixed
from tilewright.language.memory import Pointer
from tilewright.language.module import F32
from tilewright.operations.matmul import Matmul, MatrixProduct
from tilewright.operations.post_ops import operands
from tilewright.operations.specs import dense_strides
from tilewright.runtime.plan import Declined, Proposal
from tilewright.symbolic.sizes import is_same
from tilewright.symbolic.traces import nominal

# Pairs issue more instructions, and run a fifth slower than estimated while another thread shares
# the core. Below this gain they would lose more then than they win otherwise.
_LEAST_GAIN = 1.14


def propose(operation: MatrixProduct, context: Context) -> Iterator[Proposal | Declined]:
    """One proposal for each form of product, in which the other result takes its best."""
    machine, is_prepared = (
        context.machine,
        isinstance(operation, Matmul) and "b" in context.constant,
    )
    forms = [
        Form(operation, machine, contraction_of(operation, result), is_prepared=is_prepared)
        for result in operation.outputs
    ]
    direct = [{name: Scheduler(f) for name, f in _direct_forms(form)} for form in forms]
    best = [min(each.values(), key=attrgetter("cycles")) for each in direct[:-1]]
    if operation.algorithm != "paired":
        yield from (_proposal(name, [*best, own], "direct") for name, own in direct[-1].items())
    if operation.algorithm != "direct":
        yield _paired(forms, direct)


def _paired(forms: Sequence[Form], direct: Sequence[dict[str, Scheduler]]) -> Proposal | Declined:
    """Unless it is asked for, only a product with b is paired. Gradients are too often sparse."""
    is_forced, parts = forms[0].operation.algorithm == "paired", list[Scheduler]()
    for form, others in zip(forms, direct, strict=True):
        if parts and not is_forced:
            parts.append(min(others.values(), key=attrgetter("cycles")))
        elif reason := _against_pairs(form := replace(form, is_paired=True), is_forced):
            return Declined("paired products", reason, "paired")
        else:
            parts.append(Scheduler(form))
    return _proposal("paired products", parts, "paired")


def _against_pairs(form: Form, is_forced: bool) -> str | None:
    c, least = form.contraction, 2 * form.lanes
    if not (is_forced or form.machine.target.has_spare_adders):
        return "this processor would gain nothing"
    if form.dtype != F32:
        return f"needs sums of float32, got {form.dtype}"
    if len(c.depth) > 1:
        return "sums over axes that do not adjoin"
    depth, columns = nominal((c.depth[0], c.columns))
    if min(depth, columns) < least:
        return f"needs a depth and a width of {least}, got {depth} and {columns}"
    if not is_forced and (c.right != "b" or Scheduler(form).gain_of_pairs < _LEAST_GAIN):
        return "would gain too little"
    return None


def _proposal(name: str, parts: Sequence[Scheduler], algorithm: str) -> Proposal:
    seconds = rates.seconds(sum(part.cycles for part in parts))
    details = {f"schedule of {part.form.contraction.result}": part for part in parts}
    return Proposal(name, seconds, partial(_build, parts), details, algorithm)


def _direct_forms(form: Form) -> Iterator[tuple[str, Form]]:
    operation, c = form.operation, form.contraction
    if isinstance(operation, Matmul):
        types = form.spec("a").dtype, form.spec("b").dtype
        if product := DotProduct.choose(form.machine.target, *types, c.depth[-1], operation.sums):
            yield "dot products", replace(form, dot_product=product)
        if operation.sums:
            return
    yield "outer products", form
    if not form.is_prepared or c.columns < 2 * form.lanes:  # a wide B has one packed form
        yield "inner products", replace(form, is_inner=True)
    if form.is_prepared:  # it is always packed, so that its memory order cannot change a result
        return
    form = replace(form, contraction=contraction_of(operation, c.result, transposed=True))
    yield "outer products, transposed", form
    yield "inner products, transposed", replace(form, is_inner=True)


def _build(parts: Sequence[Scheduler]) -> Program:
    operation = parts[0].form.operation
    program = Program(operation, parts[0].form.machine.target)
    program.in_place = tuple(operands(operation.post_ops))
    for part in parts:
        program.step(emit, part.schedule.grid, _product(program, part.form, part.schedule))
    return program


def _product(program: Program, f: Form, s: Schedule) -> Product:
    c = f.contraction
    return Product(
        panels=s.panels,
        dtype=f.dtype,
        is_inner=f.is_inner,
        is_ragged=not is_same(c.columns * f.column_lanes % f.lanes, 0),
        dot_product=f.dot_product,
        left=_left(program, f, s),
        right=_packed(program, f, s) if f.is_packed else _right(program, f, s),
        result=_result(program, f, s),
        columns=c.columns,
        band=s.band,
        chunks=Grid(c.depth, (*[Fixed(1)] * len(c.depth[:-1]), s.chunk)),
        unroll=Fixed(s.unroll),
        partial=_partial_sums(program, f, s) if prod(c.depth) > s.chunk else None,
        scaled=ScaledRows.of(program, s.band, s.chunk) if f.is_paired else None,
        fetches_panels=f.is_packed and not f.is_inner,
        upcoming=Upcoming.of(program, f.large_operands),
    )


def _factor(f: Form, base: Pointer, name: str, line: int) -> Factor:
    """An array that is read where it lies."""
    steps, fast = f.contraction.steps(name), f.fast_axis(name, line, DEPTH)
    block = View.of(base, (steps[line], steps[DEPTH]), (0, 1) if fast == DEPTH else (1, 0))
    return Factor(View(base, f.contraction.strides[name]), block)


def _by_lines(program: Program, f: Form, s: Schedule, lines: int) -> Staging:
    """A copy in which each line lies along the depth."""
    dtype = f.dot_product.element if f.dot_product else f.dtype
    pitch = padded_pitch(round_up(s.chunk, f.word), dtype)
    size = round_up(lines * pitch, f.machine.target.lanes(dtype))
    copy = View.of(program.local(dtype, size), (pitch, 1), (0, 1))
    is_cleared = f.dot_product and f.contraction.depth[-1] % f.word
    return Staging(copy, size=size if is_cleared else None)


def _left(program: Program, f: Form, s: Schedule) -> Factor:
    base = program.array(name := f.contraction.left)
    factor = _factor(f, base.quantized(None) if f.dot_product else base, name, ROW)
    if s.left == "in place":
        return factor
    return factor._replace(staging=_by_lines(program, f, s, s.band))


def _right(program: Program, f: Form, s: Schedule) -> Factor:
    name, columns, width = f.contraction.right, s.grid.steps[-1], s.panels.width
    factor = _factor(f, program.array(name), name, COLUMN)
    if s.right == "in place":
        return factor
    if f.is_inner:
        return factor._replace(staging=_by_lines(program, f, s, columns))
    base = program.local(f.dtype, round_up(columns, width) * s.chunk)
    staging = Staging(View.of(base, (1, width), (1, 0)), (Fixed(width), s.chunk))
    return factor._replace(staging=staging, chunk=s.chunk if s.looks_ahead else None)


def _packed(program: Program, f: Form, s: Schedule) -> Factor:
    """B as [*batch, panel, depth, column], once for each matrix that differs."""
    c, product, width = f.contraction, f.dot_product, 1 if f.is_inner else s.panels.width
    (depth,), (*along_batch, _, along_columns, along_depth) = c.depth, c.strides[c.right]
    batch = [size if stride else 1 for size, stride in zip(c.batch, along_batch, strict=True)]
    strides = (0, 0, 0, along_depth, along_columns, *along_batch)
    filters = Filters.of(program.array(c.right), (1, 1, 1), (depth, c.columns), strides)
    packer = PanelPacker.of(filters, (*batch, c.columns, depth), width, f.lanes, f.dtype)
    if product:
        base = pack_words(program, c.right, packer, product, f.operation.sums)
        rows = product.rows(depth)
    elif f.is_paired:
        base, rows = pack_scaled(program, c.right, packer, s.chunk), lines_of(depth, s.chunk)
    else:
        base, rows = pack_panels(program, c.right, packer, f.dtype), depth
    shape = (*batch, round_up(c.columns, width), rows)
    *along_batch, _, _ = dense_strides(shape, range(len(shape)))
    along_batch = [stride * (size > 1) for stride, size in zip(along_batch, batch, strict=True)]
    block = View(base, (rows, Fixed(1 if f.is_inner else width // f.word)))
    step = lines_of(s.chunk, s.chunk) * width if f.is_paired else block.strides[1]
    return Factor(View(base, (*along_batch, 0, rows, step)), block, is_packed=True)


def _partial_sums(program: Program, f: Form, s: Schedule) -> View:
    (*_, rows, columns), width = s.grid.steps, s.panels.width
    base = program.local(f.dtype, round_up(columns * f.column_lanes, width) * (rows + 1))
    return View(base, (Fixed(width), (rows + 1) * f.column_lanes))


def _result(program: Program, f: Form, s: Schedule) -> Result:
    c, strides = f.contraction, f.strides_by_result
    base, epilogue = plan_result(program, f.operation, c.result, strides, strides[BY_COLUMN])
    fast = f.fast_axis(c.result, ROW, COLUMN) if s.is_buffered else COLUMN
    axis = len(c.batch) + fast
    along_result = (*strides[c.result][:-1], strides[c.result][-1] or 1)
    target = View(base, along_result, (Fixed(1 - fast), Fixed(fast))).fixing(axis)
    epilogue = epilogue.with_operands(lambda view: view.fixing(axis))
    if not s.is_buffered:
        return Result(target, epilogue, None, s.fetches_result)

    # A tile may overhang the band by a row, or store a whole vector of rows at its end.
    columns = round_up(s.grid.steps[-1], f.lanes)
    if f.is_inner:
        shape, order = (padded_pitch(s.band + f.lanes, f.dtype), columns), (1, 0)
    else:
        shape, order = (s.band + 1, padded_pitch(columns, f.dtype)), (0, 1)
    buffer = View.of(program.local(f.dtype, prod(shape)), dense_strides(shape, order), order)
    return Result(target, epilogue, buffer)
