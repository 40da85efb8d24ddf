"""Cutting arrays into boxes. Along one axis, a box is a `range`."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewright.operations.intake import Array
from tilewright.operations.specs import Shape

Box: TypeAlias = tuple[range, ...]
Cuts: TypeAlias = tuple[range, ...]  # the chunks of one axis, from end to end
Grid: TypeAlias = Sequence[Cuts]


class Kept(NamedTuple):
    """The part of an axis that a block holds: a range, or the whole axis but for a gap.

    Padding that wraps reads the two ends of an axis, so they need not have the middle between them.
    """

    hull: range
    gap: range = range(0)

    @property
    def size(self) -> int:
        return len(self.hull) - len(self.gap)

    @property
    def run(self) -> range:
        """The same elements as one range, of the axis followed by a copy of itself."""
        return range(self.gap.stop, self.hull.stop + self.gap.start) if self.gap else self.hull

    def place(self, element: Any) -> Any:
        """Where the block has an element of the axis, or each of an array of them."""
        return element - self.hull.start - len(self.gap) * (element >= self.gap.stop)

    def element(self, place: Any) -> Any:
        """The inverse of `place`."""
        return place + self.hull.start + len(self.gap) * (place >= self.gap.start)


def cut_at(edges: Iterable[int], size: int) -> Cuts:
    """An axis cut at the edges that lie inside it. No part is empty unless the axis is."""
    inner = sorted({edge for edge in edges if 0 < edge < size})
    return tuple(range(start, stop) for start, stop in pairwise([0, *inner, size]))


def edges_of(cuts: Cuts) -> list[int]:
    return [part.start for part in cuts[1:]]


def grid_of(chunks: Sequence[Sequence[int]]) -> list[Cuts]:
    return [cut_at(accumulate(sizes), sum(sizes)) for sizes in chunks]


def uncut(shape: Shape) -> list[Cuts]:
    return [(range(size),) for size in shape]


def shape_of(box: Box) -> Shape:
    return tuple(map(len, box))


def replaced(values: Sequence[Any], axis: int, value: Any) -> tuple[Any, ...]:
    return (*values[:axis], value, *values[axis + 1 :])


def broadcast_box(box: Box, shape: Shape) -> Box:
    """The part of an array of this shape that broadcasts to the box."""
    trailing = box[len(box) - len(shape) :]
    return tuple(range(1) if n == 1 else part for n, part in zip(shape, trailing, strict=True))


def slices_in(inner: Box, outer: Box) -> tuple[slice, ...]:
    """Where one box lies in an array that holds the other."""
    pairs = zip(inner, outer, strict=True)
    return tuple(slice(part.start - home.start, part.stop - home.start) for part, home in pairs)


def moved_positions(positions: Array, source: Sequence[Kept], target: Sequence[Kept]) -> Array:
    """Flat positions in one part of an array as those in another, or -1 for what either lacks."""
    is_held = (positions >= 0) & (positions < math.prod(part.size for part in source))
    moved, step = np.zeros_like(positions), 1
    for old, new in zip(reversed(source), reversed(target), strict=True):
        positions, place = np.divmod(positions, old.size)
        element = old.element(place)
        place = new.place(element)
        is_held = is_held & (place >= 0) & (place < new.size) & (new.element(place) == element)
        moved, step = moved + place * step, step * new.size
    return np.where(is_held, moved, -1)
