"""Plans the Winograd kernel, for the forward pass and for the gradient of the data."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import prod

from tilewright.cpu.gemm.panels import SHORT_ROWS
from tilewright.cpu.gemm.schedule import Schedule, Scheduler
from tilewright.cpu.gemm.sharing import share
from tilewright.cpu.machine import rates
from tilewright.cpu.ops.convolution import costs
from tilewright.cpu.ops.convolution.destination import is_buffered, plan_destination
from tilewright.cpu.ops.convolution.direct.forward import DirectScheduler
from tilewright.cpu.ops.convolution.weights import packing_cycles
from tilewright.cpu.ops.convolution.winograd.guard import Guard
from tilewright.cpu.ops.convolution.winograd.kernel import Winograd, emit
from tilewright.cpu.ops.convolution.winograd.packing import pack
from tilewright.cpu.ops.convolution.winograd.reader import Reader
from tilewright.cpu.ops.convolution.winograd.tiles import Tiling
from tilewright.cpu.threading.program import Program
from tilewright.kernels.grids import Grid, round_up
from tilewright.language.arguments import Fixed
from tilewright.language.values import ceil_div

_LEAST_TILES = 48  # in a box, if all the weights stream past it from beyond L2


@dataclass(frozen=True)
class ForwardScheduler(Scheduler):
    tiling: Tiling
    depth: int  # terms in a running sum; a short one keeps its weights in L1 and its error small

    @property
    def roundings(self) -> int:
        """The number of roundings in a sum: within a chunk of the inputs, and between chunks."""
        return self.depth + ceil_div(self.tiling.problem.inputs, self.depth)

    @cached_property
    def _direct(self) -> DirectScheduler:
        return DirectScheduler(self.tiling.problem, dot_product=None)

    @property
    def _weight_bytes(self) -> int:
        """The size of one group's transformed weights."""
        p = self.tiling.problem
        return self.tiling.points * p.inputs * round_up(p.outputs, p.lanes) * p.dtype.itemsize

    @property
    def _tile_bytes(self) -> int:
        """The size of one tile's transformed sources."""
        p = self.tiling.problem
        return self.tiling.points * self.tiling.pitch(p.inputs) * p.dtype.itemsize

    @cached_property
    def _box_tiles(self) -> float:
        """The tiles in a box. Each box streams all the weights, so far weights make it larger."""
        p, weights = self.tiling.problem, self._weight_bytes
        l2, l3 = p.machine.caches[1:]
        products = self.tiling.points * p.panels.width * p.dtype.itemsize
        least = 30 if weights < l2 else _LEAST_TILES if weights < l3 / 2 else 64
        return max(min(l2 * 0.6 / (self._tile_bytes + products), 64), least)

    @cached_property
    def cycles(self) -> float:
        tiling, p, schemes = self.tiling.nominal, self.tiling.problem.nominal, self.tiling.schemes
        vectors_in, vectors_out = ceil_div(p.inputs, p.lanes), ceil_div(p.outputs, p.lanes)
        cycles = self._product_cycles(tiling.grid(self._box_tiles))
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
            size = p.groups * self._weight_bytes * (1 + prod(p.window) / tiling.points / 2)
            each = tiling.transform_cycles(p.window) + rates.TRANSPOSE * prod(p.window)
            cycles += packing_cycles(p) + 2 * rates.traffic(p.machine, size, 2 * size)
            cycles += p.groups * p.inputs * vectors_out * each
        return cycles

    def _product_cycles(self, grid: Grid) -> float:
        """The cycles for the products of all points, in boxes that each read the weights."""
        tiling, p, boxes = self.tiling.nominal, self.tiling.problem.nominal, grid.boxes
        rows = tiling.tiles + boxes * (tiling.count(grid.steps) % p.panels.rows > 0)
        each = p.inputs * p.panels.cycles(p.outputs)
        each += rates.PARTIAL_SUM * ceil_div(p.outputs, p.lanes) * p.inputs / self.depth
        size, box = p.groups * self._weight_bytes, self._tile_bytes * rows / boxes
        # The arrays and other programs share the caches with the weights, and cores share memory.
        weights = rates.traffic(p.machine, boxes * size, 2 * size)
        weights *= 1.6 if size > p.machine.caches.l3 * 0.9 else 1
        reads = p.groups * boxes * (1 + ceil_div(p.outputs, p.panels.width))
        data = rates.traffic(p.machine, reads * box, box) if box > p.machine.caches.l2 else 0
        exposed = 0.15 * data + weights * min(0.8, 0.15 + 0.7 * size / p.machine.caches.l3)
        return rates.overlapped(p.groups * tiling.points * rows * each, weights + data) + exposed

    @cached_property
    def schedule(self) -> Schedule:
        tiling, p = self.tiling.nominal, self.tiling.problem.nominal
        boxes, blocks = share(
            p.machine,
            p.panels,
            self.cycles,
            tiling.grid,
            (p.groups, p.outputs),
            most_rows=self._box_tiles,
            weight_rows=3 if self._weight_bytes < p.machine.caches.l2 else 16,
            reading=0.25,  # tasks that share a box each transform its sources
            rows_in=tiling.count,
        )
        boxes = boxes.stretched(self.tiling.problem.cells, tiling.periods)
        return Schedule(p.panels, self.depth, boxes, blocks)

    def build(self) -> Program:
        tiling, p, width = self.tiling, self.tiling.problem, self.tiling.problem.panels.width
        program = Program(p.operation, p.machine.target)
        grid, blocks = self.schedule.boxes, self.schedule.blocks
        rows = tiling.count(grid.steps) + SHORT_ROWS - 1
        packed = pack(program, tiling, width)
        layout = Reader.layout(p, p.source, grid, p.inputs)
        kernel = Winograd(
            schemes=tiling.schemes,
            walk=tiling.walk,
            guard=Guard.of(program, tiling, grid, packed.profile, self.roundings),
            panels=p.panels,
            inputs=Fixed(p.inputs),
            depth=Fixed(self.depth),
            outputs=p.outputs,
            weights=packed.transformed,
            fetches_rows=self._tile_bytes * _LEAST_TILES > p.machine.caches.l2,
            direct=self._direct.kernel(program, grid, layout, packed.plain),
            reader=Reader.of(program, tiling, layout, p.inputs),
            destination=plan_destination(program, p, grid.steps, width),
            points=tiling.scratch(program, rows, tiling.pitch(p.inputs)),
            products=tiling.scratch(program, rows, width),
        )
        program.step(emit, grid.times(blocks), kernel)
        return program
