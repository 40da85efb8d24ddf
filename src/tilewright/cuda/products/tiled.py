"""A product in tiles. A block multiplies one slice of the depth while the next is on its way.

Where the tiles are too few or the chunks too many, blocks split the depth, and a reduction adds
their results in a fixed order.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tilewright.cuda.epilogue import Destination
from tilewright.cuda.nest import merge_axes, strides_of, widest_lanes, with_lanes
from tilewright.cuda.products.direct import Total
from tilewright.cuda.products.matrices import Matrix, Product
from tilewright.cuda.products.multipliers import Multiplier, Plain, TensorCores
from tilewright.cuda.products.staging import COLUMNS, DEPTH, ROWS, Axes, Operand, Panel, Stager
from tilewright.cuda.products.tiles import BlockTile
from tilewright.cuda.program import Program
from tilewright.cuda.reduction import add_reduction
from tilewright.cuda.views import Cursor, Space, View
from tilewright.kernels.axes import by_stride, fastest_axis
from tilewright.language.arguments import Fixed
from tilewright.language.gpu import MOST_SHARED_BYTES, GpuKernel
from tilewright.language.memory import Pointer
from tilewright.language.module import BYTE
from tilewright.language.values import Int, Value, ceil_div, minimum, select
from tilewright.operations.specs import TensorSpec

_MOST_STAGES = 3  # slices in shared memory at once
_WRITTEN_TOGETHER = 4  # vectors of results, whose post-ops' loads a thread waits for at once


class Blocks(NamedTuple):
    """The blocks of a launch."""

    space: Space  # the splits, the groups, and the tiles down and across
    split_depth: Int
    split_stride: Int  # between the results of one split and the next
    totals: Pointer | None  # where a split has several chunks: room for each block's sums


class Target(NamedTuple):
    destination: Destination
    lanes: int


def add_tiled(program: Program, product: Product, tile: BlockTile) -> None:
    written = strides_of(product.result.view)
    if fastest_axis(written, product.shape, (*product.rows, *product.columns)) in product.rows:
        product, tile = product.transposed(), tile.transposed()  # since threads write along rows
    groups, rows, columns, depth = product.sizes
    across, down = ceil_div(columns, tile.columns), ceil_div(rows, tile.rows)
    splits = tile.splits(product.sizes, program.device.driver.multiprocessors)
    split_depth = ceil_div(depth, splits * tile.depth) * tile.depth
    splits = ceil_div(depth, split_depth)
    program.reaches(rows + tile.rows, columns + tile.columns, depth + split_depth + 2 * tile.chunk)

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
    blocks, totals = splits * groups * down * across, None
    if split_depth > tile.chunk:
        totals = program.scratch(TensorSpec((blocks, tile.rows, tile.columns), tile.sum_type)).base
    grid = Blocks(Space.of([splits, groups, down, across]), split_depth, results, totals)
    operands = _operand(a, sizes, ROWS), _operand(b, sizes, COLUMNS)
    target = _target(destination, sizes)
    program.step(multiply, blocks, tile.threads, tile, axes, grid, *operands, target)
    if splits > 1:
        final = product.result.changed(lambda view: view.along([None, *range(len(shape))]))
        total = Total(Matrix(stored), final, tile.sum_type)
        add_reduction(program, total, [splits, *shape], [0], stored)


def _orders(product: Product) -> list[Sequence[int]]:
    """The axes of each space, sorted for the matrix whose neighbouring elements lie along it."""
    a, b, result = (strides_of(part.view) for part in (product.a, product.b, product.result))

    def is_along_depth(strides: Sequence[int], lines: Sequence[int]) -> bool:
        along_lines, along_depth = (
            [(abs(strides[i]), -n) for i in axes if (n := product.shape[i]) > 1 and strides[i]]
            for axes in (lines, product.depth)
        )
        return not along_lines or bool(along_depth and min(along_depth) < min(along_lines))

    sides = [(a, product.rows), (b, product.columns)]
    sides.sort(key=lambda side: (not is_along_depth(*side), -product.size(side[1])))
    depth = by_stride(sides[0][0], product.depth)
    columns = by_stride(result if is_along_depth(b, product.columns) else b, product.columns)
    return [product.groups, by_stride(a, product.rows), columns, depth]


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
    _, axis, size = _nearest(destination.view, sizes, COLUMNS)
    lanes = widest_lanes(destination, destination.view, axis, size)
    return Target(with_lanes(destination, axis, lanes), Fixed(lanes))


def multiply(
    k: GpuKernel, tile: BlockTile, axes: Axes, grid: Blocks, a: Operand, b: Operand, target: Target
) -> None:
    split, group, down, across = grid.space.locate(k.block)
    top, left, first = down * tile.rows, across * tile.columns, split * grid.split_depth
    stop = minimum(first + grid.split_depth, axes.depth.size)
    masks = a.matrix.masks, b.matrix.masks
    multiplier = TensorCores(k, tile) if tile.on_tensor_cores else Plain(k, tile, masks)
    stagers = [
        Stager(k, tile, side, part, multiplier.strides(lines, side.is_along_depth))
        for side, part, lines in ((a, ROWS, tile.rows), (b, COLUMNS, tile.columns))
    ]
    for stager, line in zip(stagers, (top, left), strict=True):
        stager.aim(axes, group, line)

    # Shared memory holds a ring of slices of both matrices, and afterwards one band of results.
    size = stagers[0].size + stagers[1].size
    fitting = MOST_SHARED_BYTES // (size * tile.dtype.itemsize)
    stages = min(fitting, _MOST_STAGES) if all(stager.is_copied for stager in stagers) else 2
    band_bytes = multiplier.band_rows * (tile.columns + 4) * tile.sum_type.itemsize
    memory = k.shared(BYTE, max(stages * size * tile.dtype.itemsize, band_bytes))
    rings = [memory.cast(tile.dtype) + i * stagers[0].size for i in range(2)]

    @contextmanager
    def staging(depth: Int, offset: Int) -> Iterator[None]:
        """Bring a slice to a place in the ring, while the block inside goes on."""
        fetched = [s.fetch(depth, stop, r + offset) for s, r in zip(stagers, rings, strict=True)]
        k.group_copies()
        yield
        for stager, vectors in zip(stagers, fetched, strict=True):
            stager.place(vectors)

    for stage in range(stages - 1):
        with staging(first + stage * tile.depth, stage * size):
            pass
    filled, free = k.variable(0), k.variable((stages - 1) * size)
    with _slices(k, multiplier, first, stop, grid.totals) as depth:
        k.await_copies(stages - 2)
        k.barrier()
        now = filled.value
        with staging(depth + (stages - 1) * tile.depth, free.value):
            panels = (Panel(r + now, *s.strides) for s, r in zip(stagers, rings, strict=True))
            multiplier.multiply(*panels)
        free.value, filled.value = now, select(now < (stages - 1) * size, now + size, 0)
    k.await_copies(0)

    view = target.destination.view
    moved = view._replace(origin=view.origin + split * grid.split_stride)
    target = target._replace(destination=target.destination._replace(view=moved))
    _write(k, multiplier, memory.cast(tile.sum_type), target, axes, (group, top, left))


@contextmanager
def _slices(
    k: GpuKernel, multiplier: Multiplier, first: Int, stop: Int, totals: Pointer | None
) -> Iterator[Value]:
    """A loop over the depth. After each chunk the sums join their totals, and start from zero."""
    tile, sums = multiplier.tile, [total for band in multiplier.sums for total in band]
    if totals is None:
        with k.loop(first, stop, tile.depth) as depth:
            yield depth
        return
    with k.loop(first, stop, tile.chunk) as start:
        with k.loop(start, minimum(start + tile.chunk, stop), tile.depth) as depth:
            yield depth
        own = totals + (k.block * (tile.rows * tile.columns) + k.thread * 4)
        places = [own + i * k.threads * 4 for i in range(len(sums))]
        with k.when(start > first):
            for total, place in zip(sums, places, strict=True):
                total.value += place.load(4)
        with k.when(start + tile.chunk < stop):
            for total, place in zip(sums, places, strict=True):
                place.store(total.value)
                total.value = 0


def _write(
    k: GpuKernel,
    multiplier: Multiplier,
    memory: Pointer,
    target: Target,
    axes: Axes,
    corner: tuple[Int, Int, Int],
) -> None:
    """Write a block's sums.

    They pass through shared memory, so that they are written in whole lines, and the post-ops are
    compiled only a few times. A thread keeps to the same columns.
    """
    (group, top, left), ((view, epilogue), lanes) = corner, target
    height, width = multiplier.band_rows, multiplier.tile.columns
    band, across = Panel(memory, width + 4, 1), width // lanes
    down = k.threads // across
    together = min(_WRITTEN_TOGETHER, ceil_div(height, down))
    column = k.thread % across * lanes
    is_within = column + left < axes.columns.size
    of_group = axes.groups.locate(group)
    of_column = axes.columns.locate(minimum(column + left, axes.columns.size - lanes))
    with k.loop(len(multiplier.sums)) as current:
        k.barrier()
        for number in range(len(multiplier.sums)):
            with k.when(current.equals(number)):
                for row, start, sums in multiplier.results(number):
                    band.at(row, start).store(sums)
        k.barrier()
        with k.loop(k.thread // across, height, down * together) as first:
            results = []
            for row in (first + down * i for i in range(together)):
                y = current * height + row + top
                of_row = axes.rows.locate(minimum(y, axes.rows.size - 1))
                cursor = Cursor(k, (*of_group, *of_row, *of_column), lanes)
                value = epilogue.apply(band.at(row, column).load(lanes), cursor.read)
                results.append((is_within & (y < axes.rows.size), cursor, value))
            for is_result, cursor, value in results:
                with k.when(is_result):
                    cursor.write(view, value)
