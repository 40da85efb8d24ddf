"""Direct convolution with vectors along the output channels. A row of the tile is a pixel.

Each row has a pointer of its own, so a tile may span rows and images. Pixels are listed band by
band, so that all in one tile share their taps, and padding is never read.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product
from math import prod
from typing import NamedTuple

from tilewright.cpu.convolution import costs
from tilewright.cpu.convolution.bands import Bands
from tilewright.cpu.convolution.boxes import Box, Grid, balanced, cut, even_step
from tilewright.cpu.convolution.knob import knob
from tilewright.cpu.convolution.problem import C, N, Problem, X, Y, Z
from tilewright.cpu.convolution.sink import Outlet, Sink, is_buffered, operands_in_place, plan_sink
from tilewright.cpu.convolution.source import InPlace, Patch, Staged, Whole, halo_depths
from tilewright.cpu.convolution.tile import Panels, Tile
from tilewright.cpu.convolution.weights import pack_panels, packing_cycles
from tilewright.cpu.program import Program
from tilewright.cpu.views import View
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.module import I64
from tilewright.language.values import Int, Value, ceil_div, minimum, select
from tilewright.operations.specs import dense_strides
from tilewright.runtime.arrays import CACHE_LINE
from tilewright.runtime.plan import Proposal

_FEW_CHANNELS = 4  # up to here, the loop over them is unrolled
_MOST_STRIDED_CHANNELS = 16  # beyond this, channels that lie far apart are staged
_RUN_WORDS = 8
_TILES_AHEAD = 2  # how far prefetching runs in front


def propose(problem: Problem) -> Iterator[Proposal]:
    schedule = _Schedule(problem)
    is_few = problem.inputs <= _FEW_CHANNELS
    name = "pointwise" if prod(problem.window) == 1 else "few-channel" if is_few else "direct"
    details = {
        "tile": schedule.panels,
        "source": "staged" if schedule.is_staged else "in place",
        "target": "through scratch" if is_buffered(problem) else "in place",
    }
    yield Proposal(name, costs.seconds(schedule.cycles), schedule.build, details)


@dataclass(frozen=True)
class _Schedule:
    problem: Problem

    @cached_property
    def panels(self) -> Panels:
        return Panels.choose(self.problem.machine.target, self.problem.dtype, self.problem.outputs)

    @property
    def is_staged(self) -> bool:
        problem = self.problem
        is_apart = not problem.has_adjacent_channels(problem.source)
        return is_apart and problem.inputs > _MOST_STRIDED_CHANNELS

    @cached_property
    def cycles(self) -> float:
        p = self.problem
        steps = prod(axis.products for axis in p.axes) * p.inputs
        stores = p.target_pixels * (1.5 * ceil_div(p.outputs, p.lanes) + 3)
        arithmetic = p.groups * (steps * self.panels.cycles(p.outputs) + stores)
        weights = costs.traffic(p.machine, p.weight_count * p.dtype.itemsize)
        cycles = costs.overlapped(arithmetic, costs.array_traffic(p) + weights)
        if self.is_staged:
            read = min(p.source_pixels, p.target_pixels * prod(p.window))
            cycles += p.groups * read * costs.moving(p, p.source, p.inputs, to_rows=False)
        if is_buffered(p):
            cycles += (
                p.groups * p.target_pixels * costs.moving(p, p.target, p.outputs, to_rows=False)
            )
        return cycles + (0 if p.is_prepared else packing_cycles(p))

    @cached_property
    def chunk(self) -> int:
        """The input channels whose weights, for one panel, stay in the cache for a whole box."""
        p = self.problem
        line = prod(p.window) * self.panels.width * p.dtype.itemsize
        return even_step(
            p.inputs, p.machine.caches.l2 * knob("chunk", 0.25) / line, CACHE_LINE // 4
        )

    def partition(self) -> tuple[Grid, int]:
        """The boxes, and the panels of one task. Neither changes the order of any sum."""
        p, width, item = self.problem, self.panels.width, self.problem.dtype.itemsize
        panels, cells, l2 = ceil_div(p.outputs, width), prod(p.cells), p.machine.caches.l2
        tasks = costs.wanted_tasks(p.machine, self.cycles)
        fits = prod(p.window) * p.inputs * p.outputs * item <= l2 / 2
        # A box's source stays in L2 for all its panels; the larger, the more each weight is used.
        cell_bytes = item * (
            p.inputs * prod(min(a.down, a.window) for a in p.axes) + p.phases * width
        )
        volume = min(
            max(l2 * knob("box", 0.3) / cell_bytes, 8 * self.panels.rows),
            knob("fit", 192) if fits else knob("nofit", 400),
        )
        if self.is_staged or is_buffered(p) or fits:
            volume = min(volume, max(cells * p.groups / tasks, 8 * self.panels.rows))
        granule = p.lanes * 3 if self.is_staged or is_buffered(p) else self.panels.rows
        least = halo_depths(p.axes, times=2 * self.is_staged)
        grid = balanced(lambda size: cut(p.cells, size, granule, least), volume, p.machine.threads)
        return grid, even_step(panels, panels / ceil_div(tasks, grid.boxes * p.groups))

    def build(self) -> Program:
        p, panels = self.problem, self.panels
        program = Program(p.operation, p.machine.target)
        program.in_place = operands_in_place(p)
        grid, panels_per_task = self.partition()
        layout = (
            Patch(p, p.source, p.axes, grid.steps, p.inputs)
            if self.is_staged
            else Whole(p, p.source, p.axes)
        )
        tap_strides = dense_strides((*p.window, p.inputs * panels.width), range(4))
        bands = tuple(
            Bands.of(program, p.axes[axis], partial(layout.offset, axis), tap_strides[axis - Z])
            for axis in (Z, Y, X)
        )
        runs = prod(
            min(len(a.bands), step * a.up) for a, step in zip(p.axes, grid.steps, strict=True)
        )
        rows = grid.volume * p.phases + runs
        is_chunked = self.chunk < p.inputs
        weight_bytes = p.weight_count * p.dtype.itemsize
        blocks = Grid((p.groups, p.outputs), (1, panels_per_task * panels.width))
        kernel = _Direct(
            panels=panels,
            source=layout.source(program),
            sink=plan_sink(program, p, grid.steps, panels.width),
            weights=pack_panels(program, p, panels.width),
            panel_size=prod(p.window) * p.inputs * panels.width,
            inputs=Fixed(p.inputs) if p.inputs <= _FEW_CHANNELS else p.inputs,
            chunk=self.chunk if is_chunked else None,
            sums=program.local(p.dtype, rows * panels.width) if is_chunked else None,
            prefetches=bool(knob("pf", 1)) and weight_bytes > p.machine.caches.l2 / 2,
            bands=bands,
            runs=program.local(I64, runs * _RUN_WORDS),
            pixels=program.local(I64, 2 * rows),
        )
        program.step(_emit, grid.boxes * blocks.boxes, kernel, grid, blocks)
        return program


def _emit(k: Kernel, task: Value, kernel: _Direct, grid: Grid, blocks: Grid) -> None:
    box = grid.box(task // blocks.boxes)
    (group, first), (_, channels) = blocks.box(task % blocks.boxes)
    outputs, width = blocks.sizes[1], kernel.panels.width
    cells = kernel.source.open(k, box, group * kernel.inputs, kernel.inputs)
    runs = kernel.list_pixels(k, box, cells, kernel.sink.open(box, 0))
    with k.loop(first, first + channels, width) as output:
        panel = group * ceil_div(outputs, width) + output // width
        channel = group * outputs + output
        outlet, weights = kernel.sink.open(box, channel), kernel.weights + panel * kernel.panel_size
        for count in kernel.panels.each_width(k, output + width >= outputs):
            with k.apart():
                kernel.compute_panel(k, runs, cells, weights, outlet, count)
        kernel.sink.close(k, box, channel, minimum(outputs - output, width))


class _Direct(NamedTuple):
    panels: Panels
    source: InPlace | Staged
    sink: Sink
    weights: Pointer
    panel_size: Int
    inputs: Int
    chunk: Int | None
    sums: Pointer | None  # between chunks
    prefetches: bool
    bands: tuple[Bands, ...]
    runs: Pointer  # for each band in the box: its first and last pixel, and its taps
    pixels: Pointer  # for each pixel: its offsets in the source and in the outlet

    def list_pixels(self, k: Kernel, box: Box, cells: View, outlet: Outlet) -> Value:
        """Fill `runs` and `pixels`, and return the number of runs."""
        runs, listed = k.variable(0), k.variable(0)
        with ExitStack() as nest:
            parts = [
                nest.enter_context(bands.parts(k, box.start[axis], box.extent[axis]))
                for axis, bands in enumerate(self.bands, start=Z)
            ]
            first = listed.value
            with ExitStack() as loops:
                cell = [loops.enter_context(k.loop(box.extent[N]))]
                source_offset, offset = cell[N] * cells.strides[N], outlet.offset(cell)
                for axis, (part, bands) in enumerate(zip(parts, self.bands, strict=True), start=Z):
                    index = loops.enter_context(k.loop(part.first, part.stop))
                    source_offset += index * cells.strides[axis]
                    offset += (
                        index * (bands.up * outlet.strides[axis])
                        + part.phase * outlet.strides[axis]
                    )
                entry = self.pixels + 2 * listed.value
                entry[0], entry[1] = source_offset, offset
                listed.value += 1
            stop = listed.value
            spare = self.pixels + 2 * stop  # a tile that overhangs repeats the last pixel
            spare[0], spare[1] = spare[-2], spare[-1]
            listed.value += 1
            run = self.runs + runs.value * _RUN_WORDS
            for word, value in enumerate([first, stop, *(t for part in parts for t in part.taps)]):
                run[word] = value
            runs.value += 1
        return runs.value

    def compute_panel(
        self, k: Kernel, runs: Value, cells: View, weights: Pointer, outlet: Outlet, count: int
    ) -> None:
        lanes, width = self.panels.lanes, self.panels.width
        chunk = self.inputs if self.chunk is None else self.chunk
        with k.loop(0, self.inputs, chunk) as first:
            depth = self.inputs if self.chunk is None else minimum(self.inputs - first, chunk)
            is_last = first + chunk >= self.inputs
            following = select(is_last, self.panel_size - first * width, k.integer(chunk * width))
            turn = k.variable(0)
            with k.loop(runs) as number:
                run = self.runs + number * _RUN_WORDS
                for pixel, rows in self.panels.each_height(k, run[0], run[1]):
                    entries = self.pixels + 2 * pixel
                    tile = Tile(k, weights.dtype, rows, ceil_div(count, lanes))
                    start = cells.at(0, 0, 0, 0, first)
                    sources = [start + entries[2 * r] for r in range(rows)]
                    ahead = following + turn.value % self.panels.vectors * depth * lanes
                    turn.value += 1
                    self._multiply(
                        tile,
                        run + 2,
                        sources,
                        cells.strides[C],
                        weights + first * width,
                        depth,
                        ahead,
                    )
                    for is_done in (
                        [True]
                        if self.sums is None
                        else self._between_chunks(k, tile, pixel, first, is_last)
                    ):
                        offsets = [entries[2 * r + 1] for r in range(rows)]
                        later = outlet.base + _TILES_AHEAD * rows * outlet.strides[X]
                        for offset, c in product(offsets, range(0, count, lanes)):
                            (later + offset + c).prefetch()
                        outlet.store(
                            [(offsets[r], c, v, min(lanes, count - c)) for r, c, v in tile]
                        )

    def _between_chunks(
        self, k: Kernel, tile: Tile, pixel: Value, first: Value, is_last: Value
    ) -> Iterator[bool]:
        """Add what earlier chunks summed. The body runs after the last; else the sums are kept."""
        assert self.sums is not None
        block = self.sums + pixel * self.panels.width
        with k.when(first > 0):
            tile.absorb(block, self.panels.width)
        for last in k.cases(is_last):
            if last:
                yield True
            else:
                tile.keep(block, self.panels.width)

    def _multiply(
        self,
        tile: Tile,
        taps: Pointer,
        sources: Sequence[Pointer],
        channel_stride: Int,
        weights: Pointer,
        depth: Int,
        ahead: Int,
    ) -> None:
        k, width = tile.k, self.panels.width
        with ExitStack() as nest:
            offset: Int = 0
            for axis, bands in enumerate(self.bands):
                step, weight = nest.enter_context(
                    bands.each_tap(k, (taps[2 * axis], taps[2 * axis + 1]))
                )
                offset, weights = step + offset, weights + weight
            if isinstance(depth, int):
                for i in range(depth):
                    tile.add(sources, offset + i * channel_stride, weights + i * width)
                return
            rows = [source + offset for source in sources]
            with k.loop(depth) as i:
                tile.add(rows, i * channel_stride, weights + i * width)
                # The rows of a tile mostly adjoin, so this sweeps the sources of a later one.
                (rows[0] + (i + _TILES_AHEAD * self.inputs) * len(rows)).prefetch()
                if self.prefetches:
                    (weights + ahead + i * tile.lanes).prefetch(level=2)
