"""The arithmetic: a tile of the target stays in registers while the window passes the source."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.cpu.convolution.boxes import Box, Grid
from tilewright.cpu.convolution.narrow.rows import Rows, RowTile
from tilewright.cpu.convolution.narrow.weights import Packing
from tilewright.cpu.convolution.problem import X, Y, Z
from tilewright.cpu.convolution.sink import Outlet, Sink
from tilewright.cpu.convolution.source import InPlace, Staged
from tilewright.cpu.convolution.weights import Filters
from tilewright.cpu.views import View
from tilewright.language.kernel import Kernel, Variable
from tilewright.language.memory import Pointer
from tilewright.language.module import I32
from tilewright.language.values import Int, Value, fma
from tilewright.runtime.arrays import CACHE_LINE


class Forward(NamedTuple):
    """Also the gradient of the data."""

    rows: Rows
    sink: Sink
    pitch: int  # of the outlet's pixels
    weights: Pointer
    turn_size: Int  # of the weights
    prefetches: bool
    streams: bool  # past the caches, if the target turns out to start on a cache line

    def compute(self, k: Kernel, box: Box, first: Int, count: Int) -> None:
        rows, groups, sink = self.rows, self.rows.groups, self.sink
        cells, channel = rows.open(k, box, first, count), first * groups.outputs
        outlet = sink.open(box, channel)
        targets = box.scaled(sink.ups, sink.sizes).extent[X]
        with k.apart():
            weights = self.weights + first // groups.per_vector * groups.turns * self.turn_size
            for tile in rows.tiles(k, box, cells, count):
                self._store(k, tile, outlet, self._multiply(k, tile, weights), targets)
        if self.streams:
            k.end_streams()
        sink.close(k, box, channel, count * groups.outputs)

    def _multiply(self, k: Kernel, tile: RowTile, weights: Pointer) -> list[Value]:
        rows, groups, lanes = self.rows, self.rows.groups, self.rows.groups.lanes
        sums = [k.variable(k.zeros(groups.dtype)) for _ in range(tile.cells * rows.shape.up)]
        with k.loop(groups.turns) as turn:
            window = weights + (tile.vector * groups.turns + turn) * self.turn_size
            for line, offset in rows.each_line(k, tile):
                for taps in rows.shape.parts:
                    w = {j: (window + offset + j * lanes).load(lanes) for _, j, _ in taps}
                    for x, uses in rows.columns(k, tile, line, taps):
                        _add_products(k, x, [(sums[target], w[j]) for target, j in uses])
            for total in sums:
                total.value = groups.turn(total.value)
        folded = [groups.fold(total.value) for total in sums]
        return folded if rows.zero_point is None else [total.cast(I32) for total in folded]

    def _store(
        self, k: Kernel, tile: RowTile, outlet: Outlet, sums: Sequence[Value], targets: Int
    ) -> None:
        groups, up, ups = self.rows.groups, self.rows.shape.up, self.sink.ups
        (n, z, y, x), (along_z, along_y) = tile.cell, tile.phases
        start = outlet.offset((n, z * ups[Z] + along_z, y * ups[Y] + along_y)) + x * up * self.pitch
        channel = tile.vector * (groups.per_vector * groups.outputs)
        count, place = groups.count(k, tile.groups, groups.outputs), outlet.base + (start + channel)
        if self.prefetches:
            self.rows.prefetch(k, tile, place + ups[Y] * outlet.strides[Y], self.pitch, len(sums))

        def store(pixels: range) -> None:
            values = {
                i: outlet.finish(start + i * self.pitch, channel, sums[i], count) for i in pixels
            }
            is_aligned = self.sink.target.base.address % CACHE_LINE < 1
            for streams in k.cases(is_aligned) if self.streams else [False]:
                for i, value in values.items():
                    if streams:
                        (place + i * self.pitch).stream(place.encode(value))
                    else:
                        (place + i * self.pitch).write(value, count)

        certain = len(sums) - up + 1  # a row's last cell may lack its later phases
        store(range(certain))
        for i in range(certain, len(sums)):
            with k.when(x * up + i < targets):
                store(range(i, i + 1))


def emit_forward(k: Kernel, task: Value, kernel: Forward, grid: Grid, blocks: Grid) -> None:
    (first,), (count,) = blocks.box(task % blocks.boxes)
    kernel.compute(k, grid.box(task // blocks.boxes), first, count)


class Gradient(NamedTuple):
    """Of the weights. Each tile's products are summed from zero, which limits the error."""

    rows: Rows
    dy: InPlace | Staged
    pitch: int  # of dy's pixels
    packing: Packing
    turn_size: Int
    prefetches: bool
    chains: int  # sums for each tap, so that an FMA seldom waits for the one before

    def accumulate(self, k: Kernel, box: Box, following: Box, block: Box, sums: Pointer) -> None:
        rows, groups, ((first,), (count,)) = self.rows, self.rows.groups, block
        cells = rows.open(k, box, first, count)
        dy_cells = self.dy.open(k, box, first * groups.outputs, count * groups.outputs)
        with k.apart():
            for tile in rows.tiles(k, box, cells, count):
                dy = self._read_dy(k, tile, dy_cells)
                with k.loop(groups.turns) as turn:
                    window = sums + (tile.vector * groups.turns + turn) * self.turn_size
                    self._add_tile(k, tile, dy, window)
                    for cell in dy:
                        cell.value = groups.turn(cell.value)

    def finish(self, k: Kernel, block: Box, sums: Pointer, filters: Filters) -> None:
        (first,), (count,) = block
        for match in self.packing.matches(k, first, count):
            value = (sums + match.packed).load(self.packing.lanes)
            (filters.view.base + match.given).write(value, match.length)

    def _read_dy(self, k: Kernel, tile: RowTile, cells: View) -> list[Variable]:
        groups = self.rows.groups
        channel = tile.vector * (groups.per_vector * groups.outputs)
        start = cells.at(*tile.cell[:X]) + tile.cell[X] * self.pitch + channel
        if self.prefetches:
            self.rows.prefetch(k, tile, start + cells.strides[Y], self.pitch, tile.cells)
        places = (start + i * self.pitch for i in range(tile.cells))
        return [k.variable(groups.read(k, place, tile.groups, groups.outputs)) for place in places]

    def _add_tile(self, k: Kernel, tile: RowTile, dy: Sequence[Variable], window: Pointer) -> None:
        rows, lanes = self.rows, self.rows.groups.lanes
        chains = self.chains if tile.cells > 2 * self.chains else 1
        for line, offset in rows.each_line(k, tile):
            for taps in rows.shape.parts:
                zero = k.zeros(window.dtype)
                sums = {j: [k.variable(zero) for _ in range(chains)] for _, j, _ in taps}
                for x, uses in rows.columns(k, tile, line, taps):
                    _add_products(k, x, [(sums[j][i % chains], dy[i].value) for i, j in uses])
                for j, parts in sums.items():
                    place = window + offset + j * lanes
                    place.store(sum((part.value for part in parts), place.load(lanes)))


def _add_products(k: Kernel, x: Value, terms: Sequence[tuple[Variable, Value]]) -> None:
    """Add x times each factor to the sum beside it."""
    for total, factor in terms:
        is_float = x.dtype.kind == "f"
        total.value = fma(x, factor, total.value) if is_float else total.value + x * factor
    k.settle([total.value for total, _ in terms])
