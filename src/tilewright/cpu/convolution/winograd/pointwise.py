"""A pointwise convolution as one product in pairs, which needs no transform."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

from tilewright.cpu.convolution import costs
from tilewright.cpu.convolution.boxes import Grid, cut
from tilewright.cpu.convolution.problem import X, Z
from tilewright.cpu.convolution.sink import Sink, is_buffered, plan_sink
from tilewright.cpu.convolution.source import InPlace, Patch, Staged, Whole
from tilewright.cpu.convolution.tile import SHORT_ROWS
from tilewright.cpu.convolution.weights import fill_panels, packing_cycles
from tilewright.cpu.convolution.winograd.product import LEAST_ROWS, Product, ProductPlan
from tilewright.cpu.program import Program
from tilewright.cpu.views import View, dot
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.module import I64
from tilewright.language.values import Int, Value, ceil_div, minimum


@dataclass(frozen=True)
class PointwiseSchedule:
    """For a window of one tap, which falls on data for every target."""

    product: ProductPlan

    @property
    def _box_rows(self) -> float:
        """A box stays in L2, and streams all the weights."""
        p = self.product.problem
        return max(min(p.machine.caches.l2 / 2 / self.product.row_bytes, 128), LEAST_ROWS)

    @cached_property
    def cycles(self) -> float:
        product, p = self.product, self.product.problem
        cycles = product.cycles(p.target_pixels, ceil_div(p.target_pixels, int(self._box_rows)))
        cycles += p.groups * p.target_pixels * (1.5 * ceil_div(p.outputs, p.lanes) + 3)
        cycles += 0.5 * costs.array_traffic(p)
        if not p.has_adjacent_channels(p.source):
            cycles += costs.staging(p, p.target_pixels)
        if is_buffered(p):
            cycles += costs.unstaging(p)
        return cycles + (0 if p.is_prepared else packing_cycles(p) + product.balancing_cycles)

    def build(self) -> Program:
        p, panels = self.product.problem, self.product.panels
        program = Program(p.operation, p.machine.target)
        is_copied = is_buffered(p) or not p.has_adjacent_channels(p.source)
        granule = p.lanes if is_copied else panels.rows
        cut_by = partial(cut, p.cells, granule=granule)
        grid, blocks = self.product.share(self.cycles, cut_by, self._box_rows)
        layout = (
            Whole(p, p.source, p.axes)
            if p.has_adjacent_channels(p.source)
            else Patch(p, p.source, p.axes, grid.steps, p.inputs, is_padded=False)
        )
        with self.product.packing(program) as product:
            fill_panels(program, p, panels.width, product.weights, self.product.matrix_rows)
        rows, pitch = grid.volume + SHORT_ROWS - 1, self.product.pitch
        kernel = _Pointwise(
            product=product,
            source=layout.source(program),
            origin=sum(layout.offset(i, p.axes[i].offsets[0]) for i in range(Z, X + 1)),
            sink=plan_sink(program, p, grid.steps, panels.width),
            rows=View(program.local(p.dtype, rows * pitch), (Fixed(pitch), Fixed(1))),
            sums=program.local(p.dtype, rows * panels.width),
            pixels=program.local(I64, 2 * rows),
            alarm=program.alarm,
        )
        program.step(_emit, grid.boxes * blocks.boxes, kernel, grid, blocks)
        return program


class _Pointwise(NamedTuple):
    product: Product
    source: InPlace | Staged
    origin: Int  # from a cell to its tap
    sink: Sink
    rows: View  # [pixel, input]
    sums: Pointer
    pixels: Pointer  # for each pixel: its offsets in the source and in the outlet
    alarm: Pointer


def _emit(k: Kernel, task: Value, kernel: _Pointwise, grid: Grid, blocks: Grid) -> None:
    box, product, pixels = grid.box(task // blocks.boxes), kernel.product, kernel.pixels
    (group, first), (_, channels) = blocks.box(task % blocks.boxes)
    cells = kernel.source.open(k, box, group * product.inputs, product.inputs)
    outputs, width, listed = product.outputs, product.panels.width, k.variable(0)
    with k.loops(*box.extent) as cell:
        entry = pixels + 2 * listed.value
        for spare in (0, 2):  # a tile that overhangs repeats the last pixel
            entry[spare] = dot(cell, cells.strides) + kernel.origin
            entry[spare + 1] = kernel.sink.open(box, 0).offset(cell)
        listed.value += 1
    count = listed.value
    with k.apart():
        product.balance(
            k, group, lambda r: cells.base + pixels[2 * r], kernel.rows, count + 1, kernel.alarm
        )
    with k.loop(first, first + channels, width) as output:
        channel, matrix = group * outputs + output, product.matrix(group, output, 0)
        outlet = kernel.sink.open(box, channel)
        for wide in product.panels.each_width(k, output + width >= outputs):
            with k.apart():
                for row, tile in product.each_tile(
                    k, kernel.rows, count, matrix, wide, kernel.sums
                ):
                    offsets = [pixels[2 * (row + r) + 1] for r in range(len(tile.sums))]
                    outlet.store_tile(tile, offsets, wide)
        kernel.sink.close(k, box, channel, minimum(outputs - output, width))
