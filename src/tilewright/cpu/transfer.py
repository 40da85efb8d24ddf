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
    k: Kernel, extents: Sequence[Int], order: Sequence[int], wide: Collection[int], lanes: int
) -> Iterator[tuple[list[Int], list[Int]]]:
    """Loops over a block in the given order, by whole vectors along the `wide` axes.

    Yields the index, and the number of elements that it stands for along each axis.
    """
    if not order:
        yield [0] * len(extents), [1] * len(extents)
        return
    axis, inner = order[0], order[1:]
    for position, count in k.strips(extents[axis], lanes if axis in wide else 1):
        for index, counts in sweep(k, extents, inner, wide, lanes):
            index[axis], counts[axis] = position, count
            yield index, counts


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
        first = source.at(*index)
        if along == across:
            store(first.load(lanes, counts[along], source.strides[along]), index, counts[along])
            continue
        rows, offset = [], k.integer(0)
        for row in range(lanes):  # rows past the edge repeat the last one
            rows.append((first + offset).load(lanes, counts[across], source.strides[across]))
            if isinstance(is_inside := row + 1 < counts[along], Value):
                offset += select(is_inside, k.integer(source.strides[along]), 0)
            elif is_inside:
                offset += source.strides[along]
        square = k.stack(dtype, lanes * lanes)
        for row, column in enumerate(transpose(rows)):
            (square + row * lanes).store(column)
        with k.loop(counts[across]) as i:
            moved = [*index[:across], index[across] + i, *index[across + 1 :]]
            store((square + i * lanes).load(lanes), moved, counts[along])


def clear(k: Kernel, scratch: Pointer, size: Int) -> None:
    """Write zeros, up to the end of the last vector."""
    zeros = k.zeros(scratch.dtype)
    with k.loop(0, size, zeros.lanes) as offset:
        (scratch + offset).store(zeros)
