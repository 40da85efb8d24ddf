"""The tiles of a box, and their way from an array to the points."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from math import prod
from operator import add
from typing import NamedTuple

from tilewright.cpu.convolution.axes import Axis
from tilewright.cpu.convolution.boxes import Box, Grid, cut
from tilewright.cpu.convolution.problem import N, Problem, Z
from tilewright.cpu.convolution.source import InPlace, Patch, Staged, Whole
from tilewright.cpu.convolution.winograd.schemes import Scheme, spacing
from tilewright.cpu.convolution.winograd.transforms import (
    acts,
    combine,
    strided,
    temporary,
    transform,
)
from tilewright.cpu.program import Program
from tilewright.cpu.views import View
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel
from tilewright.language.lanes import fold
from tilewright.language.memory import Pointer
from tilewright.language.values import Int, Value, ceil_div, fma, maximum, minimum, select
from tilewright.operations.intake import Array
from tilewright.operations.specs import Shape


@dataclass(frozen=True)
class Tiling:
    """A scheme for each of z, y and x, laid over a problem."""

    problem: Problem
    schemes: tuple[Scheme, ...]

    @cached_property
    def spacings(self) -> Shape:
        return tuple(map(spacing, self.problem.axes[Z:]))

    @cached_property
    def periods(self) -> Shape:
        """The cells along n, z, y and x that a whole number of tiles covers."""
        return (1, *(s.cells * apart for s, apart in zip(self.schemes, self.spacings, strict=True)))

    @cached_property
    def points(self) -> int:
        return prod(scheme.points for scheme in self.schemes)

    def count(self, cells: Shape) -> int:
        """The tiles in a box of this extent."""
        columns = zip(cells, self.periods, (1, *self.spacings), strict=True)
        return prod(n // period * apart + min(n % period, apart) for n, period, apart in columns)

    @cached_property
    def tiles(self) -> int:
        return self.count(self.problem.cells)

    def grid(self, tiles: float, least: Shape = (1, 1, 1, 1)) -> Grid:
        """Boxes of about that many tiles."""
        sizes = tuple(map(ceil_div, self.problem.cells, self.periods))
        steps = cut(sizes, tiles * prod(sizes) / self.tiles, least=least).steps
        columns = zip(steps, self.periods, self.problem.cells, strict=True)
        return Grid(self.problem.cells, tuple(min(n * period, size) for n, period, size in columns))

    def transform_cycles(self, ends: Sequence[int]) -> float:
        """Between one vector's points and a tile of the given extent along z, y and x."""
        shape, cycles = list(ends), 12.0
        for axis in (2, 1, 0):
            if (points := self.schemes[axis].points) > 1:
                cycles += prod(shape) / shape[axis] * (0.75 * points + 0.55 * shape[axis] + 1)
            shape[axis] = points
        return cycles

    def layout(self, name: str, axes: Sequence[Axis], grid: Grid, channels: int) -> Whole | Patch:
        if self.problem.has_adjacent_channels(name):
            return Whole(self.problem, name, axes)
        return Patch(self.problem, name, axes, grid.steps, channels, dense=True)

    @property
    def walk(self) -> Walk:
        return Walk(self.periods[Z:], tuple(Fixed(1) if n == 1 else n for n in self.spacings))

    def __str__(self) -> str:
        return " x ".join(str(scheme) for scheme in self.schemes if scheme.points > 1)


class Walk(NamedTuple):
    periods: tuple[Int, ...]
    spacings: tuple[Int, ...]

    @contextmanager
    def tiles(self, k: Kernel, box: Box) -> Iterator[tuple[Value, list[Value]]]:
        """Yields each tile's number, and its first cell counted from the box's."""
        number = k.variable(0)
        with ExitStack() as nest:
            cell = [nest.enter_context(k.loop(box.extent[N]))]
            for extent, period, apart in zip(box.extent[Z:], *self, strict=True):
                start = nest.enter_context(k.loop(0, extent, period))
                is_dense = isinstance(apart, int)
                stop = minimum(start + apart, extent)
                cell.append(start if is_dense else nest.enter_context(k.loop(start, stop)))
            yield number.value, cell
            number.value += 1


class _ReadAxis(NamedTuple):
    sources: Int
    down: Int
    low: Int  # the least offset and the greatest
    high: Int
    spacing: Int
    step: Int  # in elements, from one of a tile's sources to the next


class Reader(NamedTuple):
    """Takes tiles of an array to their points."""

    source: InPlace | Staged
    origin: Int  # from a cell to its tile's first source
    axes: tuple[_ReadAxis, ...]

    @classmethod
    def of(cls, program: Program, layout: Whole | Patch, spacings: Shape) -> Reader:
        axes, origin = [], 0
        for i, apart in enumerate(spacings, start=Z):
            axis = layout.axes[i]
            low, high, step = axis.offsets[0], axis.offsets[-1], layout.cell_strides[i] // axis.down
            axes.append(
                _ReadAxis(
                    axis.sources,
                    axis.down,
                    low,
                    high,
                    Fixed(1) if apart == 1 else apart,
                    step * apart,
                )
            )
            origin += layout.offset(i, low)
        return cls(layout.source(program), origin, tuple(axes))

    def read(
        self,
        k: Kernel,
        walk: Walk,
        matrices: Sequence[Array],
        box: Box,
        channel: Int,
        channels: Int,
        points: View,
    ) -> Value:
        """Fill points[point, tile, channel], and return the number of tiles."""
        cells = self.source.open(k, box, channel, channels)
        dtype, (along_z, along_y, along_x) = cells.base.dtype, self.axes
        lanes, zero, zeros, total = (
            k.lanes(dtype),
            k.zeros(dtype),
            k.zeros_in_memory(dtype),
            k.variable(0),
        )
        shape = [matrices[0].shape[1], matrices[1].shape[1], len(matrices[2])]
        # What no target of the box needs counts as padding too, since a patch does not hold it.
        stops = [
            minimum(axis.sources, (start + extent - 1) * axis.down + axis.high + 1)
            for axis, start, extent in zip(self.axes, box.start[Z:], box.extent[Z:], strict=True)
        ]
        stops = [maximum(stop, 0) for stop in stops]
        with walk.tiles(k, box) as (number, cell):
            total.value = number + 1
            z, y, x = (
                (c + start) * a.down + a.low
                for c, start, a in zip(cell[Z:], box.start[Z:], self.axes, strict=True)
            )
            for c, count in k.strips(channels, lanes):
                target = strided(points.shifted(0, number, c), [len(m) for m in matrices])
                rows = temporary(k, dtype, shape) if any(map(acts, matrices[:2])) else target
                with k.loops(*shape[:2]) as (i, j):
                    has_row = (z + i * along_z.spacing).within(stops[0]) & (
                        y + j * along_y.spacing
                    ).within(stops[1])
                    width = select(has_row, k.integer(stops[2]), 0)
                    row = cells.at(*cell, c) + (self.origin + i * along_z.step + j * along_y.step)
                    line = [
                        zeros.unless(
                            (x + n * along_x.spacing).within(width), row + n * along_x.step
                        ).load(lanes, count)
                        for n in range(matrices[2].shape[1])
                    ]
                    for n, value in enumerate(combine(matrices[2], line, zero)):
                        rows.at(i, j, n).store(value)
                transform(k, {1: matrices[1], 0: matrices[0]}, rows, shape, target)
        return total.value


class Watch:
    """Raises the program's alarm if a result is not finite.

    A transform would spread such a value over its whole tile, so the call is then done directly.
    """

    def __init__(self, k: Kernel, alarm: Pointer, like: Value) -> None:
        self._k, self._alarm, self._sum = k, alarm, k.variable(like)

    def see(self, values: Sequence[Value]) -> None:
        self._sum.value = fma(sum(values[1:], values[0]), 0, self._sum.value)

    def report(self) -> None:
        total = fold(self._sum.value, add)
        with self._k.when(total.differs(total)):
            self._alarm.atomic("or", 1)
