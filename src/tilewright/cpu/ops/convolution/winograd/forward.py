"""Winograd for the forward pass and for the gradient of the data.

A task takes the tiles of one box through the transform, the products and the inverse transform,
so that what lies between them stays in the cache. The targets that the guard fails are then summed
by the direct kernel, in the same task.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

from tilewright.cpu.gemm.panels import SHORT_ROWS
from tilewright.cpu.gemm.schedule import Schedule
from tilewright.cpu.machine import rates
from tilewright.cpu.ops.convolution import costs
from tilewright.cpu.ops.convolution.destination import (
    Destination,
    Writer,
    is_buffered,
    plan_destination,
)
from tilewright.cpu.ops.convolution.direct.forward import DirectScheduler
from tilewright.cpu.ops.convolution.direct.kernel import Direct
from tilewright.cpu.ops.convolution.pixels import Listed
from tilewright.cpu.ops.convolution.problem import C, N, X, Y, Z
from tilewright.cpu.ops.convolution.weights import packing_cycles
from tilewright.cpu.ops.convolution.winograd.guard import Guard
from tilewright.cpu.ops.convolution.winograd.packing import pack
from tilewright.cpu.ops.convolution.winograd.product import LEAST_ROWS, Product, ProductPlan
from tilewright.cpu.ops.convolution.winograd.reader import Reader
from tilewright.cpu.ops.convolution.winograd.schemes import Scheme
from tilewright.cpu.ops.convolution.winograd.tiles import Tiling, Walk
from tilewright.cpu.ops.convolution.winograd.transforms import combine, strided, transform
from tilewright.cpu.threading.program import Program
from tilewright.kernels.grids import Box
from tilewright.kernels.views import View
from tilewright.language.kernel import Kernel
from tilewright.language.values import Int, Value, ceil_div, minimum


@dataclass(frozen=True)
class ForwardScheduler:
    tiling: Tiling
    product: ProductPlan

    @property
    def roundings(self) -> int:
        """The number of roundings in a sum: within a chunk of the inputs, and between chunks."""
        return self.product.depth + ceil_div(self.tiling.problem.inputs, self.product.depth)

    @cached_property
    def _direct(self) -> DirectScheduler:
        return DirectScheduler(self.tiling.problem, dot_product=None)

    @cached_property
    def _box_tiles(self) -> float:
        """The tiles in a box. Each box streams all the weights, so far weights make it larger."""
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
        reading = tiling.reading_cycles([s.span for s in schemes])
        writing = tiling.transform_cycles([s.targets for s in schemes])
        cycles += p.groups * tiling.tiles * (vectors_in * reading + vectors_out * writing)
        cycles += Guard.cycles(tiling) + Guard.failing_share(tiling) * self._direct.cycles
        cycles += 0.7 * costs.array_traffic(p)
        if not p.has_adjacent_channels(p.source):
            cycles += 1.3 * costs.staging(p, p.source_pixels)
        if is_buffered(p):
            cycles += costs.unstaging(p)
        if not p.is_prepared:
            size = p.groups * product.weight_bytes * (1 + prod(p.window) / tiling.points / 2)
            cycles += packing_cycles(p) + 2 * rates.traffic(p.machine, size, 2 * size)
            cycles += (
                p.groups
                * p.inputs
                * vectors_out
                * (tiling.transform_cycles(p.window) + rates.TRANSPOSE * prod(p.window))
            )
        return cycles

    @cached_property
    def schedule(self) -> Schedule:
        tiling, product = self.tiling, self.product
        boxes, blocks = product.share(self.cycles, tiling.grid, self._box_tiles, tiling.count)
        return Schedule(product.panels, product.depth, boxes, blocks)

    def __str__(self) -> str:
        """The schedule, which is worked out only for a plan that is printed or built."""
        return str(self.schedule)

    def build(self) -> Program:
        tiling, p, width = self.tiling, self.tiling.problem, self.product.panels.width
        program = Program(p.operation, p.machine.target)
        grid, blocks = self.schedule.boxes, self.schedule.blocks
        rows = tiling.count(grid.steps) + SHORT_ROWS - 1
        packed = pack(program, tiling, width)
        layout = Reader.layout(p, p.source, p.axes, grid, p.inputs)
        kernel = _Winograd(
            schemes=tiling.schemes,
            walk=tiling.walk,
            guard=Guard.of(program, tiling, grid, packed.profile, self.roundings),
            product=self.product.product(packed.transformed),
            direct=self._direct.kernel(program, grid, layout, packed.plain),
            reader=Reader.of(program, tiling, layout, p.inputs),
            destination=plan_destination(program, p, grid.steps, width),
            points=tiling.scratch(program, rows, self.product.pitch),
            products=tiling.scratch(program, rows, width),
        )
        program.step(_emit, grid.times(blocks), kernel)
        return program


class _Winograd(NamedTuple):
    schemes: tuple[Scheme, ...]
    walk: Walk
    guard: Guard
    product: Product
    direct: Direct
    reader: Reader
    destination: Destination
    points: View  # [point, tile, input]
    products: View  # [point, tile, output]

    def read(self, k: Kernel, box: Box, cells: View) -> Value:
        """Transform the sources to points. Returns the number of tiles that are kept."""
        matrices, inputs = [scheme.matrices.data for scheme in self.schemes], self.product.inputs
        return self.reader.read(k, matrices, box, cells, inputs, self.points, self.guard.kept)

    def multiply(self, k: Kernel, tiles: Value, group: Int, output: Int, count: int) -> None:
        """products[point] = points[point] @ weights[point], for one panel."""
        product = self.product
        with k.outlined(), k.loop(product.matrices) as point:
            rows, matrix = _at_point(self.points, point), product.matrix(group, output, point)
            product.multiply(k, rows, tiles, matrix, count, self.products.at(point))

    def write(self, k: Kernel, box: Box, writer: Writer, channels: Int) -> None:
        """Transform the products to targets, and store those."""
        destination, dtype = self.destination, self.products.base.dtype
        lanes, zero = k.lanes(dtype), k.zeros(dtype)
        along_z, along_y, along_x = (scheme.matrices.results for scheme in self.schemes)
        shape, (dz, dy, dx) = [scheme.points for scheme in self.schemes], self.walk.spacings
        extent = box.scaled(destination.ups, destination.sizes).extent
        with self.walk.tiles(k, box, self.guard.kept) as (number, cell):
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
                    start = writer.offset((cell[N], z + i * dz, y + j * dy, x))
                    for n, value in enumerate(line):
                        (
                            writer.base + (start + c + (len(line) + n) * dx * writer.strides[X])
                        ).prefetch()
                        with k.when(n == 0 or x + n * dx < extent[X]):
                            writer.store([(start + n * dx * writer.strides[X], c, value, count)])


def _at_point(points: View, point: Value) -> View:
    return View(points.at(point), points.strides[1:])


def _emit(k: Kernel, task: Box, kernel: _Winograd) -> None:
    """One box of cells, for one block [group, output] of channels."""
    box, ((group, first), (_, channels)) = task.split(C)
    panels, direct, destination = kernel.product.panels, kernel.direct, kernel.destination
    inputs, outputs = kernel.product.inputs, kernel.product.outputs
    cells = kernel.reader.source.open(k, box, group * inputs, inputs)
    has_failures = kernel.guard.check(k, kernel.reader, box, cells, group)
    tiles = kernel.read(k, box, cells)
    assert isinstance(direct.pixels, Listed)
    failed = direct.pixels.open(
        k, box, cells, destination.open(box, 0), kernel.guard.failed, has_failures
    )
    with k.loop(first, first + channels, panels.width) as output:
        channel, count = group * outputs + output, minimum(outputs - output, panels.width)
        writer = destination.open(box, channel)
        with k.when(tiles > 0):
            for width in panels.each_width(k, output + panels.width >= outputs):
                kernel.multiply(k, tiles, group, output, width)
            kernel.write(k, box, writer, count)
        with k.when(has_failures):
            direct.compute_panel(k, failed, cells, group, output, writer)
        destination.close(k, box, channel, count)
