"""A pointwise convolution as one product in pairs, which needs no transform."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

from tilewright.cpu.convolution import costs
from tilewright.cpu.convolution.boxes import Box, Grid, cut
from tilewright.cpu.convolution.pixels import Line, Listed, Run, most_rows, plan_pixels
from tilewright.cpu.convolution.sink import Sink, is_buffered, plan_sink
from tilewright.cpu.convolution.source import InPlace, Patch, Staged, Whole
from tilewright.cpu.convolution.weights import fill_panels, packing_cycles
from tilewright.cpu.convolution.winograd.product import LEAST_ROWS, Product, ProductPlan
from tilewright.cpu.program import Program
from tilewright.cpu.views import View
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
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
        rows, pitch = most_rows(p, grid), self.product.pitch
        kernel = _Pointwise(
            product=product,
            source=layout.source(program),
            sink=plan_sink(program, p, grid.steps, panels.width),
            rows=View(program.local(p.dtype, rows * pitch), (Fixed(pitch), Fixed(1))),
            sums=program.local(p.dtype, rows * panels.width),
            pixels=plan_pixels(program, p, grid, layout, 0),
            alarm=program.alarm,
        )
        program.step(_emit, grid.boxes * blocks.boxes, kernel, grid, blocks)
        return program


class _Pointwise(NamedTuple):
    product: Product
    source: InPlace | Staged
    sink: Sink
    rows: View  # [pixel, input]
    sums: Pointer
    pixels: Line | Listed
    alarm: Pointer

    def read(self, k: Kernel, cells: View, run: Line | Run, group: Int) -> None:
        """Fill the rows, and one more for a tile that overhangs."""
        with k.apart(), run.each_tap(k) as (offset, _):

            def source(pixel: Value) -> Pointer:
                return cells.base + (run.in_source(pixel, 1)[0] + offset)

            self.product.balance(k, group, source, self.rows, run.stop + 1, self.alarm)

    def compute_panel(
        self, k: Kernel, box: Box, run: Line | Run, group: Int, output: Value
    ) -> None:
        product, width = self.product, self.product.panels.width
        channel, matrix = group * product.outputs + output, product.matrix(group, output, 0)
        outlet, rows = self.sink.open(box, channel), k.integer(run.stop)
        for count in product.panels.each_width(k, output + width >= product.outputs):
            with k.apart():
                for row, tile in product.each_tile(k, self.rows, rows, matrix, count, self.sums):
                    outlet.store_tile(tile, run.in_outlet(row, len(tile.sums)), count)
        self.sink.close(k, box, channel, minimum(product.outputs - output, width))


def _emit(k: Kernel, task: Value, kernel: _Pointwise, grid: Grid, blocks: Grid) -> None:
    box, product = grid.box(task // blocks.boxes), kernel.product
    (group, first), (_, channels) = blocks.box(task % blocks.boxes)
    cells = kernel.source.open(k, box, group * product.inputs, product.inputs)
    pixels = kernel.pixels.open(k, box, cells, kernel.sink.open(box, 0))
    with pixels.each_run(k) as run:  # there is just one
        kernel.read(k, cells, run, group)
        with k.loop(first, first + channels, product.panels.width) as output:
            kernel.compute_panel(k, box, run, group, output)
