"""Cutting arrays into boxes. Along one axis, a box is a `range`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import Any, TypeAlias

import numpy as np

from tilewright.operations.intake import Array
from tilewright.operations.specs import Shape

Box: TypeAlias = tuple[range, ...]
Cuts: TypeAlias = tuple[range, ...]  # the chunks of one axis, from end to end
Grid: TypeAlias = Sequence[Cuts]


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


def moved_positions(positions: Array, source: Box, target: Box) -> Array:
    """Flat positions in one box as those in another, or -1 for what either box lacks."""
    size = np.prod(shape_of(source), dtype=np.int64)
    is_held, moved = (positions >= 0) & (positions < size), np.zeros_like(positions)
    step = 1
    for old, new in zip(reversed(source), reversed(target), strict=True):
        positions, place = np.divmod(positions, len(old))
        place = place + (old.start - new.start)
        is_held = is_held & (place >= 0) & (place < len(new))
        moved, step = moved + place * step, step * len(new)
    return np.where(is_held, moved, -1)
