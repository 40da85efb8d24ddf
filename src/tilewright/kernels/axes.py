"""Merges the axes of arrays that are walked together, and cuts them into boxes."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from tilewright.kernels.grids import Grid
from tilewright.operations.specs import Shape
from tilewright.symbolic.traces import nominal

GRANULE = 64  # elements; whole vectors of any type


class Axis(NamedTuple):
    """One or more adjacent axes that every array steps through as one."""

    size: int
    strides: Shape  # in elements, one for each array
    origin: int  # the innermost of the arrays' own axes that it stands for, or -1 for none


def merge_axes(shape: Shape, strides: Sequence[Shape], apart: Collection[int] = ()) -> list[Axis]:
    """The fewest axes, one at least, that visit the same elements, in the first array's order.

    The axes in `apart` are kept as they are, even those of one element.
    """
    return merge_in_order(shape, strides, by_stride(strides[0], range(len(shape))), apart)


def merge_in_order(
    shape: Sequence[int],
    strides: Sequence[Sequence[int]],
    order: Iterable[int],
    apart: Collection[int] = (),
) -> list[Axis]:
    """Like `merge_axes`, for some of the axes in a given order, the outermost first."""
    merged: list[Axis] = []
    for axis in (axis for axis in order if shape[axis] != 1 or axis in apart):
        inner = Axis(shape[axis], tuple(each[axis] for each in strides), axis)
        if merged and nests(merged[-1], inner) and not {axis, merged[-1].origin} & {*apart}:
            inner = inner._replace(size=merged.pop().size * inner.size)
        merged.append(inner)
    return merged or [Axis(1, (1,) * len(strides), -1)]


def by_stride(strides: Sequence[int], axes: Iterable[int]) -> list[int]:
    """The axes from slowest to fastest. One along which the array is broadcast counts as slow."""
    return sorted(axes, key=lambda axis: -abs(strides[axis]) or -math.inf)


def fastest_axis(strides: Sequence[int], shape: Sequence[int], axes: Iterable[int]) -> int | None:
    """The fastest of the axes that are longer than one element, if any is."""
    long_axes = by_stride(strides, (axis for axis in axes if shape[axis] > 1))
    return long_axes[-1] if long_axes else None


def nests(outer: Axis, inner: Axis) -> bool:
    """Whether in every array a step along `outer` goes on from where `inner` ends."""
    return outer.strides == tuple(stride * inner.size for stride in inner.strides)


def cut_axes(axes: Sequence[Axis], elements: int) -> Grid:
    """Boxes of about this many elements, in runs that are long in every array.

    Each memory order in turn doubles the fastest of its axes that is not yet whole.
    """
    given, axes, numbers = axes, nominal(axes), list(range(len(axes)))
    orders = [
        sorted(numbers, key=lambda i: abs(strides[i]))
        for strides in zip(*(axis.strides for axis in axes), strict=True)
        if all(strides)  # a broadcast array is small
    ]
    sizes, steps = [axis.size for axis in axes], [1] * len(axes)
    while steps != sizes and math.prod(steps) < elements:
        wanted = [next(i for i in o if steps[i] < sizes[i]) for o in orders or [numbers[::-1]]]
        for i in dict.fromkeys(wanted):
            if math.prod(steps) < elements:
                steps[i] = min(2 * steps[i], sizes[i])
    return Grid(tuple(sizes), tuple(steps)).stretched(tuple(a.size for a in given), [GRANULE])
