"""Moves a block between two views of any strides, a vector at a time."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence

from tilewright.cpu.epilogue import Epilogue
from tilewright.cpu.views import View
from tilewright.language.kernel import Kernel
from tilewright.language.lanes import transpose
from tilewright.language.memory import Pointer
from tilewright.language.values import Int, Value, select


def sweep(
    k: Kernel,
    extents: Sequence[Int],
    order: Sequence[int],
    wide: Collection[int],
    lanes: int,
    streams: bool = False,
) -> Iterator[tuple[list[Int], list[Int]]]:
    """Loops over a block in the given order, by whole vectors along the `wide` axes.

    Yields the index, and the number of elements that it stands for along each axis. `streams` asks
    for `Kernel.whole_strips`.
    """
    if not order:
        yield [0] * len(extents), [1] * len(extents)
        return
    axis, inner = order[0], order[1:]
    width = lanes if axis in wide else 1
    strips = k.whole_strips if streams and width > 1 else k.strips
    for position, count in strips(extents[axis], width):
        for index, counts in sweep(k, extents, inner, wide, lanes, streams):
            index[axis], counts[axis] = position, count
            yield index, counts


def transposed_square(k: Kernel, source: View, along: int, counts: Sequence[Int]) -> Pointer:
    """The square at a view's origin, on the stack, with its vectors turned to lie `along`."""
    lanes, across = k.lanes(source.base.dtype), source.fast
    rows, offset = [], k.integer(0)
    for row in range(lanes):  # rows past the edge repeat the last one
        rows.append((source.base + offset).load(lanes, counts[across], source.strides[across]))
        if isinstance(is_inside := row + 1 < counts[along], Value):
            offset += select(is_inside, k.integer(source.strides[along]), 0)
        elif is_inside:
            offset += source.strides[along]
    square = k.stack(source.base.dtype, lanes * lanes)
    for row, column in enumerate(transpose(rows)):
        (square + row * lanes).store(column)
    return square


def transfer(
    k: Kernel,
    extents: Sequence[Int],
    source: View,
    target: View,
    epilogue: Epilogue = Epilogue(),  # noqa: B008
    order: Sequence[int] | None = None,
) -> None:
    """target = epilogue(source), visited in the given order or else the target's.

    Where the two views' vectors lie along different axes, squares are transposed in registers.
    """
    along, across, dtype = target.fast, source.fast, target.base.dtype
    lanes = k.lanes(dtype)

    def store(value: Value, index: Sequence[Int], count: Int) -> None:
        value = epilogue.apply(value, lambda v: v.at(*index).load(lanes, count, v.strides[along]))
        target.at(*index).store(value, count, target.strides[along])

    for index, counts in sweep(k, extents, order or target.order, {along, across}, lanes):
        if along == across:
            first = source.at(*index)
            store(first.load(lanes, counts[along], source.strides[along]), index, counts[along])
            continue
        square = transposed_square(k, source.shifted(*index), along, counts)
        with k.loop(counts[across]) as i:
            moved = [*index[:across], index[across] + i, *index[across + 1 :]]
            store((square + i * lanes).load(lanes), moved, counts[along])


def clear(k: Kernel, scratch: Pointer, size: Int) -> None:
    """Write zeros, up to the end of the last vector."""
    zeros = k.zeros(scratch.dtype)
    with k.loop(0, size, zeros.lanes) as offset:
        (scratch + offset).store(zeros)
