"""How tiles cover a problem and its boxes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

from tilewright.cpu.gemm.panels import padded_pitch
from tilewright.cpu.machine import rates
from tilewright.cpu.ops.convolution.problem import N, Problem, Z
from tilewright.cpu.ops.convolution.winograd.schemes import Scheme, spacing
from tilewright.cpu.threading.program import Program
from tilewright.kernels.grids import Box, Grid, cut, round_up
from tilewright.kernels.views import View
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.values import Int, Value, ceil_div, minimum
from tilewright.operations.specs import Shape
from tilewright.symbolic.sizes import lesser


@dataclass(frozen=True)
class Tiling:
    """A scheme for each of z, y and x, laid over a problem."""

    problem: Problem
    schemes: tuple[Scheme, ...]

    @cached_property
    def nominal(self) -> Tiling:
        """The same schemes, over the problem that estimates and schedules are made for."""
        problem = self.problem.nominal
        return self if problem is self.problem else Tiling(problem, self.schemes)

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

    @cached_property
    def error_growth(self) -> float:
        return prod(scheme.error_growth for scheme in self.schemes)

    def count(self, cells: Shape) -> int:
        """The number of tiles in a box of this extent."""
        columns = zip(cells, self.periods, (1, *self.spacings), strict=True)
        return prod(n // each * apart + lesser(n % each, apart) for n, each, apart in columns)

    @cached_property
    def tiles(self) -> int:
        return self.count(self.problem.cells)

    def grid(self, tiles: float) -> Grid:
        """Boxes of about so many tiles."""
        sizes = tuple(map(ceil_div, self.problem.cells, self.periods))
        steps = cut(sizes, tiles * prod(sizes) / self.tiles).steps
        columns = zip(steps, self.periods, self.problem.cells, strict=True)
        return Grid(self.problem.cells, tuple(min(n * period, size) for n, period, size in columns))

    def transform_cycles(self, ends: Sequence[int]) -> float:
        """The cycles between one vector's points and a tile of some extent along z, y and x."""
        shape, cycles = list(ends), rates.NEST
        for axis in (2, 1, 0):
            if (points := self.schemes[axis].points) > 1:
                line = 2 * rates.FMA * points + (rates.LOAD + rates.ALU) * shape[axis] + rates.COPY
                cycles += prod(shape) / shape[axis] * line
            shape[axis] = points
        return cycles + (rates.PARTIAL_SUM + rates.LOAD) * self.points

    def reading_cycles(self, ends: Sequence[int]) -> float:
        """The cycles of `transform_cycles`, and those to find each source."""
        return self.transform_cycles(ends) + 2 * rates.FMA * self.points

    def pitch(self, channels: int) -> int:
        """The number of elements from one tile's channels to the next's, at one point."""
        return padded_pitch(round_up(channels, self.problem.lanes), self.problem.dtype)

    def scratch(self, program: Program, tiles: int, pitch: int) -> View:
        """A task's room for [point, tile, channel], and one more element for a tile to overhang."""
        dtype = self.problem.dtype
        matrix = padded_pitch(tiles * pitch, dtype)
        base = program.local(dtype, self.points * matrix + 1)
        return View(base, (matrix, Fixed(pitch), Fixed(1)))

    @property
    def walk(self) -> Walk:
        return Walk(self.periods[Z:], tuple(Fixed(1) if n == 1 else n for n in self.spacings))

    def __str__(self) -> str:
        return " x ".join(str(scheme) for scheme in self.schemes if scheme.points > 1)


class Walk(NamedTuple):
    periods: tuple[Int, ...]
    spacings: tuple[Int, ...]

    @contextmanager
    def tiles(
        self, k: Kernel, box: Box, kept: Pointer | None = None
    ) -> Iterator[tuple[Value, list[Value]]]:
        """Yields each tile's number, and its first cell counted from the box's.

        Tiles whose byte in `kept` is zero are left out, and get no number.
        """
        seen, number = k.variable(0), k.variable(0)
        with ExitStack() as nest:
            cell = [nest.enter_context(k.loop(box.extent[N]))]
            for extent, period, apart in zip(box.extent[Z:], *self, strict=True):
                start = nest.enter_context(k.loop(0, extent, period))
                is_dense = isinstance(apart, int)
                stop = minimum(start + apart, extent)
                cell.append(start if is_dense else nest.enter_context(k.loop(start, stop)))
            with k.when(kept is None or kept[seen.value] > 0):
                yield number.value, cell
                number.value += 1
            seen.value += 1
