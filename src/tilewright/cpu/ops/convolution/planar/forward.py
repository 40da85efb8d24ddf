"""The forward pass and its adjoint. The weights are read where they lie."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import prod
from operator import mul

import numpy as np

from tilewright.cpu.gemm.panels import padded_pitch
from tilewright.cpu.machine import rates
from tilewright.cpu.ops.convolution import costs
from tilewright.cpu.ops.convolution.destination import (
    Destination,
    operands_in_place,
    target_and_epilogue,
)
from tilewright.cpu.ops.convolution.planar.columns import Columns, column_cycles, longest_column
from tilewright.cpu.ops.convolution.planar.kernel import (
    LONGEST_RUN,
    Planar,
    PlanarTile,
    TileProduct,
    emit,
)
from tilewright.cpu.ops.convolution.planar.partition import Partition, reason_to_decline
from tilewright.cpu.ops.convolution.planar.patch import RowPatch, is_channels_last, strided_cycles
from tilewright.cpu.ops.convolution.planar.staging import Stager
from tilewright.cpu.ops.convolution.problem import CHANNELS_FIRST, C, N, Problem, X, Y, Z
from tilewright.cpu.ops.convolution.source import prefetch_distance
from tilewright.cpu.threading.program import Program
from tilewright.kernels.grids import Grid, even_step, round_up
from tilewright.kernels.views import View
from tilewright.language.arguments import Fixed
from tilewright.language.memory import LONGEST_SHUFFLED_STRIDE
from tilewright.language.values import ceil_div
from tilewright.operations.specs import dense_strides
from tilewright.runtime.plan import Declined, Proposal

_MOST_ROWS = 14
_MOST_TASKS = 256


def propose(problem: Problem) -> Iterator[Proposal | Declined]:
    if reason := reason_to_decline(problem):
        yield Declined("planar", reason)
        return
    schedule = _Schedule(problem, *_choose_tile(problem))
    tile = "{} channels x {} rows x {} vectors".format(*schedule.tile)
    details = {"tile": tile, "box": schedule.grid.steps}
    yield Proposal("planar", rates.seconds(schedule.cycles), schedule.build, details)


def _choose_tile(p: Problem) -> tuple[PlanarTile, int]:
    """The register tile, and the most taps of a column, whose weights stay in registers too."""
    target = p.machine.target
    registers = target.registers - (2 if target.isa == "sse2" else 1)  # one holds the data
    outputs = even_step(p.outputs, registers // 5)
    taps = even_step(longest_column(p), registers / 3.4 / outputs)
    room = registers // outputs - taps

    def cost(tile: PlanarTile) -> float:
        return _tiles_in_plane(p, tile) * (_column_cycles(tile, taps) + 3)

    widths = [v for v in ((2, 1, 4, 8) if taps > 1 else (4, 2, 1, 8)) if v <= room]
    tallest = [PlanarTile(outputs, min(room // v, _MOST_ROWS), v) for v in widths]
    tiles = tallest + [tile._replace(rows=even_step(p.cells[Y], tile.rows)) for tile in tallest]
    # The first that is nearly the best, so that most sizes of image share their code.
    enough = 1.08 * min(map(cost, tiles))
    return next(tile for tile in tiles if cost(tile) <= enough), taps


def _tiles_in_plane(p: Problem, tile: PlanarTile) -> int:
    return ceil_div(p.cells[Y], tile.rows) * ceil_div(p.cells[X], tile.vectors * p.lanes)


def _column_cycles(tile: PlanarTile, taps: int) -> float:
    return column_cycles(tile.outputs, tile.rows, taps, tile.vectors, tile.outputs * taps)


@dataclass(frozen=True)
class _Schedule:
    problem: Problem
    tile: PlanarTile
    longest: int

    @property
    def is_buffered(self) -> bool:
        """Whether the target's channels are so many and so close that squares are transposed."""
        p = self.problem
        return is_channels_last(p, p.target) and p.groups * p.outputs > LONGEST_SHUFFLED_STRIDE

    @cached_property
    def partition(self) -> Partition:
        tile = self.tile.rows, self.tile.vectors * self.problem.lanes
        beside = self.is_buffered * self.problem.outputs * self.problem.phases
        return Partition.of(self.problem, tile, beside, _MOST_TASKS)

    @property
    def grid(self) -> Grid:
        return self.partition.grid

    @property
    def blocks(self) -> Grid:
        return self.partition.blocks

    @cached_property
    def patch(self) -> RowPatch:
        p = self.problem
        return RowPatch(p, p.source, p.axes, self.grid.steps, self.blocks.volume * p.inputs)

    @cached_property
    def columns(self) -> Columns:
        return Columns(self.patch, self.longest)

    @property
    def interleaved(self) -> int:
        """The number of phases along x that are interleaved in registers and stored together."""
        up = self.problem.axes[X].up
        return up if up <= LONGEST_SHUFFLED_STRIDE else 1

    @cached_property
    def cycles(self) -> float:
        p, tile = self.problem, self.tile
        planes = p.groups * ceil_div(p.outputs, tile.outputs) * prod(p.cells[:Y])
        columns = sum(n * _column_cycles(tile, taps) for taps, n in self.columns.counts.items())
        pitch = 1 if self.is_buffered else p.strides[p.target][X] or 1
        vector = strided_cycles(pitch * p.axes[X].up // self.interleaved, p.lanes) + (
            self.interleaved > 1
        )
        if self.is_buffered:
            channels = self.blocks.volume * p.outputs
            vector += rates.TRANSPOSE * round_up(channels, p.lanes) / channels
        each = p.inputs * columns + p.phases * (15 + prod(tile) * vector)
        staging = self.grid.boxes * self.blocks.boxes * self.patch.cycles
        size = p.weight_count * p.dtype.itemsize  # each box reads the weights one by one
        memory = 0.8 * costs.array_traffic(p) + 2 * rates.traffic(
            p.machine, self.grid.boxes * size, size
        )
        return planes * _tiles_in_plane(p, tile) * each + staging + memory

    def build(self) -> Program:
        p, tile, interleaved, lengths = (
            self.problem,
            self.tile,
            self.interleaved,
            list(self.columns.counts),
        )
        program = Program(p.operation, p.machine.target)
        program.in_place = operands_in_place(p)
        phases = product(*(range(axis.up) for axis in p.axes[Z:]))
        tables = [self.columns.table(phase, length) for phase in phases for length in lengths]
        overhang = tile.rows * self.patch.strides[Y] + (tile.vectors + 1) * p.lanes
        tile_product = TileProduct(
            tile=PlanarTile(*map(Fixed, tile)),
            inputs=_fixed_if_one(p.inputs),
            lengths=tuple(map(Fixed, lengths)),
            bounds=program.table(np.cumsum([0, *(table.size for table in tables)])),
            columns=program.table(np.concatenate([np.empty((0, 2), np.int64), *tables])),
            weight_strides=(self.columns.weight_step, p.weight_strides[3]),
            is_long=p.phase_taps * p.inputs > LONGEST_RUN,
        )
        ups = (*(axis.up for axis in p.axes[:X]), p.axes[X].up // interleaved)
        kernel = Planar(
            product=tile_product,
            source=Stager.of(program, self.patch, self.partition.ahead(p, p.source), overhang),
            weights=View(program.array(p.weights), p.weight_strides[:3:-1]),
            outputs=_fixed_if_one(p.outputs),
            destination=self._destination(program),
            interleaved=Fixed(interleaved),
            ups=tuple(map(_fixed_if_one, ups)),
            ahead=0 if self.is_buffered else self.partition.ahead(p, p.target),
            prefetches=int(self._gains_by_prefetching),
        )
        program.numbered_step(
            emit, self.grid.boxes * self.blocks.boxes, kernel, self.grid, self.blocks
        )
        return program

    @property
    def _gains_by_prefetching(self) -> bool:
        """Whether the source is likely to lie outside the caches, and is read without wide gaps."""
        p = self.problem
        is_dense = all(0 < n <= LONGEST_SHUFFLED_STRIDE for n in (self.patch.pitch, p.axes[Y].down))
        return is_dense and p.array_bytes > p.machine.caches.l3 / 4

    def _destination(self, program: Program) -> Destination:
        p, (target, epilogue) = self.problem, target_and_epilogue(program, self.problem)
        ups, sizes = zip(*((axis.up, axis.targets) for axis in p.axes), strict=True)
        along, buffer = C if self.is_buffered else X, None
        if self.is_buffered:
            shape = (*map(mul, self.grid.steps, ups), self.blocks.volume * p.outputs)
            *strides, _ = dense_strides(shape, (C, N, Z, Y, X))
            plane = padded_pitch(prod(shape[:C]), p.dtype)
            buffer = View.of(
                program.local(p.dtype, plane * shape[C]), (*strides, plane), CHANNELS_FIRST
            )
        else:
            target = View(target.base, p.strides[p.target]).fixing(X)
        epilogue = epilogue.with_operands(lambda view: view.fixing(along))
        return Destination(target, epilogue, buffer, ups, sizes, prefetch_distance(p, p.target))


def _fixed_if_one(count: int) -> int:
    """Compile in a count of 1, so that its loop leaves no trace in the code."""
    return Fixed(1) if count == 1 else count
