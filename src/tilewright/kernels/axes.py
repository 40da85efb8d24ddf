"""Cuts arrays that are walked together into boxes, one for each task."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from tilewright.language.values import Int, Value, ceil_div, minimum
from tilewright.operations.specs import Shape

# What one core moves to and from memory, roughly. Only sums with other estimates depend on it.
BYTES_PER_SECOND = 3e10


class Axis(NamedTuple):
    size: int
    strides: Shape  # one for each array
    origin: int  # the innermost of the arrays' own axes that it stands for


def merge_axes(shape: Shape, strides: Sequence[Shape], apart: Collection[int] = ()) -> list[Axis]:
    """The fewest axes, one at least, that visit the same elements, in the first array's order.

    The axes in `apart` are kept as they are, even those of one element.
    """
    kept = [axis for axis, size in enumerate(shape) if size > 1 or axis in apart]
    merged: list[Axis] = []
    for axis in sorted(kept, key=lambda axis: -abs(strides[0][axis]) or -math.inf):
        inner = Axis(shape[axis], tuple(each[axis] for each in strides), axis)
        if merged and nests(merged[-1], inner) and not {axis, merged[-1].origin} & {*apart}:
            inner = inner._replace(size=merged.pop().size * inner.size)
        merged.append(inner)
    return merged or [Axis(1, (1,) * len(strides), -1)]


def nests(outer: Axis, inner: Axis) -> bool:
    """Whether in every array a step along `outer` goes on from where `inner` ends."""
    return outer.strides == tuple(stride * inner.size for stride in inner.strides)


class Boxes(NamedTuple):
    extents: tuple[Int, ...]  # of the whole
    sides: tuple[Int, ...]  # of a box that no edge cuts short

    def locate(self, task: Value) -> tuple[list[Int], list[Int]]:
        """The first index and the extents of a task's box."""
        origin: list[Int] = []
        for extent, side in zip(self.extents[:0:-1], self.sides[:0:-1], strict=True):
            count = ceil_div(extent, side)
            origin.insert(0, task % count * side)
            task //= count
        origin.insert(0, task * self.sides[0])
        columns = zip(self.extents, self.sides, origin, strict=True)
        return origin, [minimum(side, extent - start) for extent, side, start in columns]


def box_sides(axes: Sequence[Axis], elements: int) -> list[int]:
    """Sides that hold about this many elements, in runs that are long in every array.

    Each memory order in turn doubles the fastest of its axes that is not yet whole.
    """
    numbers = list(range(len(axes)))
    orders = [
        sorted(numbers, key=lambda i: abs(strides[i]))
        for strides in zip(*(axis.strides for axis in axes), strict=True)
        if all(strides)  # a broadcast array is small
    ]
    sides = [1] * len(axes)
    while any(is_open := [side < axis.size for side, axis in zip(sides, axes, strict=True)]):
        wanted = [next(i for i in order if is_open[i]) for order in orders or [numbers[::-1]]]
        for i in dict.fromkeys(wanted):
            if math.prod(sides) >= elements:
                return sides
            sides[i] = min(2 * sides[i], axes[i].size)
    return sides


def count_boxes(axes: Sequence[Axis], sides: Sequence[int]) -> int:
    return math.prod(ceil_div(axis.size, side) for axis, side in zip(axes, sides, strict=True))
