"""The direct kernel. A row of its tile is a pixel."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.cpu.gemm.tile import TILES_AHEAD, Panels, Tile
from tilewright.cpu.ops.convolution.destination import Destination, Writer
from tilewright.cpu.ops.convolution.direct.dot_products import DotProduct
from tilewright.cpu.ops.convolution.pixels import Line, Listed, Run
from tilewright.cpu.ops.convolution.problem import C
from tilewright.cpu.ops.convolution.source import InPlace, Staged
from tilewright.kernels.grids import Grid
from tilewright.kernels.views import View
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.values import Int, Value, ceil_div, minimum, select


def emit(
    k: Kernel,
    task: Value,
    kernel: Direct,
    source: InPlace | Staged,
    destination: Destination,
    grid: Grid,
    blocks: Grid,
) -> None:
    box, width = grid.box(task // blocks.boxes), kernel.panels.width
    (group, first), (_, channels) = blocks.box(task % blocks.boxes)
    cells = source.open(k, box, group * kernel.inputs, kernel.inputs)
    pixels = kernel.pixels.open(k, box, cells, destination.open(box, 0))
    with k.loop(first, first + channels, width) as output:
        channel = group * kernel.outputs + output
        kernel.compute_panel(k, pixels, cells, group, output, destination.open(box, channel))
        destination.close(k, box, channel, minimum(kernel.outputs - output, width))


class Direct(NamedTuple):
    panels: Panels
    dot_product: DotProduct | None
    weights: Pointer
    panel_size: Int
    inputs: Int
    outputs: Int
    steps: Int  # of the tile for each tap: one for each input, or for each word of them
    chunk: Int | None  # of those steps
    sums: Pointer | None  # between chunks
    prefetches: bool
    pixels: Line | Listed

    def compute_panel(
        self,
        k: Kernel,
        pixels: Line | Listed,
        cells: View,
        group: Int,
        output: Value,
        writer: Writer,
    ) -> None:
        """Sum and store the panel that starts at an output of a group, for all the pixels."""
        width = self.panels.width
        panel = group * ceil_div(self.outputs, width) + output // width
        weights = self.weights + panel * self.panel_size
        for count in self.panels.each_width(k, output + width >= self.outputs):
            with k.outlined():
                self._compute(k, pixels, cells, weights, writer, count)

    def _compute(
        self,
        k: Kernel,
        pixels: Line | Listed,
        cells: View,
        weights: Pointer,
        writer: Writer,
        count: int,
    ) -> None:
        lanes, width, vectors = self.panels.lanes, self.panels.width, self.panels.vectors
        chunk = self.steps if self.chunk is None else self.chunk
        stride = cells.strides[C] * (self.dot_product.dot.depth if self.dot_product else 1)
        dtype = self.dot_product.dot.sums if self.dot_product else weights.dtype
        with k.loop(0, self.steps, chunk) as first:
            depth = self.steps if self.chunk is None else minimum(self.steps - first, chunk)
            is_last, start = first + chunk >= self.steps, cells.base + first * stride
            following = select(is_last, self.panel_size - first * width, k.integer(chunk * width))
            matrices, turn = weights + first * width, k.variable(0)
            with pixels.each_run(k) as run:
                offsets = self._zero_point_offsets(k, run, weights)
                for pixel, rows in self.panels.each_height(k, run.first, k.integer(run.stop)):
                    tile = Tile(k, dtype, rows, ceil_div(count, lanes), self.dot_product)
                    sources = [start + offset for offset in run.in_source(pixel, rows)]
                    ahead = following + turn.value % vectors * depth * lanes
                    turn.value += 1
                    with run.each_tap(k) as (offset, weight):
                        at_tap = matrices + weight
                        self._multiply(tile, sources, offset, stride, at_tap, depth, ahead)
                    block = self.sums and self.sums + pixel * width
                    for _ in tile.after_last_chunk(block, width, first, is_last):
                        if offsets is not None:
                            tile.absorb(offsets, 0)
                        writer.store_tile(tile, run.in_target(pixel, rows), count)

    def _zero_point_offsets(self, k: Kernel, run: Line | Run, weights: Pointer) -> Pointer | None:
        """What takes the data's zero point out of the sums of a run's taps."""
        if not (self.dot_product and self.dot_product.has_zero_point):
            return None
        width = self.panels.width
        total = Tile(k, weights.dtype, 1, self.panels.vectors)
        with run.each_tap(k) as (_, weight):
            total.absorb(weights + weight + self.steps * width, 0)
        total.keep(offsets := k.stack(weights.dtype, width), 0)
        return offsets

    def _multiply(
        self,
        tile: Tile,
        sources: Sequence[Pointer],
        offset: Int,
        stride: Int,
        weights: Pointer,
        depth: Int,
        ahead: Int,
    ) -> None:
        """The steps of one tap."""
        width = self.panels.width
        if isinstance(depth, int):
            for step in range(depth):
                tile.add(sources, offset + step * stride, weights + step * width)
            return
        rows = [source + offset for source in sources]
        with tile.k.loop(depth) as i:
            tile.add(rows, i * stride, weights + i * width)
            # The rows of a tile mostly adjoin, so this sweeps the sources of a later one.
            (rows[0] + (i + TILES_AHEAD * self.steps) * (len(rows) * stride)).prefetch()
            if self.prefetches:
                (weights + ahead + i * tile.lanes).prefetch(level=2)
