"""Moves a block between two views of any strides, a vector at a time."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from tilewright.kernels.epilogue import Epilogue
from tilewright.kernels.views import View
from tilewright.language.kernel import Kernel
from tilewright.language.lanes import transpose
from tilewright.language.memory import Pointer
from tilewright.language.module import F32, F64, I32, DType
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


def transposed_square(
    k: Kernel, source: View, along: int, counts: Sequence[Int], dtype: DType | None = None
) -> Pointer:
    """The square at a view's origin, on the stack, with its vectors turned to lie `along`.

    It is read in the given type.
    """
    dtype = source.base.dtype if dtype is None else dtype
    lanes, across = k.lanes(dtype), source.fast
    rows, offset = [], k.integer(0)
    for row in range(lanes):  # rows past the edge repeat the last one
        rows.append(
            (source.base + offset).read(dtype, lanes, counts[across], source.strides[across])
        )
        if isinstance(is_inside := row + 1 < counts[along], Value):
            offset += select(is_inside, k.integer(source.strides[along]), 0)
        elif is_inside:
            offset += source.strides[along]
    square = k.stack(dtype, lanes * lanes)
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
    ahead: tuple[Int | None, Int | None] = (None, None),
) -> None:
    """target = epilogue(source), visited in the given order or else the target's.

    Where the two views' vectors lie along different axes, squares are transposed in registers.
    `ahead` says how many elements past each access to prefetch, in the source and in the target.
    The views may differ in type: the source is read, and the target written.
    """
    along, across = target.fast, source.fast
    dtype = _working_type(source.base, target.base, epilogue, transposes=along != across)
    lanes = k.lanes(dtype)

    def store(value: Value, count: Int, target: View, epilogue: Epilogue) -> None:
        value = epilogue.apply(
            value, lambda view: view.base.load(lanes, count, view.strides[along])
        )
        target.base.write(value, count, target.strides[along])
        if ahead[1] is not None:
            (target.base + ahead[1]).prefetch(level=2)

    def move(counts: list[Int], source: View, target: View, epilogue: Epilogue) -> None:
        count = counts[along]
        if ahead[0] is not None:
            with k.loop(1 if along == across else count) as row:
                (source.base + ahead[0] + row * source.strides[along]).prefetch(level=2)
        if along == across:
            value = source.base.read(dtype, lanes, count, source.strides[along])
            store(value, count, target, epilogue)
            return
        square = transposed_square(k, source, along, counts, dtype)
        with k.loop(counts[across]) as i:
            place: tuple[Int, ...] = (*[0] * across, i)
            store(
                (square + i * lanes).load(lanes),
                count,
                target.shifted(*place),
                epilogue.shifted(*place),
            )

    def descend(axes: Sequence[int], counts: list[Int], *views: Any) -> None:
        """Each loop moves the views along its own axis, which keeps the inner ones short."""
        if not axes:
            move(counts, *views)
            return
        axis = axes[0]
        strips = k.whole_strips if axis == along == across else k.strips
        for start, count in strips(extents[axis], lanes if axis in (along, across) else 1):
            counts[axis] = count
            descend(axes[1:], counts, *(view.shifted(*[0] * axis, start) for view in views))

    with k.outlined():
        descend(order or target.order, [1] * len(extents), source, target, epilogue)


def _working_type(source: Pointer, target: Pointer, epilogue: Epilogue, transposes: bool) -> DType:
    """The type that elements have in registers on their way."""
    if epilogue.takes_sums:
        return I32
    if epilogue.stages or source.quantizer or target.quantizer:
        return F64 if F64 in (source.dtype, target.dtype) else F32
    if source.dtype == target.dtype and not (transposes and source.dtype.itemsize < I32.itemsize):
        return source.dtype
    if target.dtype.kind in "iu":
        return target.dtype if target.dtype.itemsize > I32.itemsize else I32
    return F64 if F64 in (source.dtype, target.dtype) else F32


def clear(k: Kernel, scratch: Pointer, size: Int) -> None:
    """Write `size` zeros, and more up to the end of the last vector."""
    zeros = k.zeros(scratch.dtype)
    with k.loop(0, size, zeros.lanes) as offset:
        (scratch + offset).store(zeros)
