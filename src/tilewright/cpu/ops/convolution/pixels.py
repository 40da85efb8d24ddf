"""The pixels of a box as runs. Those of a run share their taps, so padding is never read."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from math import prod
from typing import NamedTuple

from tilewright.cpu.ops.convolution.bands import TAP_WORDS, Bands, list_taps
from tilewright.cpu.ops.convolution.destination import Writer
from tilewright.cpu.ops.convolution.problem import N, Problem, X, Y, Z
from tilewright.cpu.ops.convolution.source import ArrayLayout, PatchLayout
from tilewright.cpu.threading.program import Program
from tilewright.kernels.grids import Box, Grid
from tilewright.kernels.views import View
from tilewright.language.kernel import Kernel, nested
from tilewright.language.memory import Pointer
from tilewright.language.module import I64
from tilewright.language.values import Int, Value, minimum
from tilewright.operations.specs import dense_strides
from tilewright.symbolic.sizes import lesser

_RUN_WORDS = 8


class Line(NamedTuple):
    """One row of a pointwise layer is a single run, which needs no tables."""

    first: Int = 0
    stop: Int = 0
    strides: tuple[Int, ...] = ()  # in the source and in the target
    origin: Int = 0  # in the target

    def open(self, k: Kernel, box: Box, cells: View, writer: Writer) -> Line:
        return Line(0, box.extent[X], (cells.strides[X], writer.strides[X]), writer.origin)

    @contextmanager
    def each_run(self, k: Kernel) -> Iterator[Line]:
        yield self

    @contextmanager
    def each_tap(self, k: Kernel) -> Iterator[tuple[Int, Int]]:
        yield 0, 0

    def in_source(self, pixel: Value, rows: int) -> list[Value]:
        return self._offsets(pixel, rows, self.strides[0], 0)

    def in_target(self, pixel: Value, rows: int) -> list[Value]:
        return self._offsets(pixel, rows, self.strides[1], self.origin)

    def _offsets(self, pixel: Value, rows: int, stride: Int, origin: Int) -> list[Value]:
        start, last = pixel * stride + origin, minimum(self.stop - pixel - 1, rows - 1)
        return [start + r * stride for r in (*range(rows - 1), last)]


class Run(NamedTuple):
    first: Value
    stop: Value
    pixels: Pointer
    taps: Pointer
    taps_end: Value

    @contextmanager
    def each_tap(self, k: Kernel) -> Iterator[tuple[Int, Int]]:
        """Yields offsets into the source and into a panel's weights."""
        with k.loop(0, self.taps_end, TAP_WORDS) as tap:
            yield self.taps[tap], self.taps[tap + 1]

    def in_source(self, pixel: Value, rows: int) -> list[Value]:
        """The offset of each row of a tile."""
        entries = self.pixels + 2 * pixel
        return [entries[2 * r] for r in range(rows)]

    def in_target(self, pixel: Value, rows: int) -> list[Value]:
        return self._replace(pixels=self.pixels + 1).in_source(pixel, rows)


class Listed(NamedTuple):
    """A box whose pixels each have offsets of their own, so a tile may span rows and images."""

    bands: tuple[Bands, ...]
    runs: Pointer  # for each band in the box: its first and last pixel, and its taps by axis
    pixels: Pointer  # for each pixel: its offsets in the source and in the target
    taps: Pointer  # for each tap of one run: its offsets in the source and in the weights
    number: Int = 0  # how many runs there are, once they are listed

    def open(
        self,
        k: Kernel,
        box: Box,
        cells: View,
        writer: Writer,
        wanted: View | None = None,
        wants_any: Value | bool = True,
    ) -> Listed:
        """List the box's targets, or only those whose number in wanted[n, z, y, x] is above 0."""
        runs, listed = k.variable(0), k.variable(0)
        along = zip(self.bands, box.start[Z:], box.extent[Z:], strict=True)
        with k.when(wants_any), nested(bands.parts(k, *cells) for bands, *cells in along) as parts:
            first = listed.value
            with ExitStack() as loops:
                target = [loops.enter_context(k.loop(box.extent[N]))]
                source_offset, offset = target[N] * cells.strides[N], writer.offset(target)
                for axis, (part, bands) in enumerate(zip(parts, self.bands, strict=True), start=Z):
                    index = loops.enter_context(k.loop(part.first, part.stop))
                    target.append(index * bands.up + part.phase)
                    source_offset += index * cells.strides[axis]
                    offset += target[axis] * writer.strides[axis]
                with k.when(wanted is None or wanted.at(*target)[0] > 0):
                    entry = self.pixels + 2 * listed.value
                    entry[0], entry[1] = source_offset, offset
                    listed.value += 1
            stop = listed.value
            with k.when(stop > first):
                spare = self.pixels + 2 * stop  # a tile that overhangs repeats the last pixel
                spare[0], spare[1] = spare[-2], spare[-1]
                listed.value += 1
                run = self.runs + runs.value * _RUN_WORDS
                for word, value in enumerate([first, stop, *(t for p in parts for t in p.taps)]):
                    run[word] = value
                runs.value += 1
        return self._replace(number=runs.value)

    @contextmanager
    def each_run(self, k: Kernel) -> Iterator[Run]:
        """Yields each run. Its taps are listed once, so that each tile walks them in one loop."""
        with k.loop(self.number) as number:
            run = self.runs + number * _RUN_WORDS
            ranges = [(run[word], run[word + 1]) for word in range(2, _RUN_WORDS, 2)]
            taps = list_taps(k, self.bands, ranges, self.taps)
            yield Run(run[0], run[1], self.pixels, self.taps, taps * TAP_WORDS)


def most_rows(problem: Problem, grid: Grid) -> int:
    """The most rows that a box lists: its pixels, and one more after each run."""
    return grid.volume * problem.phases + _most_runs(problem, grid)


def plan_pixels(
    program: Program, problem: Problem, grid: Grid, layout: ArrayLayout | PatchLayout, matrix: int
) -> Line | Listed:
    """How a kernel will walk boxes. `matrix` is the size of one tap's weights in a panel."""
    p = problem
    if all(axis.is_plain for axis in p.axes) and p.cells[:X] == (1, 1, 1):
        return Line()
    tap_strides = dense_strides((*p.window, matrix), range(4))
    return Listed(
        bands=tuple(
            Bands.of(program, p.axes[axis], partial(layout.offset, axis), tap_strides[axis - Z])
            for axis in (Z, Y, X)
        ),
        runs=program.local(I64, _most_runs(p, grid) * _RUN_WORDS),
        pixels=program.local(I64, 2 * most_rows(p, grid)),
        taps=program.local(I64, TAP_WORDS * prod(p.window)),
    )


def _most_runs(problem: Problem, grid: Grid) -> int:
    columns = zip(problem.axes, grid.steps, strict=True)
    return prod(lesser(len(axis.bands), step * axis.up) for axis, step in columns)
