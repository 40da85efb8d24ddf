"""Winograd for the forward pass and for the gradient of the data.

A task takes the tiles of one box through the transform, the products and the inverse transform,
so that what lies between them stays in the cache.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np

from tilewright.cpu.convolution import costs
from tilewright.cpu.convolution.boxes import Box, Grid
from tilewright.cpu.convolution.problem import N, X, Y, Z
from tilewright.cpu.convolution.sink import Sink, is_buffered, plan_sink
from tilewright.cpu.convolution.source import spread_pitch
from tilewright.cpu.convolution.tile import SHORT_ROWS
from tilewright.cpu.convolution.weights import PanelPacker, packing_cycles
from tilewright.cpu.convolution.winograd.product import LEAST_ROWS, Product, ProductPlan
from tilewright.cpu.convolution.winograd.reader import Reader
from tilewright.cpu.convolution.winograd.schemes import Scheme
from tilewright.cpu.convolution.winograd.tiles import Tiling, Walk, Watch
from tilewright.cpu.convolution.winograd.transforms import combine, strided, transform
from tilewright.cpu.program import Program
from tilewright.cpu.views import View
from tilewright.language.kernel import Kernel
from tilewright.language.lanes import fold
from tilewright.language.memory import Pointer
from tilewright.language.values import Int, Value, ceil_div, maximum, minimum

_MOST_SHRINKING = 1 << 10  # of a weight by its transform, roughly


@dataclass(frozen=True)
class ForwardSchedule:
    tiling: Tiling
    product: ProductPlan

    @cached_property
    def _box_tiles(self) -> float:
        """Each box streams all the weights, so the further away they are, the larger it is."""
        p, product = self.tiling.problem, self.product
        l2, l3 = p.machine.caches[1:]
        products = self.tiling.points * product.panels.width * p.dtype.itemsize
        least = (
            30 if product.weight_bytes < l2 else LEAST_ROWS if product.weight_bytes < l3 / 2 else 64
        )
        return max(min(l2 * 0.6 / (product.row_bytes + products), 64), least)

    @cached_property
    def cycles(self) -> float:
        tiling, product, p = self.tiling, self.product, self.tiling.problem
        grid, schemes = tiling.grid(self._box_tiles), tiling.schemes
        rows = tiling.tiles + grid.boxes * (tiling.count(grid.steps) % product.panels.rows > 0)
        vectors_in, vectors_out = ceil_div(p.inputs, p.lanes), ceil_div(p.outputs, p.lanes)
        cycles = product.cycles(rows, grid.boxes)
        reading = tiling.transform_cycles([s.span for s in schemes]) + tiling.points
        writing = tiling.transform_cycles([s.targets for s in schemes])
        cycles += p.groups * tiling.tiles * (vectors_in * reading + vectors_out * writing)
        cycles += 0.7 * costs.array_traffic(p)
        if not p.has_adjacent_channels(p.source):
            cycles += 1.3 * costs.staging(p, p.source_pixels)
        if is_buffered(p):
            cycles += costs.unstaging(p)
        if not p.is_prepared:
            size = p.groups * product.weight_bytes
            cycles += packing_cycles(p) + 2 * costs.traffic(p.machine, size, 2 * size)
            cycles += p.groups * p.inputs * vectors_out * tiling.transform_cycles(p.window)
            cycles += product.balancing_cycles
        return cycles

    def build(self) -> Program:
        tiling, p, width = self.tiling, self.tiling.problem, self.product.panels.width
        program = Program(p.operation, p.machine.target)
        grid, blocks = self.product.share(self.cycles, tiling.grid, self._box_tiles, tiling.count)
        rows = tiling.count(grid.steps) + SHORT_ROWS - 1
        kernel = _Winograd(
            schemes=tiling.schemes,
            walk=tiling.walk,
            product=self._pack(program),
            reader=Reader.of(program, tiling, p.source, p.axes, grid, p.inputs),
            sink=plan_sink(program, p, grid.steps, width),
            points=tiling.scratch(program, rows, self.product.pitch),
            products=tiling.scratch(program, rows, width),
            alarm=program.alarm,
        )
        program.step(_emit, grid.boxes * blocks.boxes, kernel, grid, blocks)
        return program

    def _pack(self, program: Program) -> Product:
        """The transformed weights have a matrix for each point."""
        p, width = self.tiling.problem, self.product.panels.width
        packer = PanelPacker.of(program, p, width)
        tap_stride = spread_pitch(packer.pieces.steps[2] * width, p.dtype)
        piece = View(program.local(p.dtype, prod(p.window) * tap_stride), (tap_stride,))
        with self.product.packing(program) as product:
            packed = product.weights, self.product.matrix_rows
            program.step(
                _emit_packing, packer.pieces.boxes, packer, self.tiling.schemes, piece, *packed
            )
        return product


def _emit_packing(
    k: Kernel,
    task: Value,
    packer: PanelPacker,
    schemes: tuple[Scheme, ...],
    piece: View,
    packed: Pointer,
    rows: Int,
) -> None:
    window, points = [s.window for s in schemes], [s.points for s in schemes]
    matrices = {axis: scheme.matrices.filters for axis, scheme in enumerate(schemes)}
    target = View(packer.place(task, packed, prod(points), rows), (rows * packer.width,))
    packer.read(k, task, piece.base, piece.strides[0])
    length = packer.pieces.box(task).extent[2] * packer.width
    _spoil_if_tiny(k, piece, packer.taps, length)
    with k.loop(0, length, k.lanes(packed.dtype)) as i:
        transform(
            k, matrices, strided(piece.moved(i), window), window, strided(target.moved(i), points)
        )


def _spoil_if_tiny(k: Kernel, piece: View, taps: Int, length: Int) -> None:
    """Weights that are all about denormal would lose their digits in the transform.

    NaN in their place has each call done directly.
    """
    dtype = piece.base.dtype
    lanes, least = k.lanes(dtype), _MOST_SHRINKING * float(np.finfo(dtype).tiny)

    def largest(count: Int) -> Value:
        most = k.variable(k.zeros(dtype))
        with k.loop(taps) as tap, k.loop(0, count, lanes) as i:
            most.value = maximum(most.value, abs((piece.at(tap) + i).load(lanes)))
        return fold(most.value, maximum)

    with k.when(largest(lanes) < least):  # which spares ordinary weights the search
        size = largest(length)
        with k.when((size > 0) & (size < least)), k.loop(taps) as tap:
            piece.at(tap)[0] = k.constant(float("nan"), dtype)


class _Winograd(NamedTuple):
    schemes: tuple[Scheme, ...]
    walk: Walk
    product: Product
    reader: Reader
    sink: Sink
    points: View  # [point, tile, input]
    products: View  # [point, tile, output]
    alarm: Pointer

    def read(self, k: Kernel, box: Box, group: Int) -> Value:
        """From the sources to the points. Returns the number of tiles."""
        matrices, product = [scheme.matrices.data for scheme in self.schemes], self.product
        inputs = product.inputs
        tiles = self.reader.read(k, matrices, box, group * inputs, inputs, self.points)
        if product.pairs:
            with k.apart(), k.loop(product.matrices) as point:
                rows, matrix = _at_point(self.points, point), group * product.matrices + point
                product.balance(k, matrix, rows.at, rows, tiles, self.alarm)
        return tiles

    def multiply(self, k: Kernel, tiles: Value, group: Int, output: Int, count: int) -> None:
        """products[point] = points[point] @ weights[point], for one panel."""
        product, width = self.product, self.product.panels.width
        with k.apart(), k.loop(product.matrices) as point:
            rows, sums = _at_point(self.points, point), self.products.at(point)
            matrix = product.matrix(group, output, point)
            for row, tile in product.each_tile(k, rows, tiles, matrix, count, sums):
                tile.keep(sums + row * width, width)

    def write(self, k: Kernel, box: Box, channel: Int, channels: Int) -> None:
        """From the products to the targets."""
        sink, dtype = self.sink, self.products.base.dtype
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


def _at_point(points: View, point: Value) -> View:
    return View(points.at(point), points.strides[1:])


def _emit(k: Kernel, task: Value, kernel: _Winograd, grid: Grid, blocks: Grid) -> None:
    box, panels = grid.box(task // blocks.boxes), kernel.product.panels
    (group, first), (_, channels) = blocks.box(task % blocks.boxes)
    tiles, outputs = kernel.read(k, box, group), blocks.sizes[1]
    with k.loop(first, first + channels, panels.width) as output:
        for count in panels.each_width(k, output + panels.width >= outputs):
            kernel.multiply(k, tiles, group, output, count)
        kernel.write(k, box, group * outputs + output, minimum(outputs - output, panels.width))
