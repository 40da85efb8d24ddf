"""A product in tiles. A block multiplies one slice of the depth while the next is on its way.

Where the tiles are too few or the sums too long, blocks split the depth, and a reduction adds their
results in a fixed order.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.cuda.convolution.direct import Total
from tilewright.cuda.convolution.multipliers import BlockTile, Multiplier, Plain, TensorCores
from tilewright.cuda.convolution.products import Matrix, Product
from tilewright.cuda.convolution.staging import COLUMNS, DEPTH, ROWS, Axes, Operand, Panel, Stager
from tilewright.cuda.epilogue import Destination
from tilewright.cuda.nest import merge_axes, strides_of, widest_lanes, with_lanes
from tilewright.cuda.program import Program
from tilewright.cuda.reduction import add_reduction
from tilewright.cuda.views import Cursor, Space, View
from tilewright.kernels.axes import by_stride
from tilewright.language.arguments import Fixed
from tilewright.language.gpu import GpuKernel
from tilewright.language.memory import Pointer
from tilewright.language.module import BYTE
from tilewright.language.values import Int, ceil_div, minimum
from tilewright.operations.specs import TensorSpec

_LONGEST_SUM = 8192
_FEWEST_SLICES = 8  # of one split, so that its results are few beside its work
_MOST_SPLITS = 256


class Blocks(NamedTuple):
    """The blocks of a launch."""

    space: Space  # the splits, the groups, and the tiles down and across
    split_depth: Int
    split_stride: Int  # between the results of one split and the next


class Target(NamedTuple):
    destination: Destination
    is_along_rows: bool  # whether neighbouring threads write down a column
    lanes: int


def count_splits(tiles: int, depth: int, tile: BlockTile, multiprocessors: int) -> int:
    wanted = max(2 * multiprocessors // tiles, ceil_div(depth, _LONGEST_SUM))
    return max(1, min(wanted, depth // (_FEWEST_SLICES * tile.depth), _MOST_SPLITS))


def add_tiled(program: Program, product: Product, tile: BlockTile) -> None:
    spaces = product.groups, product.rows, product.columns, product.depth
    groups, rows, columns, depth = map(product.size, spaces)
    across, down = ceil_div(columns, tile.columns), ceil_div(rows, tile.rows)
    tiles, multiprocessors = across * down * groups, program.device.driver.multiprocessors
    splits = count_splits(tiles, depth, tile, multiprocessors)
    split_depth = ceil_div(depth, splits * tile.depth) * tile.depth
    splits = ceil_div(depth, split_depth)
    program.reaches(rows + tile.rows, depth + split_depth)

    destination, results = product.result, groups * rows * columns
    if splits > 1:
        shape = [1 if axis in product.depth else n for axis, n in enumerate(product.shape)]
        order = [0, *(1 + a for a in by_stride(strides_of(destination.view), range(len(shape))))]
        stored = program.scratch(TensorSpec([splits, *shape], tile.sum_type, order))
        destination = Destination(stored._replace(strides=stored.strides[1:]))

    (a, b, destination), sizes = merge_axes(
        (product.a, product.b, destination), product.shape, _orders(product)
    )
    axes = Axes(*map(Space.of, sizes))
    grid = Blocks(Space.of([splits, groups, down, across]), split_depth, results)
    operands = _operand(a, sizes, ROWS), _operand(b, sizes, COLUMNS)
    target = _target(destination, sizes)
    program.step(multiply, tiles * splits, tile.threads, tile, axes, grid, *operands, target)
    if splits > 1:
        final = product.result.changed(lambda view: view.along([None, *range(len(shape))]))
        total = Total((Matrix(stored),), final, tile.sum_type)
        add_reduction(program, total, [splits, *shape], [0], stored)


def _orders(product: Product) -> list[Sequence[int]]:
    """The axes of each space, sorted for the matrix whose neighbouring elements lie along it."""
    a, b = strides_of(product.a.view), strides_of(product.b.view)
    rows, depth = (
        [(abs(a[axis]), -n) for axis in axes if (n := product.shape[axis]) > 1 and a[axis]]
        for axes in (product.rows, product.depth)
    )
    is_along_depth = not rows or (depth and min(depth) < min(rows))
    sorted_depth = by_stride(a if is_along_depth else b, product.depth)
    return [product.groups, by_stride(a, product.rows), product.columns, sorted_depth]


def _nearest(view: View, sizes: Sequence[Sequence[int]], *parts: int) -> tuple[int, int, int]:
    """The space whose last axis has the shortest stride, with that axis and its size."""
    lasts = [(part, sum(map(len, sizes[: part + 1])) - 1, sizes[part][-1]) for part in parts]
    strides = [abs(stride) or float("inf") for stride in strides_of(view)]
    return min(lasts, key=lambda last: (strides[last[1]], -last[2]))


def _operand(matrix: Matrix, sizes: Sequence[Sequence[int]], lines: int) -> Operand:
    part, axis, size = _nearest(matrix.view, sizes, DEPTH, lines)
    lanes = widest_lanes(matrix, matrix.view, axis, size)
    return Operand(with_lanes(matrix, axis, lanes), part == DEPTH, Fixed(lanes))


def _target(destination: Destination, sizes: Sequence[Sequence[int]]) -> Target:
    part, axis, size = _nearest(destination.view, sizes, COLUMNS, ROWS)
    lanes = (
        widest_lanes(destination, destination.view, axis, size, most=4) if part == COLUMNS else 1
    )
    return Target(with_lanes(destination, axis, lanes), part == ROWS, Fixed(lanes))


def multiply(
    k: GpuKernel, tile: BlockTile, axes: Axes, grid: Blocks, a: Operand, b: Operand, target: Target
) -> None:
    split, group, down, across = grid.space.locate(k.block)
    top, left, first = down * tile.rows, across * tile.columns, split * grid.split_depth
    stop = minimum(first + grid.split_depth, axes.depth.size)

    # Shared memory holds two slices of both matrices, and afterwards one band of results.
    multiplier = (TensorCores if tile.on_tensor_cores else Plain)(k, tile)
    sides = (a, ROWS, top, tile.rows), (b, COLUMNS, left, tile.columns)
    strides = [multiplier.strides(lines, side.is_along_depth) for side, _, _, lines in sides]
    sizes = [max(n * s, tile.depth * t) for (*_, n), (s, t) in zip(sides, strides, strict=True)]
    band_bytes = multiplier.band_rows * (tile.columns + 4) * tile.sum_type.itemsize
    memory = k.shared(BYTE, max(2 * sum(sizes) * tile.dtype.itemsize, band_bytes))
    panels = [Panel(memory.cast(tile.dtype) + i * sizes[0], *strides[i]) for i in range(2)]
    stagers = [
        Stager(k, side, axes, group, part, line, (lines, tile.depth))
        for side, part, line, lines in sides
    ]

    # The first round only brings a slice, and the last only multiplies one.
    filled = k.variable(0)
    with k.loop(first, stop + tile.depth, tile.depth) as depth:
        fetched = [stager.fetch(depth, stop) for stager in stagers]
        with k.when(depth > first):
            multiplier.multiply(*(panel.moved(filled.value) for panel in panels))
        filled.value = sum(sizes) - filled.value
        for stager, vectors, panel in zip(stagers, fetched, panels, strict=True):
            stager.place(vectors, panel.moved(filled.value), tile.dtype, as_tf32=tile.is_tf32)
        k.barrier()

    view = target.destination.view
    moved = view._replace(origin=view.origin + split * grid.split_stride)
    target = target._replace(destination=target.destination._replace(view=moved))
    _write(k, multiplier, memory.cast(tile.sum_type), target, axes, (group, top, left))


def _write(
    k: GpuKernel,
    multiplier: Multiplier,
    memory: Pointer,
    target: Target,
    axes: Axes,
    corner: tuple[Int, Int, Int],
) -> None:
    """Write a block's sums.

    They pass through shared memory, so that any layout is written in whole lines, and the post-ops
    are compiled only once.
    """
    (group, top, left), lanes = corner, target.lanes
    height, width = multiplier.band_rows, multiplier.tile.columns
    band = Panel(memory, width + 4, 1)
    with k.loop(len(multiplier.sums)) as current:
        for number in range(len(multiplier.sums)):
            with k.when(current.equals(number)):
                for row, column, sums in multiplier.results(number):
                    band.at(row, column).store(sums)
        k.barrier()
        with k.loop(k.thread * lanes, height * width, k.threads * lanes) as element:
            if target.is_along_rows:
                row, column = element % height, element // height
            else:
                row, column = element // width, element % width
            y, x = current * height + row + top, column + left
            with k.when((y < axes.rows.size) & (x < axes.columns.size)):
                at = (*axes.groups.locate(group), *axes.rows.locate(y), *axes.columns.locate(x))
                target.destination.write(Cursor(k, at, lanes), band.at(row, column).load(lanes))
        k.barrier()
