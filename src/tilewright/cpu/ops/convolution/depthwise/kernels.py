"""The arithmetic: a tile of the target stays in registers while the window passes the source."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tilewright.cpu.blocks.products import add_products
from tilewright.cpu.gemm.packing import Filters
from tilewright.cpu.ops.convolution.depthwise.rows import Pixels, Rows, RowTile
from tilewright.cpu.ops.convolution.depthwise.weights import Packing
from tilewright.cpu.ops.convolution.destination import Destination, Writer
from tilewright.cpu.ops.convolution.problem import C, X, Y, Z
from tilewright.cpu.ops.convolution.source import InPlace, Staged
from tilewright.kernels.grids import Box
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.module import I32
from tilewright.language.values import Int, Value
from tilewright.runtime.arrays import CACHE_LINE


class Forward(NamedTuple):
    """The kernel of the forward pass, and of the gradient of the data."""

    rows: Rows
    destination: Destination
    pitch: int  # elements from one pixel of the target, or of its buffer, to the next
    ahead: Int | None  # the prefetch distance among those pixels, in elements
    streams: bool  # whether stores are non-temporal, if the target starts on a cache line
    weights: Pointer
    window_size: Int  # packed weights for one vector and one rotation

    def compute(self, k: Kernel, box: Box, first: Int, count: Int) -> None:
        """Write the targets of a box, for `count` groups from the `first` on."""
        rows, groups, destination = self.rows, self.rows.groups, self.destination
        cells, channel = rows.open(k, box, first, count), first * groups.outputs
        writer = destination.open(box, channel)
        targets = box.scaled(destination.ups, destination.sizes).extent[X]
        with k.outlined():
            weights = (
                self.weights + first // groups.per_vector * groups.rotations * self.window_size
            )
            for tile in rows.tiles(k, box, cells, count):
                place = writer.base + (self._start(tile, writer) + tile.channel)
                wanted = _to_prefetch(place, self.ahead, self.pitch, tile.cells * rows.shape.up)
                self._store(k, tile, writer, self._multiply(k, tile, weights, wanted), targets)
        if self.streams:
            k.end_streams()
        destination.close(k, box, channel, count * groups.outputs)

    def _multiply(
        self, k: Kernel, tile: RowTile, weights: Pointer, wanted: Sequence[Pixels]
    ) -> list[Value]:
        rows, groups, lanes = self.rows, self.rows.groups, self.rows.groups.lanes
        sums = [k.variable(k.zeros(groups.dtype)) for _ in range(tile.cells * rows.shape.up)]
        with k.loop(groups.rotations) as rotation:
            window = weights + (tile.vector * groups.rotations + rotation) * self.window_size
            for row, offset in rows.each_window_row(k, tile, rotation, wanted):
                for taps in rows.shape.parts:
                    w = {j: (window + offset + j * lanes).load(lanes) for _, j, _ in taps}
                    for x, uses in rows.columns(k, tile, row, taps):
                        add_products(k, x, [(sums[target], w[j]) for target, j in uses])
            for total in sums:
                total.value = groups.rotate(total.value)
        totals = [groups.reduce_repeats(total.value) for total in sums]
        return totals if rows.zero_point is None else [total.cast(I32) for total in totals]

    def _start(self, tile: RowTile, writer: Writer) -> Int:
        """The offset of a tile's first pixel."""
        (n, z, y, x), (along_z, along_y), ups = tile.cell, tile.phases, self.destination.ups
        row = writer.offset((n, z * ups[Z] + along_z, y * ups[Y] + along_y))
        return row + x * (self.rows.shape.up * self.pitch)

    def _store(
        self, k: Kernel, tile: RowTile, writer: Writer, sums: Sequence[Value], targets: Int
    ) -> None:
        up = self.rows.shape.up
        certain = len(sums) - up + 1  # a row's last cell may lack its later phases
        self._write(k, tile, writer, dict(enumerate(sums[:certain])))
        for pixel in range(certain, len(sums)):
            with k.when(tile.cell[X] * up + pixel < targets):
                self._write(k, tile, writer, {pixel: sums[pixel]})

    def _write(self, k: Kernel, tile: RowTile, writer: Writer, sums: Mapping[int, Value]) -> None:
        groups, start = self.rows.groups, self._start(tile, writer)
        count, first = groups.count(k, tile.groups, groups.outputs), writer.base + start
        results = [
            (i * self.pitch, writer.finish(start + i * self.pitch, tile.channel, total, count))
            for i, total in sums.items()
        ]
        is_aligned = self.destination.target.base.address % CACHE_LINE < 1
        for streams in k.cases(is_aligned) if self.streams else [False]:
            for offset, value in results:
                place = first + tile.channel + offset
                if streams:
                    place.stream(place.encode(value))
                else:
                    place.write(value, count)


def emit_forward(k: Kernel, task: Box, kernel: Forward) -> None:
    """Write the targets in a box [n, z, y, x, group]."""
    box, ((first,), (count,)) = task.split(C)
    kernel.compute(k, box, first, count)


class Gradient(NamedTuple):
    """The kernel of the weights' gradient. Each tile sums from zero, which limits the error."""

    rows: Rows
    dy: InPlace | Staged
    pitch: int  # elements from one pixel of dy to the next
    ahead: Int | None  # the prefetch distance among those pixels, in elements
    accumulators: int  # for each tap, so that an FMA seldom waits for the one before
    packing: Packing
    window_size: Int  # sums for one vector and one rotation

    def accumulate(self, k: Kernel, box: Box, following: Box, block: Box, sums: Pointer) -> None:
        rows, groups, ((first,), (count,)) = self.rows, self.rows.groups, block
        cells = rows.open(k, box, first, count)
        dy_cells = self.dy.open(k, box, first * groups.outputs, count * groups.outputs)
        with k.outlined():
            for tile in rows.tiles(k, box, cells, count):
                start = dy_cells.at(*tile.cell[:X]) + tile.cell[X] * self.pitch + tile.channel
                self._add_tile(k, tile, start, sums)

    def finish(self, k: Kernel, block: Box, sums: Pointer, filters: Filters) -> None:
        (first,), (count,) = block
        for run in self.packing.runs(k, first, count):
            value = (sums + run.packed).load(self.packing.lanes)
            (filters.view.base + run.given).write(value, run.length)

    def _add_tile(self, k: Kernel, tile: RowTile, start: Pointer, sums: Pointer) -> None:
        rows, groups = self.rows, self.rows.groups
        wanted = _to_prefetch(start, self.ahead, self.pitch, tile.cells)
        places = (start + i * self.pitch for i in range(tile.cells))
        dy = [k.variable(groups.read(k, place, tile.groups, groups.outputs)) for place in places]
        with k.loop(groups.rotations) as rotation:
            window = sums + (tile.vector * groups.rotations + rotation) * self.window_size
            for row, offset in rows.each_window_row(k, tile, rotation, wanted):
                self._add_window_row(k, tile, row, [cell.value for cell in dy], window + offset)
            for cell in dy:
                cell.value = groups.rotate(cell.value)

    def _add_window_row(
        self, k: Kernel, tile: RowTile, row: Pointer, dy: Sequence[Value], sums: Pointer
    ) -> None:
        lanes, zeros = self.rows.groups.lanes, k.zeros(sums.dtype)
        count = self.accumulators if tile.cells > 2 * self.accumulators else 1
        for taps in self.rows.shape.parts:
            accumulators = {j: [k.variable(zeros) for _ in range(count)] for _, j, _ in taps}
            for x, uses in self.rows.columns(k, tile, row, taps):
                add_products(k, x, [(accumulators[j][i % count], dy[i]) for i, j in uses])
            for j, parts in accumulators.items():
                place = sums + j * lanes
                place.store(sum((part.value for part in parts), place.load(lanes)))


def _to_prefetch(start: Pointer, ahead: Int | None, pitch: int, pixels: int) -> list[Pixels]:
    return [] if ahead is None else [Pixels(start + ahead, pitch, pixels)]
