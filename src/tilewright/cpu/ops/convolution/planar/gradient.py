"""The gradient of the weights. Each sum is a vector along the rows, whose lanes are added last."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from tilewright.cpu.blocks.products import add_products
from tilewright.cpu.gemm.packing import Filters
from tilewright.cpu.machine import rates
from tilewright.cpu.ops.convolution import costs
from tilewright.cpu.ops.convolution.gradient import assemble, choose_splits, target_axes
from tilewright.cpu.ops.convolution.planar.columns import (
    Columns,
    column_cycles,
    column_uses,
    longest_column,
)
from tilewright.cpu.ops.convolution.planar.partition import Partition, reason_to_decline
from tilewright.cpu.ops.convolution.planar.patch import RowPatch
from tilewright.cpu.ops.convolution.planar.staging import Stager, next_outputs
from tilewright.cpu.ops.convolution.problem import C, Problem, X, Y
from tilewright.cpu.ops.convolution.source import InPlace
from tilewright.cpu.threading.program import Program
from tilewright.kernels.grids import Box, Grid, even_step, round_up
from tilewright.kernels.views import View, dot
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel
from tilewright.language.lanes import lane_totals
from tilewright.language.memory import Pointer
from tilewright.language.values import Int, ceil_div, minimum
from tilewright.operations.intake import Array
from tilewright.runtime.plan import Declined, Proposal

_MOST_COLUMNS = 9  # each takes a register for its offset
_MOST_ROWS = 7
_MOST_TASKS = 64  # each box ends in sums across lanes, so boxes are larger than for the data


class _GradientTile(NamedTuple):
    """TileProduct for some outputs and columns of taps, and the rows of dy that lie beside them."""

    outputs: int
    columns: int
    taps: int
    rows: int

    @property
    def sums(self) -> int:
        return self.outputs * self.columns * self.taps


def propose(problem: Problem) -> Iterator[Proposal | Declined]:
    size = problem.weight_count // problem.groups * problem.dtype.itemsize
    crowds = problem.outputs >= problem.lanes and size > problem.machine.caches.l2 // 4
    if (
        reason := "a group's weights would crowd the cache"
        if crowds
        else reason_to_decline(problem)
    ):
        yield Declined("planar", reason)
        return
    schedule = _Schedule(problem)
    tiles = " and ".join("{} channels x {} columns of {} taps".format(*t) for t in schedule.tiles)
    details = {"tile": tiles, "box": schedule.grid.steps, "splits": schedule.splits}
    yield Proposal("planar", rates.seconds(schedule.cycles), schedule.build, details)


@dataclass(frozen=True)
class _Schedule:
    problem: Problem

    @property
    def _registers(self) -> int:
        return self.problem.machine.target.registers - 2

    @cached_property
    def outputs(self) -> int:
        return even_step(self.problem.outputs, (self._registers + 2) / 8)

    @cached_property
    def longest(self) -> int:
        """The most taps of a column. With several outputs, a load of x serves enough sums."""
        most = self._registers / 4 if self.outputs == 1 else 3 if self.outputs == 2 else 1
        return even_step(longest_column(self.problem), most)

    @cached_property
    def rows(self) -> int:
        most = min(_MOST_ROWS, self._registers / 3.5 / self.outputs) if self.longest > 1 else 1
        return even_step(self.problem.cells[Y], most)

    @cached_property
    def tiles(self) -> list[_GradientTile]:
        """The register tile for each length of column."""
        room, tiles = self._registers // self.outputs - self.rows, []
        for taps, count in self.columns.counts.items():
            columns = even_step(count * self.problem.inputs, min(room // taps, _MOST_COLUMNS))
            tiles.append(_GradientTile(self.outputs, columns, taps, self.rows))
        return tiles

    @cached_property
    def partition(self) -> Partition:
        beside = self.outputs if self.reads_in_place else self.problem.outputs
        return Partition.of(self.problem, (self.rows, self.problem.lanes), beside, _MOST_TASKS)

    @property
    def grid(self) -> Grid:
        return self.partition.grid

    @property
    def blocks(self) -> Grid:
        return self.partition.blocks

    @cached_property
    def patches(self) -> tuple[RowPatch, RowPatch]:
        p, steps, groups = self.problem, self.grid.steps, self.blocks.volume
        x = RowPatch(p, p.source, p.axes, steps, groups * p.inputs)
        return x, RowPatch(p, p.target, target_axes(p), steps, groups * p.outputs)

    @cached_property
    def columns(self) -> Columns:
        return Columns(self.patches[0], self.longest)

    @property
    def reads_in_place(self) -> bool:
        """Whether dy needs no staging."""
        p = self.problem
        is_dense = p.strides[p.target][X] == 1 or p.cells[X] == 1
        return is_dense and not p.is_converted(p.target)

    @cached_property
    def cycles(self) -> float:
        p, boxes, block = self.problem, self.grid.boxes, 0.0
        strips = prod(p.cells[:Y]) * ceil_div(p.cells[X], p.lanes)
        passes = strips * ceil_div(p.cells[Y], self.grid.steps[Y])
        for tile, count in zip(self.tiles, self.columns.counts.values(), strict=True):
            step = column_cycles(
                tile.outputs, tile.rows, tile.taps, tile.columns, tile.outputs * tile.rows
            )
            each = (
                strips * p.cells[Y] / tile.rows * step + 6 * passes + boxes * (20 + 2 * tile.sums)
            )
            block += ceil_div(count * p.inputs, tile.columns) * each
        staged = self.patches[:1] if self.reads_in_place else self.patches
        staging = boxes * self.blocks.boxes * sum(patch.cycles for patch in staged)
        arithmetic = p.groups * ceil_div(p.outputs, self.outputs) * block
        return arithmetic + staging + self._finish_cycles + 0.8 * costs.array_traffic(p)

    @property
    def _finish_cycles(self) -> float:
        return 2 * self.problem.weight_count

    @cached_property
    def splits(self) -> int:
        return choose_splits(self.problem, self.grid.boxes, self.cycles, self._finish_cycles)

    def build(self) -> Program:
        p, (x, dy) = self.problem, self.patches
        program, tile_sets, places, size = Program(p.operation, p.machine.target), [], [], 0
        for tile in self.tiles:
            in_patch, in_weights = self._columns_of_all_inputs(tile.taps).T
            count, room = ceil_div(len(in_patch), tile.columns), round_up(tile.sums, p.lanes)
            offsets = program.table(np.resize(in_patch, count * tile.columns))
            tile_sets.append(_TileSet(_GradientTile(*map(Fixed, tile)), count, offsets, size))
            column, tap = np.divmod(np.arange(len(in_patch) * tile.taps), tile.taps)
            number, place = np.divmod(column, tile.columns)
            in_sums = size + number * room + (place * tile.taps + tap) * tile.outputs
            places.append(np.c_[in_sums, in_weights[column] + tap * self.columns.weight_step])
            size += count * room

        # A task that sums few boxes prefetches for the next task instead.
        is_short_task = p.array_bytes / self.blocks.boxes / self.splits < p.machine.caches.l2 / 2
        x_ahead, dy_ahead = (
            self.partition.ahead(p, each.name, is_short_task) for each in self.patches
        )
        dy_view = View(program.array(p.target), dy.array_strides).fixing(X)
        method = _PlanarGradient(
            tile_sets=tuple(tile_sets),
            x=Stager.of(program, x, x_ahead),
            dy=InPlace(dy_view) if self.reads_in_place else Stager.of(program, dy, dy_ahead),
            ahead=dy_ahead if self.reads_in_place else None,
            inputs=p.inputs,
            outputs=p.outputs,
            sums_strides=(ceil_div(p.outputs, self.outputs) * size, size),
            places=program.table(np.concatenate(places)),
            words=2 * p.inputs * prod(p.window),
            weight_strides=p.weight_strides[:3:-1],
        )
        return assemble(
            program,
            p,
            method,
            grid=self.grid,
            blocks=self.blocks,
            splits=self.splits,
            sums_size=self.blocks.volume * ceil_div(p.outputs, self.outputs) * size,
        )

    def _columns_of_all_inputs(self, taps: int) -> Array:
        strides = self.patches[0].strides[C], self.problem.weight_strides[3]
        inputs = np.outer(np.arange(self.problem.inputs), strides)
        table: Array = inputs[:, None] + self.columns.table((0, 0, 0), taps)
        return table.reshape(-1, 2)


class _TileSet(NamedTuple):
    """The tiles of one length of column. Each has whole vectors of sums, [column, tap, output]."""

    tile: _GradientTile
    tiles: Int
    offsets: Pointer  # where each column starts in the patch
    start: Int  # the offset of the first tile's sums

    def add(
        self,
        k: Kernel,
        extent: Sequence[Int],
        x: View,
        dys: Sequence[View],
        sums: Pointer,
        ahead: Int | None,
    ) -> None:
        tile, lanes = self.tile, k.lanes(sums.dtype)
        with k.loop(self.tiles) as number:
            indices = product(range(tile.columns), range(tile.taps), range(tile.outputs))
            totals = {index: k.variable(k.zeros(sums.dtype)) for index in indices}
            columns = [
                x.base + self.offsets[number * tile.columns + j] for j in range(tile.columns)
            ]

            def add_rows(index: Sequence[Int], rows: int, count: Int) -> None:
                """Add some rows' products. Both factors are masked: x may be infinite outside."""
                in_x, in_dy = (k.opaque(dot(index, view.strides)) for view in (x, dys[0]))
                gradients = []
                for _ in range(rows):
                    gradients.append([(dy.base + in_dy).load(lanes, count) for dy in dys])
                    if ahead is not None:
                        for dy in dys:
                            (dy.base + in_dy + ahead).prefetch(level=2)
                    in_dy = k.opaque(in_dy + dys[0].strides[Y])
                for uses in column_uses(rows, tile.taps):
                    pairs = list(product(uses, range(tile.outputs)))
                    for j, column in enumerate(columns):
                        terms = [(totals[j, t, o], gradients[y][o]) for (y, t), o in pairs]
                        add_products(k, (column + in_x).load(lanes, count), terms)
                    in_x = k.opaque(in_x + x.strides[Y])

            whole = extent[Y] - extent[Y] % tile.rows
            with k.loops(*extent[:Y]) as plane:
                for position, count in k.strips(extent[X], lanes):
                    with k.loop(0, whole, tile.rows) as y:
                        add_rows((*plane, y, position), tile.rows, count)
                    if tile.rows > 1:
                        with k.loop(whole, extent[Y]) as y:
                            add_rows((*plane, y, position), 1, count)

            values = [total.value for total in totals.values()]
            own = sums + self.start + number * round_up(tile.sums, lanes)
            for first in range(0, tile.sums, lanes):
                place = own + first
                place.store(place.load(lanes) + lane_totals(values[first : first + lanes]))


class _PlanarGradient(NamedTuple):
    tile_sets: tuple[_TileSet, ...]
    x: Stager
    dy: Stager | InPlace
    ahead: Int | None  # elements of dy from this box to the next, if it is read in place
    inputs: Int
    outputs: Int
    sums_strides: tuple[Int, Int]  # from group to group, and from one tile's outputs to the next's
    places: Pointer  # for each input and tap: its offsets in the sums and in the weights
    words: Int
    weight_strides: tuple[Int, ...]  # from group to group, and from output to output

    def accumulate(self, k: Kernel, box: Box, following: Box, block: Box, sums: Pointer) -> None:
        ((first,), (groups,)), step = block, self.tile_sets[0].tile.outputs
        x = self.x.open(k, box, first * self.inputs, groups * self.inputs)
        dy = self.dy.open(k, box, first * self.outputs, groups * self.outputs)
        for tile_set in self.tile_sets:
            with k.outlined(), k.loops(groups, ceil_div(self.outputs, step)) as (g, part):
                outputs = (minimum(part * step + o, self.outputs - 1) for o in range(step))
                dys = [dy.shifted(0, 0, 0, 0, g * self.outputs + o) for o in outputs]
                own = View(sums, self.sums_strides).at(g, part)
                if (ahead := self.ahead) is not None:
                    ahead = next_outputs(part * step, step, self.outputs, dy, ahead)
                tile_set.add(k, box.extent, x.shifted(0, 0, 0, 0, g * self.inputs), dys, own, ahead)

    def finish(self, k: Kernel, block: Box, sums: Pointer, filters: Filters) -> None:
        ((first,), (groups,)), step = block, self.tile_sets[0].tile.outputs
        with k.loops(groups, self.outputs) as (g, o):
            own = View(sums, self.sums_strides).at(g, o // step) + o % step
            weights = View(filters.view.base, self.weight_strides).at(first + g, o)
            with k.loop(0, self.words, 2) as word:
                (weights + self.places[word + 1]).write(own[self.places[word]])
