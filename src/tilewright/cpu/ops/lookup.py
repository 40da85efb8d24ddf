"""A function of bytes, from a table that is held in registers.

One instruction picks from a piece of the table, by the low bits of each byte. Every piece is asked,
and the high bits choose among the answers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from tilewright.cpu.blocks.streaming import streaming_cycles, streaming_seconds
from tilewright.cpu.blocks.transfer import sweep
from tilewright.cpu.context import Answers, Context
from tilewright.cpu.machine.processor import Machine
from tilewright.cpu.threading.balance import balanced
from tilewright.cpu.threading.program import Program
from tilewright.kernels.axes import GRANULE, Axis, cut_axes, merge_axes
from tilewright.kernels.grids import Box, Grid
from tilewright.kernels.views import View
from tilewright.language.kernel import Kernel
from tilewright.language.lanes import target_intrinsic
from tilewright.language.memory import Pointer
from tilewright.language.module import BYTE, I32
from tilewright.language.tails import load_first, store_first
from tilewright.language.values import Value, select
from tilewright.operations.lookup import ENTRIES, Lookup
from tilewright.runtime.plan import Proposal
from tilewright.symbolic.traces import nominal

_BOX_BYTES = 64 << 10
_BLOCK_BYTES = 16  # within which x86's older shuffles stay


def propose(operation: Lookup, context: Context) -> Answers:
    x, y = operation.inputs["x"], operation.outputs["y"]
    axes = merge_axes(y.shape, [y.steps, x.steps])
    granules = [*[1] * (len(axes) - 1), GRANULE]
    grid = cut_axes(nominal(axes), _BOX_BYTES)
    grid = balanced(grid, context.machine, streaming_cycles(operation), granules)
    grid = grid.stretched(tuple(axis.size for axis in axes), [GRANULE])
    build = partial(_build, operation, context.machine, axes, grid)
    details = {"merged shape": grid.sizes, "box": grid.steps}
    yield Proposal("table", streaming_seconds(operation), build, details)


def _build(operation: Lookup, machine: Machine, axes: Sequence[Axis], grid: Grid) -> Program:
    program = Program(operation, machine.target)
    program.in_place = ("x",)
    target, source = (
        View.of(program.array(name).cast(BYTE), [a.strides[i] for a in axes], range(len(axes)))
        for i, name in enumerate("yx")
    )
    program.step(_emit_box, grid, target, source, program.array("table").cast(BYTE))
    return program


def _emit_box(k: Kernel, box: Box, target: View, source: View, table: Pointer) -> None:
    target, source = target.shifted(*box.start), source.shifted(*box.start)
    lanes, look_up = k.lanes(BYTE), _looking_up(k, table)
    for index, counts in sweep(k, box.extent, target.order, {target.fast}, lanes, streams=True):
        picks = load_first(k, source.at(*index), lanes, counts[-1], source.strides[-1])
        store_first(k, target.at(*index), look_up(picks), counts[-1], target.strides[-1])


def _looking_up(k: Kernel, table: Pointer) -> Callable[[Value], Value]:
    """The function that gives the table's entries for a vector of bytes."""
    lanes, isa = k.lanes(BYTE), k.target.isa
    if isa == "sse2":
        return lambda picks: table.gather(picks.cast(I32))
    if k.target.has("avx512vbmi"):
        name, size, registers = "x86.avx512.vpermi2var.qi.512", lanes, 2
    elif isa == "neon":
        name, size, registers = "aarch64.neon.tbl4.v16i8", lanes, 4
    else:
        name = "x86.avx2.pshuf.b" if isa == "avx2" else "x86.avx512.pshuf.b.512"
        size, registers = _BLOCK_BYTES, 1
    repeated, piece = [lane % size for lane in range(lanes)], size * registers
    parts = [(table + start).load(size).shuffle(repeated) for start in range(0, ENTRIES, size)]

    def look_up(picks: Value, first: int = 0, count: int = ENTRIES) -> Value:
        if count > piece:
            low, high = (look_up(picks, at, count // 2) for at in (first, first + count // 2))
            return select((picks & count // 2).equals(0), low, high)
        operands = parts[first // size :][:registers]
        operands.insert(registers if isa == "neon" else 1, picks & piece - 1)
        return target_intrinsic(name, *operands)

    return look_up
