"""Post-ops on their own, their gradient, and copies."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from tilewright.cuda.epilogue import Destination
from tilewright.cuda.nest import merge_axes, strides_of
from tilewright.cuda.offers import Context, Offer, arithmetic_type, bound_by_memory
from tilewright.cuda.program import Program
from tilewright.cuda.sweeps import THREADS, add_sweep
from tilewright.cuda.views import Cursor, Space, View
from tilewright.kernels.axes import by_stride
from tilewright.language.gpu import WARP, GpuKernel
from tilewright.language.module import DType
from tilewright.language.values import Int, ceil_div, minimum
from tilewright.operations.elementwise import Elementwise, ElementwiseBackward
from tilewright.operations.specs import Shape

_SHORTEST_TRANSPOSED = 8  # elements; a square tile of shorter rows would be mostly empty


class Map(NamedTuple):
    """The post-ops of x or, given dy, their gradient."""

    x: View
    result: Destination
    dtype: DType
    dy: View | None = None

    def compute(self, cursor: Cursor) -> None:
        x, (view, epilogue) = cursor.read(self.x, self.dtype), self.result
        if self.dy is None:
            self.result.write(cursor, x)
        else:
            cursor.write(view, epilogue.gradient(cursor.read(self.dy, self.dtype), x, cursor.read))


def propose(operation: Elementwise | ElementwiseBackward, context: Context) -> list[Offer]:
    def lay_out(program: Program) -> None:
        program.in_place = tuple(operation.inputs)
        dy = program.view("dy") if "dy" in operation.inputs else None
        result = Destination.of(program, operation)
        body = Map(program.view("x"), result, arithmetic_type(operation), dy)
        _add_map(program, body, operation.inputs["x"].shape)

    return bound_by_memory("sweep", operation, context, lay_out)


def add_copy(program: Program, source: View, target: View, shape: Shape) -> None:
    _add_map(program, Map(source, Destination(target), target.base.dtype), shape)


def _add_map(program: Program, body: Map, shape: Shape) -> None:
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    written = by_stride(strides_of(body.result.view), axes)
    merged, (sizes,) = merge_axes(body, shape, [written])
    last = len(sizes) - 1
    read = by_stride(strides_of(merged.x), range(len(sizes)))[-1]
    if body.dy or read == last or min(sizes[read], sizes[last]) < _SHORTEST_TRANSPOSED:
        add_sweep(program, body, shape, body.result.view)
        return
    others = [axis for axis in range(last) if axis != read]
    merged, (outer, (rows,), (columns,)) = merge_axes(merged, sizes, [others, [read], [last]])
    tiles = [*outer, ceil_div(rows, WARP), ceil_div(columns, WARP)]
    program.step(transpose, prod(tiles), THREADS, merged, Space.of(tiles), rows, columns)


def transpose(k: GpuKernel, body: Map, tiles: Space, rows: Int, columns: Int) -> None:
    """The kernel in which a block reads a square down x's columns, and writes it along y's rows."""
    *index, down, across = tiles.locate(k.block)
    top, left = down * WARP, across * WARP
    pitch = WARP + 1  # so that a column lies in all the banks
    square, lane, warp = k.shared(body.dtype, WARP * pitch), k.thread % WARP, k.thread // WARP
    for first in range(0, WARP, THREADS // WARP):
        at = (minimum(lane + top, rows - 1), minimum(warp + first + left, columns - 1))
        square[lane * pitch + warp + first] = Cursor(k, (*index, *at)).read(body.x, body.dtype)
    k.barrier()
    with k.loop(warp, WARP, THREADS // WARP) as row:
        at = (row + top, lane + left)
        with k.when((at[0] < rows) & (at[1] < columns)):
            body.result.write(Cursor(k, (*index, *at)), square[row * pitch + lane])
