"""Plans the direct kernel, for the forward pass and for the gradient of the data."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod

from tilewright.cpu.gemm.accuracy import LONGEST_SUM
from tilewright.cpu.gemm.dot_products import DotProduct, pack_words
from tilewright.cpu.gemm.packing import pack_panels
from tilewright.cpu.gemm.panels import SHORT_ROWS
from tilewright.cpu.gemm.product import MOST_UNROLLED
from tilewright.cpu.gemm.schedule import Schedule, Scheduler
from tilewright.cpu.gemm.sharing import share
from tilewright.cpu.gemm.upcoming import Upcoming, large_operands
from tilewright.cpu.machine import rates
from tilewright.cpu.ops.convolution import costs
from tilewright.cpu.ops.convolution.destination import (
    is_buffered,
    operands_in_place,
    plan_destination,
)
from tilewright.cpu.ops.convolution.direct.kernel import Direct, DirectTask, emit
from tilewright.cpu.ops.convolution.pixels import Line, most_rows, plan_pixels
from tilewright.cpu.ops.convolution.problem import Problem
from tilewright.cpu.ops.convolution.source import ArrayLayout, PatchLayout, halo_depths
from tilewright.cpu.ops.convolution.weights import packer_of, packing_cycles
from tilewright.cpu.threading.program import Program
from tilewright.kernels.grids import Grid, cut, even_step, round_up
from tilewright.language.arguments import Fixed
from tilewright.language.memory import Pointer
from tilewright.language.module import DType
from tilewright.language.values import ceil_div
from tilewright.runtime.arrays import CACHE_LINE
from tilewright.runtime.plan import Declined, Proposal

_MOST_STRIDED_CHANNELS = 16  # beyond this, channels that lie far apart are staged


def propose(problem: Problem) -> Iterator[Proposal | Declined]:
    if not problem.operation.sums and problem.phase_taps > LONGEST_SUM:
        yield Declined("direct", f"one running sum would take over {LONGEST_SUM} taps")
        return
    scheduler = DirectScheduler.of(problem)
    is_few = problem.inputs <= MOST_UNROLLED
    name = "pointwise" if prod(problem.window) == 1 else "few-channel" if is_few else "direct"
    details: dict[str, object] = {
        "schedule": scheduler,
        "source": "staged" if scheduler.is_staged else "in place",
        "target": "through scratch" if is_buffered(problem, by_tiles=True) else "in place",
    }
    if scheduler.dot_product:
        details["products"] = scheduler.dot_product
    yield Proposal(name, rates.seconds(scheduler.cycles), scheduler.build, details)


@dataclass(frozen=True)
class DirectScheduler(Scheduler):
    problem: Problem
    dot_product: DotProduct | None

    @classmethod
    def of(cls, p: Problem) -> DirectScheduler:
        """The scheduler with the processor's dot products, where the types have some."""
        types = p.stored(p.source), p.stored(p.weights)
        return cls(p, DotProduct.choose(p.machine.target, *types, p.inputs, p.operation.sums))

    @property
    def _element(self) -> DType:
        """The type in which the tile reads the source."""
        return self.dot_product.element if self.dot_product else self.problem.dtype

    @property
    def _word(self) -> int:
        """The number of input channels that one step of the tile takes."""
        return self.dot_product.dot.depth if self.dot_product else 1

    @property
    def _steps(self) -> int:
        return ceil_div(self.problem.inputs, self._word)

    @property
    def _weight_bytes(self) -> int:
        """The size of one group's packed weights."""
        p = self.problem
        return prod(p.window) * self._steps * round_up(p.outputs, p.lanes) * p.dtype.itemsize

    @property
    def is_staged(self) -> bool:
        p = self.problem
        if self.dot_product is None and p.is_converted(p.source):
            return True
        if p.stored(p.source) != self._element or p.inputs % self._word:
            return True
        may_lie_apart = self.dot_product is None and p.inputs <= _MOST_STRIDED_CHANNELS
        return not (may_lie_apart or p.has_adjacent_channels(p.source))

    @cached_property
    def cycles(self) -> float:
        p = self.problem.nominal
        taps = prod(axis.products for axis in p.axes)
        # Each tap of a tile starts a loop, and each group lists its pixels and reads its lines.
        listing = 2 * rates.COPY if p.groups == 1 else rates.NEST
        stores = p.target_pixels * (rates.COPY * ceil_div(p.outputs, p.lanes) + listing)
        looping = rates.LOOP if self._steps > MOST_UNROLLED else 2 * rates.ALU
        stores += looping * taps * ceil_div(p.outputs, p.panels.width)
        # Each run of pixels ends in a short tile, and a small map has little else.
        ends = prod(sum(len(band.taps) for band in axis.bands) for axis in p.axes)
        step = taps * p.panels.cycles(p.outputs)
        step += ends * SHORT_ROWS * p.panels.cycles(p.outputs, SHORT_ROWS)
        arithmetic = p.groups * (self._steps * step + stores)
        weights = rates.traffic(p.machine, p.groups * self._weight_bytes)
        cycles = rates.overlapped(arithmetic, costs.array_traffic(p) + weights)
        if self.is_staged:
            cycles += costs.staging(p, min(p.source_pixels, p.target_pixels * prod(p.window)))
        if is_buffered(p, by_tiles=True):
            cycles += costs.unstaging(p)
        return cycles + (0 if p.is_prepared else packing_cycles(p))

    @cached_property
    def chunk(self) -> int:
        """The steps of one running sum. A panel's weights for them stay in the cache for a box."""
        p, granule = self.problem, CACHE_LINE // 4
        line = prod(p.window) * p.panels.width * p.dtype.itemsize
        longest = max(1, LONGEST_SUM // (p.phase_taps * self._word))
        most = min(p.machine.caches.l2 * 0.25 / line, longest // granule * granule or longest)
        return even_step(self._steps, most, granule if longest >= granule else 1)

    @cached_property
    def schedule(self) -> Schedule:
        p, width, rows = self.problem.nominal, self.problem.panels.width, self.problem.panels.rows
        l2 = p.machine.caches.l2
        fits = self._weight_bytes <= l2 / 2
        is_copied = self.is_staged or is_buffered(p, by_tiles=True)
        # A box's source stays in L2 for all its panels; the larger, the more each weight is used.
        lanes = self._steps * prod(min(a.down, a.window) for a in p.axes) + p.phases * width
        fitting = max(l2 * 0.3 / (lanes * p.dtype.itemsize), 8 * rows)
        # With a window it may come from L3, and the runs along the borders then fill their tiles.
        fitting *= 1 if is_copied else prod(p.window)
        worthwhile = 2 * rates.LEAST_TASK * prod(p.cells) * p.groups / self.cycles
        least = halo_depths(p.axes, times=2 * self.is_staged)
        # Fetching a panel's weights costs as much as so many rows, and is to be this share.
        weight_rows, weight_share = (4, 0.02) if fits else (16, 0.04)
        granule = p.lanes * 3 if is_copied else rows
        boxes, blocks = share(
            p.machine,
            p.panels,
            self.cycles,
            lambda volume: cut(p.cells, volume, granule, least),
            (p.groups, p.outputs),
            most_rows=min(fitting, max(weight_rows / weight_share, worthwhile)),
            weight_rows=weight_rows,
            reading=0.2 if self.is_staged else 0.05,
        )
        return Schedule(
            p.panels, self.chunk, boxes.stretched(self.problem.cells, [granule]), blocks
        )

    def _layout(self, grid: Grid) -> ArrayLayout | PatchLayout:
        p = self.problem
        if not self.is_staged:
            return ArrayLayout(p, p.source)
        raw = self.dot_product.element if self.dot_product else None
        return PatchLayout(p, p.source, grid.steps, p.inputs, is_padded=False, raw=raw)

    def build(self) -> Program:
        p, boxes = self.problem, self.schedule.boxes
        program = Program(p.operation, p.machine.target)
        program.in_place = operands_in_place(p)
        program.step(emit, boxes.times(self.schedule.blocks), self.task(program, boxes))
        return program

    def task(self, program: Program, grid: Grid) -> DirectTask:
        """Pack the weights, and give what computes a box of the grid."""
        p, dot_product, width = self.problem, self.dot_product, self.problem.panels.width
        layout = self._layout(grid)
        packer = packer_of(program, p, width)
        if dot_product:
            packed = pack_words(program, p.weights, packer, dot_product, p.operation.sums)
        else:
            packed = pack_panels(program, p.weights, packer, p.dtype)
        kernel = self.kernel(program, grid, layout, packed)
        destination = plan_destination(program, p, grid.steps, width, by_tiles=True)
        is_line = isinstance(kernel.pixels, Line)  # with a window, long sums hide the wait
        large = large_operands(p.operation, p.strides, p.machine) if is_line else {}
        upcoming = Upcoming.of(program, large)
        return DirectTask(kernel, layout.source(program), destination, upcoming)

    def kernel(
        self, program: Program, grid: Grid, layout: ArrayLayout | PatchLayout, packed: Pointer
    ) -> Direct:
        p, dot_product = self.problem, self.dot_product
        width, steps = p.panels.width, self._steps
        matrix = (dot_product.rows(p.inputs) if dot_product else steps) * width
        rows, is_chunked = most_rows(p, grid), self.chunk < steps
        return Direct(
            panels=p.panels,
            dot_product=dot_product,
            weights=packed,
            panel_size=prod(p.window) * matrix,
            inputs=Fixed(p.inputs) if steps <= MOST_UNROLLED else p.inputs,
            outputs=p.outputs,
            steps=Fixed(steps) if steps <= MOST_UNROLLED else steps,
            chunk=self.chunk if is_chunked else None,
            sums=program.local(p.dtype, rows * width) if is_chunked else None,
            prefetches=p.groups * self._weight_bytes > p.machine.caches.l2 / 2,
            pixels=plan_pixels(program, p, grid, layout, matrix),
        )
