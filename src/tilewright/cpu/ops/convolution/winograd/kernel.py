"""The Winograd kernel for the forward pass and for the gradient of the data.

A task takes the tiles of one box through the transform, the products and the inverse transform,
so that what lies between them stays in the cache. The targets that the guard fails are then summed
by the direct kernel, in the same task.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from tilewright.cpu.gemm.panels import Panels
from tilewright.cpu.gemm.product import Block, PartialSums, Prefetch, batch_reduce
from tilewright.cpu.ops.convolution.destination import Destination, Writer
from tilewright.cpu.ops.convolution.direct.kernel import Direct
from tilewright.cpu.ops.convolution.pixels import Listed
from tilewright.cpu.ops.convolution.problem import C, N, X, Y, Z
from tilewright.cpu.ops.convolution.winograd.guard import Guard
from tilewright.cpu.ops.convolution.winograd.reader import Reader
from tilewright.cpu.ops.convolution.winograd.schemes import Scheme
from tilewright.cpu.ops.convolution.winograd.tiles import Walk
from tilewright.cpu.ops.convolution.winograd.transforms import combine, strided, transform
from tilewright.kernels.grids import Box
from tilewright.kernels.views import View
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.values import Int, Value, ceil_div, maximum, minimum
from tilewright.runtime.arrays import CACHE_LINE


class Winograd(NamedTuple):
    schemes: tuple[Scheme, ...]
    walk: Walk
    guard: Guard
    panels: Panels
    inputs: int
    depth: int  # the inputs of one running sum
    outputs: Int
    weights: View  # [panel, point], through all groups, of matrices [input, output]
    fetches_rows: bool
    direct: Direct
    reader: Reader
    destination: Destination
    points: View  # [point, tile, input]
    products: View  # [point, tile, output]

    def multiply(self, k: Kernel, tiles: Value, group: Int, output: Int, count: int) -> None:
        """products[point] = points[point] @ weights[point], for one panel of `count` outputs."""
        width, points = self.panels.width, prod(scheme.points for scheme in self.schemes)
        with k.outlined(), k.loop(points) as point:
            panel = group * ceil_div(self.outputs, width) + output // width
            matrix = self.weights.at(panel, point)
            rows = View(self.points.at(point), self.points.strides[1:])
            self._multiply_point(k, rows, tiles, matrix, count, self.products.at(point))

    def _multiply_point(
        self, k: Kernel, rows: View, count: Value, matrix: Pointer, outputs: int, sums: Pointer
    ) -> None:
        """sums = rows @ matrix, for `count` rows and one panel of so many outputs."""
        width = self.panels.width
        # The tiles share the prefetching of the chunk that comes next, at an even pace.
        pace = minimum(ceil_div(width, maximum(count // self.panels.rows, 1)), self.panels.lanes)
        with k.loop(0, self.inputs, self.depth) as first:
            is_even = self.inputs % self.depth == 0
            depth = self.depth if is_even else minimum(self.inputs - first, self.depth)
            chunk, tiles = matrix + first * width, k.variable(0)

            def blocks(row: Value, height: int) -> Iterator[Block]:
                starts = [rows.at(row) + r * rows.strides[0] + first for r in range(height)]
                ahead = Prefetch(chunk + depth * (width + tiles.value * pace), pace)
                tiles.value += 1
                if self.fetches_rows:
                    self._fetch(rows.shifted(row + height, first), height)
                yield Block(starts, chunk, depth, (1, width), prefetches=[ahead])

            partial = PartialSums(sums, width, is_started=self.depth < self.inputs and first > 0)
            batch_reduce(k, self.panels, sums.dtype, (0, count), outputs, blocks, partial)

    def _fetch(self, rows: View, height: int) -> None:
        """Prefetch one chunk of a tile's rows, whose runs are too short for the hardware to."""
        for r in range(height):
            for c in range(0, self.depth, CACHE_LINE // rows.base.dtype.itemsize):
                (rows.base + (r * rows.strides[0] + c)).prefetch()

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
                        later = start + c + (len(line) + n) * dx * writer.strides[X]
                        for array in writer.arrays:
                            (array + later).prefetch()
                        with k.when(n == 0 or x + n * dx < extent[X]):
                            writer.store([(start + n * dx * writer.strides[X], c, value, count)])


def emit(k: Kernel, task: Box, kernel: Winograd) -> None:
    """One box of cells, for one block [group, output] of channels."""
    box, ((group, first), (_, channels)) = task.split(C)
    panels, direct, destination = kernel.panels, kernel.direct, kernel.destination
    inputs, outputs = kernel.inputs, kernel.outputs
    cells = kernel.reader.source.open(k, box, group * inputs, inputs)
    has_failures = kernel.guard.check(k, kernel.reader, box, cells, group)
    matrices = [scheme.matrices.data for scheme in kernel.schemes]
    tiles = kernel.reader.read(k, matrices, box, cells, inputs, kernel.points, kernel.guard.kept)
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
