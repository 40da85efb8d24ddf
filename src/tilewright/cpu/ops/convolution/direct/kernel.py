"""The direct kernel. A row of its tile is a pixel."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tilewright.cpu.gemm.dot_products import DotProduct
from tilewright.cpu.gemm.panels import TILES_AHEAD, Panels
from tilewright.cpu.gemm.product import Block, PartialSums, Prefetch, batch_reduce
from tilewright.cpu.gemm.tile import OuterProduct, Tile
from tilewright.cpu.gemm.upcoming import Upcoming
from tilewright.cpu.ops.convolution.destination import Destination, Writer
from tilewright.cpu.ops.convolution.pixels import Line, Listed, Run
from tilewright.cpu.ops.convolution.problem import C, X
from tilewright.cpu.ops.convolution.source import InPlace, Staged
from tilewright.kernels.grids import Box
from tilewright.kernels.views import View
from tilewright.language.kernel import Kernel, Variable
from tilewright.language.memory import Pointer
from tilewright.language.values import Int, Value, ceil_div, minimum, select


class DirectTask(NamedTuple):
    kernel: Direct
    source: InPlace | Staged
    destination: Destination
    upcoming: Upcoming

    def compute(self, k: Kernel, box: Box, block: Box) -> None:
        """One box of cells, for one block [group, output] of channels."""
        (kernel, source, destination, upcoming), ((group, first), (_, channels)) = self, block
        width = kernel.panels.width
        cells = source.open(k, box, group * kernel.inputs, kernel.inputs)
        pixels = kernel.pixels.open(k, box, cells, destination.open(box, 0))
        corner = (*box.start, group * kernel.outputs + first)
        with k.loop(first, first + channels, width) as output:
            writer = destination.open(box, channel := group * kernel.outputs + output)
            share = upcoming.for_panel(corner, box.extent[X], channels, output - first)
            kernel.compute_panel(k, pixels, cells, group, output, writer, share)
            destination.close(k, box, channel, minimum(kernel.outputs - output, width))


def emit(k: Kernel, box: Box, task: DirectTask) -> None:
    task.compute(k, *box.split(C))


class _Chunk(NamedTuple):
    """The input channels of one running sum."""

    data: Pointer
    stride: Int  # from one step to the next in the data
    panel: Pointer
    weights: Pointer  # the panel's, from this chunk on
    depth: Int
    partial: PartialSums | None
    following: Value  # from these weights to those that are needed next
    tiles: Variable  # counts them, so that they can take turns to prefetch those


class Direct(NamedTuple):
    panels: Panels
    dot_product: DotProduct | None
    weights: Pointer
    panel_size: Int
    inputs: Int
    outputs: Int
    steps: Int  # that the tile takes for each tap: one for each input, or each word of them
    chunk: Int | None  # the steps of one running sum, if there are several
    sums: Pointer | None  # the partial sums between chunks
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
        upcoming: Upcoming = Upcoming(),  # noqa: B008
    ) -> None:
        """Sum and store the panel that starts at an output of a group, for all the pixels."""
        width = self.panels.width
        panel = group * ceil_div(self.outputs, width) + output // width
        weights = self.weights + panel * self.panel_size
        for count in self.panels.each_width(k, output + width >= self.outputs):
            with (
                k.outlined(),
                self._each_chunk(k, cells, weights) as chunk,
                pixels.each_run(k) as run,
            ):
                self._sum_run(k, run, chunk, writer, count, upcoming)

    @contextmanager
    def _each_chunk(self, k: Kernel, cells: View, weights: Pointer) -> Iterator[_Chunk]:
        width, size = self.panels.width, self.steps if self.chunk is None else self.chunk
        stride = cells.strides[C] * (self.dot_product.dot.depth if self.dot_product else 1)
        with k.loop(0, self.steps, size) as first:
            is_last = first + size >= self.steps
            yield _Chunk(
                data=cells.base + first * stride,
                stride=stride,
                panel=weights,
                weights=weights + first * width,
                depth=self.steps if self.chunk is None else minimum(self.steps - first, size),
                partial=PartialSums(self.sums, width, first > 0, is_last) if self.sums else None,
                following=select(is_last, self.panel_size - first * width, k.integer(size * width)),
                tiles=k.variable(0),
            )

    def _sum_run(
        self,
        k: Kernel,
        run: Line | Run,
        chunk: _Chunk,
        writer: Writer,
        count: int,
        upcoming: Upcoming,
    ) -> None:
        """target[pixel] = sum over taps of source[pixel + tap] @ weights[tap]"""
        product, panels = self.dot_product, self.panels
        compensation = self._compensation(k, run, chunk.panel)

        def taps(pixel: Value, rows: int) -> Iterator[Block]:
            sources = [chunk.data + offset for offset in run.in_source(pixel, rows)]
            ahead = (
                chunk.following + chunk.tiles.value % panels.vectors * chunk.depth * panels.lanes
            )
            chunk.tiles.value += 1
            with run.each_tap(k) as (offset, weight):
                strides = chunk.stride, panels.width
                streams = upcoming.for_tile(pixel, rows, count, chunk.depth)
                block = Block(
                    sources, chunk.weights + weight, chunk.depth, strides, offset, streams
                )
                yield self._prefetching(block, ahead)._replace(multiplier=product or OuterProduct())

        def finish(pixel: Value, tile: Tile) -> None:
            if compensation is not None:
                tile.add(compensation, 0)
            offsets = run.in_target(pixel, tile.rows)
            if not upcoming.arrays:  # or this burst would hold up their prefetches
                writer.prefetch(offsets, count)
            writer.store_tile(tile, offsets, count)

        dtype = product.dot.sums if product else chunk.weights.dtype
        batch_reduce(k, panels, dtype, (run.first, run.stop), count, taps, chunk.partial, finish)

    def _prefetching(self, block: Block, ahead: Int) -> Block:
        """The same block, with prefetches for a later tile's pixels and for later weights."""
        if isinstance(block.depth, int):
            return block
        # The rows of a tile mostly adjoin, so this sweeps the sources of a later one.
        pace = len(block.a) * block.strides[0]
        streams = [Prefetch(block.a[0] + block.offset + TILES_AHEAD * self.steps * pace, pace, 1)]
        if self.prefetches:
            streams.append(Prefetch(block.b + ahead, self.panels.lanes))
        return block._replace(prefetches=[*streams, *block.prefetches])

    def _compensation(self, k: Kernel, run: Line | Run, weights: Pointer) -> Pointer | None:
        """The row that takes the data's zero point out of the sums of a run's taps."""
        if not (self.dot_product and self.dot_product.has_zero_point):
            return None
        width = self.panels.width
        total = Tile(k, weights.dtype, 1, self.panels.vectors)
        with run.each_tap(k) as (_, weight):
            total.add(weights + weight + self.steps * width, 0)
        total.store(row := k.stack(weights.dtype, width), 0)
        return row
