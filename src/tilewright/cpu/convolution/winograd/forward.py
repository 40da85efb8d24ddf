"""Winograd for the forward pass and for the gradient of the data.

A task takes the tiles of one box through the transform, the products and the inverse transform,
so that what lies between them stays in the cache.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

from tilewright.cpu.convolution import costs
from tilewright.cpu.convolution.boxes import Box, Grid, balanced, even_step, round_up
from tilewright.cpu.convolution.knob import knob
from tilewright.cpu.convolution.problem import N, X, Y, Z
from tilewright.cpu.convolution.sink import Sink, is_buffered, plan_sink
from tilewright.cpu.convolution.source import spread_pitch
from tilewright.cpu.convolution.tile import SHORT_ROWS, Panels, Tile
from tilewright.cpu.convolution.weights import PanelPacker, packing_cycles
from tilewright.cpu.convolution.winograd.reader import Reader
from tilewright.cpu.convolution.winograd.schemes import Scheme
from tilewright.cpu.convolution.winograd.tiles import Tiling, Walk, Watch
from tilewright.cpu.convolution.winograd.transforms import combine, strided, transform
from tilewright.cpu.program import Program
from tilewright.cpu.views import View
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.values import Int, Value, ceil_div, minimum


@dataclass(frozen=True)
class ForwardSchedule:
    tiling: Tiling

    @cached_property
    def panels(self) -> Panels:
        p = self.tiling.problem
        return Panels.choose(p.machine.target, p.dtype, p.outputs)

    @cached_property
    def depth(self) -> int:
        """Of one running sum. A short one keeps its weights in L1 and its error small."""
        return even_step(self.tiling.problem.inputs, knob("wdepth", 128))

    @property
    def _weight_bytes(self) -> int:
        p = self.tiling.problem
        return self.tiling.points * p.inputs * round_up(p.outputs, p.lanes) * p.dtype.itemsize

    @cached_property
    def _box_tiles(self) -> float:
        """Each box streams all the weights, so the further away they are, the larger it is."""
        p, points = self.tiling.problem, self.tiling.points
        fitting = (
            p.machine.caches.l2 * 0.6 / (points * (p.inputs + self.panels.width) * p.dtype.itemsize)
        )
        is_far = self._weight_bytes > p.machine.caches.l3 / 2
        return knob("wtiles", 0) or max(min(fitting, 64), 64 if is_far else 30)

    @cached_property
    def cycles(self) -> float:
        tiling, p = self.tiling, self.tiling.problem
        grid, schemes = tiling.grid(self._box_tiles), tiling.schemes
        rows = tiling.tiles + grid.boxes * (tiling.count(grid.steps) % self.panels.rows > 0)
        vectors_in, vectors_out = ceil_div(p.inputs, p.lanes), ceil_div(p.outputs, p.lanes)
        products = (
            rows
            * tiling.points
            * (p.inputs * self.panels.cycles(p.outputs) + 1.5 * vectors_out * p.inputs / self.depth)
        )
        weights = costs.traffic(
            p.machine, grid.boxes * self._weight_bytes, p.groups * self._weight_bytes
        )
        transforms = vectors_in * (
            tiling.transform_cycles([s.span for s in schemes]) + tiling.points
        )
        transforms += vectors_out * tiling.transform_cycles([s.targets for s in schemes])
        cycles = p.groups * (costs.overlapped(products, weights) + tiling.tiles * transforms)
        cycles += 0.7 * costs.array_traffic(p)
        if not p.has_adjacent_channels(p.source):
            cycles += (
                1.3
                * p.groups
                * p.source_pixels
                * costs.moving(p, p.source, p.inputs, to_rows=False)
            )
        if is_buffered(p):
            cycles += (
                p.groups * p.target_pixels * costs.moving(p, p.target, p.outputs, to_rows=False)
            )
        if not p.is_prepared:
            cycles += packing_cycles(p) + 1.5 * costs.traffic(
                p.machine, p.groups * self._weight_bytes
            )
            cycles += p.groups * p.inputs * vectors_out * tiling.transform_cycles(p.window)
        return cycles

    def _partition(self) -> tuple[Grid, int]:
        """The boxes, and the panels of one task. Tasks that share a box each transform it."""
        tiling, p = self.tiling, self.tiling.problem
        tasks = costs.wanted_tasks(p.machine, self.cycles, each=1)
        is_near = self._weight_bytes < p.machine.caches.l2 * 2
        tiles = min(self._box_tiles, max(tiling.tiles * p.groups / tasks, 12 if is_near else 24))
        grid, panels = (
            balanced(tiling.grid, tiles, p.machine.threads),
            ceil_div(p.outputs, self.panels.width),
        )
        boxes = grid.boxes * p.groups

        def finish_time(parts: int) -> float:
            return ceil_div(boxes * parts, tasks) * (ceil_div(panels, parts) + 0.2)

        return grid, ceil_div(panels, min(range(1, min(panels, tasks) + 1), key=finish_time))

    def build(self) -> Program:
        tiling, p, width = self.tiling, self.tiling.problem, self.panels.width
        program = Program(p.operation, p.machine.target)
        grid, panels_per_task = self._partition()
        rows = tiling.count(grid.steps) + SHORT_ROWS - 1

        def by_points(pitch: int) -> View:
            matrix = spread_pitch(rows * pitch, p.dtype)
            return View(
                program.local(p.dtype, tiling.points * matrix), (matrix, Fixed(pitch), Fixed(1))
            )

        kernel = _Winograd(
            schemes=tiling.schemes,
            walk=tiling.walk,
            panels=self.panels,
            reader=Reader.of(program, tiling, p.source, p.axes, grid, p.inputs),
            sink=plan_sink(program, p, grid.steps, width),
            weights=self._pack(program),
            inputs=Fixed(p.inputs),
            depth=Fixed(self.depth),
            points=by_points(spread_pitch(round_up(p.inputs, p.lanes), p.dtype)),
            products=by_points(width),
            alarm=program.alarm,
        )
        blocks = Grid((p.groups, p.outputs), (1, panels_per_task * width))
        program.step(_emit, grid.boxes * blocks.boxes, kernel, grid, blocks)
        return program

    def _pack(self, program: Program) -> Pointer:
        """The transformed weights, as [group, panel, point, input, output]."""
        p, width = self.tiling.problem, self.panels.width
        packer = PanelPacker.of(program, p, width)
        size = p.groups * round_up(p.outputs, width) * self.tiling.points * p.inputs
        tap_stride = spread_pitch(packer.pieces.steps[2] * width, p.dtype)
        piece = View(program.local(p.dtype, prod(p.window) * tap_stride), (tap_stride,))
        with program.packing(p.weights, p.dtype, size) as packed:
            program.step(
                _emit_packing, packer.pieces.boxes, packer, self.tiling.schemes, piece, packed
            )
        return packed


def _emit_packing(
    k: Kernel,
    task: Value,
    packer: PanelPacker,
    schemes: tuple[Scheme, ...],
    piece: View,
    packed: Pointer,
) -> None:
    window, points = [s.window for s in schemes], [s.points for s in schemes]
    matrices = {axis: scheme.matrices.filters for axis, scheme in enumerate(schemes)}
    target = View(
        packer.place(task, packed, prod(points)), (packer.pieces.sizes[2] * packer.width,)
    )
    packer.read(k, task, piece.base, piece.strides[0])
    with k.loop(0, packer.pieces.box(task).extent[2] * packer.width, k.lanes(packed.dtype)) as i:
        transform(
            k, matrices, strided(piece.moved(i), window), window, strided(target.moved(i), points)
        )


class _Winograd(NamedTuple):
    schemes: tuple[Scheme, ...]
    walk: Walk
    panels: Panels
    reader: Reader
    sink: Sink
    weights: Pointer
    inputs: int
    depth: int
    points: View  # [point, tile, input]
    products: View  # [point, tile, output]
    alarm: Pointer

    def multiply(self, k: Kernel, tiles: Value, weights: Pointer, count: int) -> None:
        """products[point] = points[point] @ weights[point], for one panel."""
        width, lanes, vectors = self.panels.width, self.panels.lanes, self.panels.vectors
        with (
            k.loop(prod(s.points for s in self.schemes)) as point,
            k.loop(0, self.inputs, self.depth) as first,
        ):
            depth = (
                self.depth
                if self.inputs % self.depth == 0
                else minimum(self.inputs - first, self.depth)
            )
            matrix, turn = weights + (point * self.inputs + first) * width, k.variable(0)
            for row, rows in self.panels.each_height(k, 0, tiles):
                tile = Tile(k, weights.dtype, rows, ceil_div(count, lanes))
                sources = [
                    self.points.at(point, row, first) + r * self.points.strides[1]
                    for r in range(rows)
                ]
                # The first few tiles each fetch a part of the matrix that comes next.
                ahead = matrix + depth * (width + minimum(turn.value, vectors - 1) * lanes)
                turn.value += 1
                with k.loop(depth) as i:
                    tile.add(sources, i, matrix + i * width)
                    (ahead + i * lanes).prefetch(level=2)
                sums = self.products.at(point, row)
                if self.depth < self.inputs:
                    with k.when(first > 0):
                        tile.absorb(sums, width)
                tile.keep(sums, width)

    def write(self, k: Kernel, box: Box, channel: Int, channels: Int) -> None:
        """From the products to the targets."""
        sink, dtype = self.sink, self.weights.dtype
        lanes, zero = k.lanes(dtype), k.zeros(dtype)
        along_z, along_y, along_x = (scheme.matrices.results for scheme in self.schemes)
        shape, (dz, dy, dx) = [scheme.points for scheme in self.schemes], self.walk.spacings
        outlet, extent, watch = (
            sink.open(box, channel),
            box.scaled(sink.ups, sink.sizes).extent,
            Watch(k, self.alarm, zero),
        )
        with self.walk.tiles(k, box) as (number, cell):
            z, y, x = (c * scheme.up for c, scheme in zip(cell[Z:], self.schemes, strict=True))
            for c, count in k.strips(channels, lanes):
                products = strided(self.products.shifted(0, number, c), shape)
                rows = transform(k, {0: along_z, 1: along_y}, products, shape)
                with (
                    k.loop(len(along_z)) as i,
                    k.loop(len(along_y)) as j,
                    k.when((z + i * dz < extent[Z]) & (y + j * dy < extent[Y])),
                ):
                    line = combine(
                        along_x, [rows.at(i, j, n).load(lanes) for n in range(shape[2])], zero
                    )
                    watch.see(line)
                    start = outlet.offset((cell[N], z + i * dz, y + j * dy, x))
                    for n, value in enumerate(line):
                        (
                            outlet.base + (start + c + (len(line) + n) * dx * outlet.strides[X])
                        ).prefetch()
                        with k.when(n == 0 or x + n * dx < extent[X]):
                            outlet.store([(start + n * dx * outlet.strides[X], c, value, count)])
        watch.report()
        sink.close(k, box, channel, channels)


def _emit(k: Kernel, task: Value, kernel: _Winograd, grid: Grid, blocks: Grid) -> None:
    box = grid.box(task // blocks.boxes)
    (group, first), (_, channels) = blocks.box(task % blocks.boxes)
    outputs, width = blocks.sizes[1], kernel.panels.width
    matrices = [scheme.matrices.data for scheme in kernel.schemes]
    tiles = kernel.reader.read(
        k, matrices, box, group * kernel.inputs, kernel.inputs, kernel.points
    )
    with k.loop(first, first + channels, width) as output:
        panel = group * ceil_div(outputs, width) + output // width
        weights = kernel.weights + panel * (prod(map(len, matrices)) * kernel.inputs * width)
        for count in kernel.panels.each_width(k, output + width >= outputs):
            with k.apart():
                kernel.multiply(k, tiles, weights, count)
        kernel.write(k, box, group * outputs + output, minimum(outputs - output, width))
