"""Fits the axes of a problem to threads: sorted by stride, merged, and read in vectors.

These functions take a kernel's whole tree of arguments, and change every view and iota in it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

from tilewright.cuda.views import ZERO, Iota, View
from tilewright.kernels.axes import merge_in_order
from tilewright.kernels.views import changed_in, find_in
from tilewright.language.arguments import Fixed
from tilewright.language.gpu import VECTOR_BYTES

Tree = TypeVar("Tree")

_STACKED = 4  # elements that a thread takes along an outer axis


def strides_of(part: View | Iota) -> list[int]:
    return _known(part.strides)


def merge_axes(
    tree: Tree, shape: Sequence[int], groups: Sequence[Sequence[int]]
) -> tuple[Tree, list[list[int]]]:
    """The tree along the axes of each group in turn, and each group's sizes.

    Neighbours in a group become one axis if every view allows it. A group keeps at least one axis.
    """
    everyone = [strides_of(part) for part in find_in(tree, View, Iota)]
    merged = [merge_in_order(shape, everyone, group) for group in groups]
    picks = [axis.origin for axes in merged for axis in axes]

    def along_picks(part: Any) -> Any:
        strides = (0 if axis < 0 else part.strides[axis] for axis in picks)
        return part._replace(strides=tuple(stride or ZERO for stride in strides))

    return changed_in(tree, along_picks, View, Iota), [
        [axis.size for axis in axes] for axes in merged
    ]


def in_vectors(
    tree: Tree, lead: View, sizes: Sequence[int], most: int = 8
) -> tuple[Tree, list[int], int]:
    """The tree with lanes along the last of the sizes that are returned, and how many lanes.

    The given sizes are those of its first axes. If a thread cannot take neighbours, it takes
    elements from along an outer axis: they share its arithmetic on indices, and wait together.
    """
    last = len(sizes) - 1
    lanes = widest_lanes(tree, lead, last, sizes[last], most)
    outer = [a for a in range(last) if sizes[a] % _STACKED == 0 and _allows_lanes(tree, a)]
    if lanes > 1 or not outer:
        return with_lanes(tree, last, lanes), list(sizes), lanes
    axis, length = outer[0], sizes[outer[0]] // _STACKED

    def stacked(part: Any) -> Any:
        strides, leap = part.strides, part.strides[axis] * length or ZERO
        return part._replace(strides=(*strides[: last + 1], leap, *strides[last + 1 :]))

    sizes = [*sizes[:axis], length, *sizes[axis + 1 :], _STACKED]
    return with_lanes(changed_in(tree, stacked, View, Iota), last + 1, _STACKED), sizes, _STACKED


def widest_lanes(tree: object, lead: View, axis: int, size: int, most: int = 8) -> int:
    """How many neighbours along an axis a thread should take, so that `lead` loads them as one."""
    if not _allows_lanes(tree, axis):
        return 1
    lanes = min(most, VECTOR_BYTES // lead.base.dtype.itemsize)
    while lanes > 1 and (size % lanes or not _loads_as_one(lead, axis, lanes)):
        lanes //= 2
    return lanes


def with_lanes(tree: Tree, axis: int, lanes: int) -> Tree:
    """The tree for threads that each take so many neighbours along an axis."""

    def with_lane_stride(part: Any) -> Any:
        stride = int(part.strides[axis]) if lanes > 1 else 0
        if isinstance(part, Iota):
            return part._replace(lane=stride or ZERO)
        lane = Fixed(1) if stride and _loads_as_one(part, axis, lanes) else stride or ZERO
        return part._replace(lane=lane, is_aligned=True)  # which would only split the kernel's key

    changed: Tree = changed_in(tree, with_lane_stride, View, Iota)
    return changed


def _allows_lanes(tree: object, axis: int) -> bool:
    return not any(iota.is_scalar and strides_of(iota)[axis] for iota in find_in(tree, Iota))


def _loads_as_one(view: View, axis: int, lanes: int) -> bool:
    others = _known((*view.strides, *view.inner, view.origin))
    period = min(lanes, VECTOR_BYTES // view.base.dtype.itemsize)
    return view.is_aligned and others.pop(axis) == 1 and not any(n % period for n in others)


def _known(numbers: Iterable[Any]) -> list[int]:
    """The numbers as integers, which they all are while a plan is made."""
    return list(map(int, numbers))
