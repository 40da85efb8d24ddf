"""Boxes of indices, and the grids that cut a whole problem into them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from math import floor, prod
from operator import add
from typing import NamedTuple

from tilewright.language.arguments import Fixed
from tilewright.language.values import Int, Value, ceil_div, minimum
from tilewright.operations.specs import Shape
from tilewright.symbolic.sizes import greater, is_same, is_same_shape, lesser

_FEW_PARTS = 8  # with more, a last one that is short leaves the threads little to wait for


class Box(NamedTuple):
    """The first index and the number of indices along each axis."""

    start: tuple[Int, ...]
    extent: tuple[Int, ...]

    @property
    def ranges(self) -> list[tuple[Int, Int]]:
        """The start and the stop along each axis."""
        return [(start, start + extent) for start, extent in zip(*self, strict=True)]

    def split(self, axes: int) -> tuple[Box, Box]:
        """The box along the first so many axes, and the box along the others."""
        return Box(*(part[:axes] for part in self)), Box(*(part[axes:] for part in self))

    def scaled(self, factors: Sequence[Int], limits: Sequence[Int]) -> Box:
        """The same box in smaller units, cut off at the limits."""
        start = [first * factor for first, factor in zip(self.start, factors, strict=True)]
        columns = zip(self.extent, factors, limits, start, strict=True)
        return Box(tuple(start), tuple(minimum(e * f, limit - s) for e, f, limit, s in columns))

    def part(self, steps: Sequence[Int], number: Value) -> Box:
        """One of the boxes of `steps` that cover this one, numbered with the last axis fastest."""
        offsets: list[Int] = []
        for size, step in zip(self.extent[:0:-1], steps[:0:-1], strict=True):
            count = ceil_div(size, step)
            offsets.insert(0, number % count * step)
            number = number // count
        offsets.insert(0, number * steps[0])
        columns = zip(self.extent, steps, offsets, strict=True)
        extent = tuple(minimum(step, size - offset) for size, step, offset in columns)
        return Box(tuple(map(add, offsets, self.start)), extent)


class Grid(NamedTuple):
    """Boxes of `steps` indices, smaller at the far edges, numbered with the last axis fastest."""

    sizes: Shape
    steps: Shape

    @classmethod
    def each(cls, *sizes: int) -> Grid:
        """The grid with a box for each index."""
        return cls(sizes, (Fixed(1),) * len(sizes))

    def times(self, inner: Grid) -> Grid:
        """The grid that pairs each box with each of another grid's. `Box.split` parts them."""
        return Grid((*self.sizes, *inner.sizes), (*self.steps, *inner.steps))

    def stretched(self, sizes: Shape, granules: Iterable[int] = ()) -> Grid:
        """The like cut of symbolic sizes, for a grid that was chosen for their nominal values.

        Boxes keep about their volume, and their number along an axis stays a multiple of what
        evened out the threads. Steps stay multiples of the `granules`, those of the last axes.
        """
        if is_same_shape(sizes, self.sizes):
            return self
        granules, steps = [*[1] * len(sizes), *granules][-len(sizes) :], list[int]()
        # Axes that are whole stay so, unless all are.
        first = next(axis for axis, size in enumerate(sizes) if not is_same(size, 1))
        for axis in reversed(range(len(sizes))):
            old, step, size = self.sizes[axis], self.steps[axis], sizes[axis]
            volumes = size * prod(steps), old * prod(self.steps[axis + 1 :])
            if is_same(*volumes) or 1 == step < old:
                steps.insert(0, step)
            elif step >= old and (axis != first or self.boxes > 1):
                steps.insert(0, size)
            else:
                parts = _scaled(ceil_div(old, step), *volumes)
                steps.insert(0, lesser(size, round_up(ceil_div(size, parts), granules[axis])))
        return Grid(sizes, tuple(steps))

    def split(self, axes: int) -> tuple[Grid, Grid]:
        """The grid along the first so many axes, and the grid along the others."""
        return Grid(*(part[:axes] for part in self)), Grid(*(part[axes:] for part in self))

    @property
    def boxes(self) -> int:
        """The number of boxes."""
        return prod(map(ceil_div, self.sizes, self.steps))

    @property
    def volume(self) -> int:
        """The number of indices in a box that no edge cuts short."""
        return prod(self.steps)

    def box(self, number: Value) -> Box:
        return Box((0,) * len(self.sizes), self.sizes).part(self.steps, number)

    def number(self, box: Box) -> Int:
        """The inverse of `box`."""
        number: Int = 0
        for start, size, step in zip(box.start, self.sizes, self.steps, strict=True):
            number = number * ceil_div(size, step) + start // step
        return number


def _scaled(parts: int, new: int, old: int) -> int:
    """About `parts * new / old`, as a multiple of the parts if they are few, and one at least."""
    unit = min(parts, _FEW_PARTS)
    return unit * greater(1, (2 * parts * new + unit * old) // (2 * unit * old))


def even_step(size: int, most: float, granule: int = 1) -> int:
    """A multiple of `granule`, of about `most` at most, that cuts `size` into near-equal parts."""
    parts = ceil_div(size, greater(granule, floor(most)))
    return lesser(size, round_up(ceil_div(size, parts), granule))


def round_up(number: int, granule: int) -> int:
    return ceil_div(number, granule) * granule


def cut(sizes: Shape, volume: float, granule: int = 1, least: Shape = (1, 1, 1, 1)) -> Grid:
    """Boxes of about `volume` indices that are as long as they can be along the last axes.

    Their rows are a multiple of `granule` long. `least` holds back some depth along each axis, for
    where a box is read with a halo.
    """
    steps: list[int] = []
    for axis in reversed(range(len(sizes))):
        held_back = prod(map(min, least[:axis], sizes[:axis]))
        most = max(least[axis], volume / held_back)
        steps.insert(0, even_step(sizes[axis], most, 1 if steps else granule))
        volume /= steps[0]
    return Grid(sizes, tuple(steps))


def runs(sizes: Shape, volume: int) -> Grid:
    """Boxes of about this volume whose indices are consecutive in C order."""
    inner = [prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    return Grid(sizes, tuple(even_step(n, volume // i) for n, i in zip(sizes, inner, strict=True)))
