"""The kernel of the forward pass and its adjoint."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import product
from math import prod
from typing import NamedTuple

from tilewright.cpu.blocks.products import add_products
from tilewright.cpu.blocks.transfer import clear
from tilewright.cpu.gemm.accuracy import LONGEST_SUM
from tilewright.cpu.ops.convolution.destination import Destination
from tilewright.cpu.ops.convolution.planar.columns import column_uses
from tilewright.cpu.ops.convolution.planar.schedule import PlanarTile
from tilewright.cpu.ops.convolution.planar.staging import Stager, next_outputs
from tilewright.cpu.ops.convolution.problem import C, X, Y, Z
from tilewright.kernels.epilogue import Epilogue
from tilewright.kernels.grids import Box
from tilewright.kernels.views import View
from tilewright.language.kernel import Kernel
from tilewright.language.lanes import select_lanes
from tilewright.language.memory import Pointer
from tilewright.language.tails import store_first
from tilewright.language.values import Int, Value, ceil_div, is_known, minimum

LONGEST_RUN = LONGEST_SUM // 4  # products in a run. The runs then have a running sum of their own.


class TileProduct(NamedTuple):
    """The sums of one tile, over all inputs and all columns of taps."""

    tile: PlanarTile
    inputs: Int
    lengths: tuple[int, ...]  # the numbers of taps that columns have
    bounds: Pointer  # where the columns of each phase and length start
    columns: Pointer
    weight_strides: tuple[Int, Int]  # along a column, and from input to input
    is_long: bool  # whether the products take several runs

    def compute(
        self, k: Kernel, cells: View, filters: Sequence[Pointer], phase: Int, result: Pointer
    ) -> None:
        """Write one tile to result[output, row, vector]."""
        dtype, (outputs, rows, vectors) = result.dtype, self.tile
        lanes, (tap_stride, input_stride) = k.lanes(dtype), self.weight_strides
        sums = {index: k.variable(k.zeros(dtype)) for index in product(*map(range, self.tile))}

        def add_column(line: Pointer, offset: Value, taps: int) -> None:
            weights = [
                [
                    (own + offset + t * tap_stride).read(dtype, 1).broadcast(lanes)
                    for t in range(taps)
                ]
                for own in filters
            ]
            for uses in column_uses(rows, taps):
                for v in range(vectors):
                    terms = [
                        (sums[o, y, v], weights[o][t]) for o in range(outputs) for y, t in uses
                    ]
                    add_products(k, (line + v * lanes).load(lanes), terms)
                line += cells.strides[Y]

        def end_run() -> None:
            for number, total in enumerate(sums.values()):
                place = result + number * lanes
                place.store(total.value + place.load(lanes) if self.is_long else total.value)
                total.value = run.value = 0

        run = k.variable(0)
        if self.is_long:
            clear(k, result, len(sums) * lanes)
        bounds = [self.bounds[phase * len(self.lengths) + n] for n in range(len(self.lengths) + 1)]
        with k.loop(self.inputs) as i:
            for taps, first, stop in zip(self.lengths, bounds, bounds[1:], strict=False):
                with k.loop(first, stop, 2) as word:
                    line = cells.at(0, 0, 0, 0, i) + self.columns[word]
                    add_column(line, self.columns[word + 1] + i * input_stride, taps)
                    if self.is_long:
                        run.value += taps
                        with k.when(run.value >= LONGEST_RUN):
                            end_run()
        end_run()


class Planar(NamedTuple):
    """The loops around the tile, and the stores of its results."""

    product: TileProduct
    source: Stager
    weights: View  # [group, output]
    outputs: Int
    destination: Destination  # it has a buffer where the target's channels lie side by side
    interleaved: int  # phases along x that are stored together
    ups: tuple[Int, ...]  # the phases along each axis that are stored separately
    ahead: Int  # elements of the target from this task's box to the next task's
    prefetches: Int  # whether to prefetch the source beside the arithmetic

    def compute(self, k: Kernel, box: Box, block: Box, cells: View, phase: Sequence[Int]) -> None:
        """Write the targets of one phase, from the staged source."""
        ((first,), (groups,)), tile, interleaved = block, self.product.tile, self.interleaved
        width, inputs = tile.vectors * k.lanes(cells.base.dtype), self.product.inputs
        sizes = [
            ceil_div(n - r, up)
            for n, r, up in zip(self.destination.sizes, phase, self.ups, strict=True)
        ]
        start, extent = box.scaled((1, 1, 1, interleaved), sizes)
        number = ((phase[Z] * self.ups[Y] + phase[Y]) * self.ups[X] + phase[X]) * interleaved

        def by_cells(view: View) -> View:
            strides = (s * up for s, up in zip(view.strides, (*self.ups, 1), strict=True))
            return View(view.at(*phase), tuple(strides)).shifted(*start, first * self.outputs)

        target, epilogue = self._destination(box, first * self.outputs)
        target, epilogue = by_cells(target), epilogue.with_operands(by_cells)
        with (
            k.loops(*extent[:Y]) as (n, z),
            k.loop(0, self.outputs, tile.outputs) as output,
            k.loop(0, extent[Y], tile.rows) as y,
            k.loop(0, box.extent[X], width) as x,
        ):
            counts = (
                minimum(self.outputs - output, tile.outputs) if tile.outputs > 1 else 1,
                minimum(extent[Y] - y, tile.rows) if tile.rows > 1 else 1,
                minimum(extent[X] - x * interleaved, width * interleaved),
            )
            chosen = [minimum(output + o, self.outputs - 1) for o in range(tile.outputs)]
            ahead = next_outputs(output, tile.outputs, self.outputs, target, self.ahead)
            with k.loop(groups) as g:
                with k.when((output + number).equals(0) & (k.integer(self.prefetches) > 0)):
                    cell = [a + b for a, b in zip(box.start, (n, z, y, x), strict=True)]
                    self.source.prefetch(k, (*cell, (first + g) * inputs), inputs, tile.rows, width)
                filters = [self.weights.at(first + g, o) for o in chosen]
                own = cells.shifted(n, z, y, x, g * inputs)
                sums = self._compute_interleaved(k, own, filters, number)
                corner = (n, z, y, x * interleaved, g * self.outputs + output)
                self._store(
                    k, sums, counts, target.shifted(*corner), epilogue.shifted(*corner), ahead
                )

    def _destination(self, box: Box, channel: Int) -> tuple[View, Epilogue]:
        """The view in which tiles are stored, indexed like the whole target, and its epilogue."""
        destination = self.destination
        if destination.buffer is None:
            return destination.target, destination.epilogue
        corner = (*box.scaled(destination.ups, destination.sizes).start, channel)
        return destination.buffer.shifted(*(-index for index in corner)), Epilogue()

    def _compute_interleaved(
        self, k: Kernel, cells: View, filters: Sequence[Pointer], phase: Int
    ) -> View:
        """Compute a tile for each interleaved phase, and merge them as [output, row, x]."""
        dtype, tile, interleaved = cells.base.dtype, self.product.tile, self.interleaved
        lanes = k.lanes(dtype)
        size, width = prod(tile) * lanes, tile.vectors * lanes * interleaved
        result = by_phase = k.stack(dtype, interleaved * size)
        with k.loop(interleaved) as r:
            self.product.compute(k, cells, filters, phase + r, by_phase + r * size)
        if interleaved > 1:
            result = k.stack(dtype, interleaved * size)
            with k.loop(0, size, lanes) as at:
                vectors = [(by_phase + r * size + at).load(lanes) for r in range(interleaved)]
                for first in range(0, interleaved * lanes, lanes):
                    picks = [divmod(first + lane, interleaved)[::-1] for lane in range(lanes)]
                    (result + at * interleaved + first).store(select_lanes(vectors, picks))
        return View(result, (tile.rows * width, width, 1))

    def _store(
        self,
        k: Kernel,
        sums: View,
        counts: Sequence[Int],
        target: View,
        epilogue: Epilogue,
        ahead: Int,
    ) -> None:
        lanes, pitch = k.lanes(sums.base.dtype), target.strides[X]

        def read(index: Sequence[Int], count: Int, view: View) -> Value:
            return view.at(*index).load(lanes, count, view.strides[X])

        for x, count in k.strips(counts[-1], lanes):
            with k.loops(*counts[:-1]) as (o, y):
                index = (0, 0, y, x, o)
                place = target.at(*index)
                value = epilogue.apply(sums.at(o, y, x).load(lanes), partial(read, index, count))
                if is_known(pitch, 1):
                    store_first(k, place, place.encode(value), count)
                else:
                    place.write(value, count, pitch)
                (place + ahead).prefetch(level=2)


def emit(k: Kernel, task: Box, kernel: Planar) -> None:
    """Write the targets in a box [n, z, y, x, group]."""
    box, block = task.split(C)
    ((first,), (groups,)), inputs = block, kernel.product.inputs
    cells = kernel.source.open(k, box, first * inputs, groups * inputs)
    with k.loops(*kernel.ups) as phase, k.outlined():
        kernel.compute(k, box, block, cells, phase)
    kernel.destination.close(k, box, first * kernel.outputs, groups * kernel.outputs)
