"""What the planar kernels serve, and the schedule that they follow in every direction."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from math import prod
from typing import NamedTuple

from tilewright.cpu.machine import rates
from tilewright.cpu.ops.convolution.planar.columns import Columns
from tilewright.cpu.ops.convolution.planar.patch import RowPatch, is_channels_last
from tilewright.cpu.ops.convolution.problem import C, N, Problem, X, Y, Z
from tilewright.cpu.ops.convolution.source import halo_depths
from tilewright.cpu.threading.balance import balanced
from tilewright.kernels.grids import Grid, cut, even_step, round_up
from tilewright.language.values import ceil_div
from tilewright.operations.specs import Shape
from tilewright.symbolic.traces import nominal

_MOST_PHASES = 256
_DEPTH_IN_HALOS = 6
# Long runs of memory stream best. A box gives up its depth to have the short ones at least.
_LONG_RUN, _SHORT_RUN = 512, 128


def reason_to_decline(problem: Problem) -> str | None:
    if problem.operation.sums:
        return "has no integer sums"
    for name, spec in problem.operation.inputs.items():
        if spec.quantization and any(spec.quantization.zero_points):
            return f"{name} has a zero point"
    if problem.phases > _MOST_PHASES:
        return f"the strides make over {_MOST_PHASES} phases"
    return None


class PlanarTile(NamedTuple):
    """The shape of the targets, or of dy, that stay in registers."""

    outputs: int
    rows: int
    vectors: int


@dataclass(frozen=True)
class Schedule:
    """A task is one box and one block. For the weights' gradient they follow from shapes alone."""

    problem: Problem
    tile: PlanarTile
    column_taps: int  # the most taps in a column
    boxes: Grid  # of cells
    blocks: Grid  # of groups

    @classmethod
    def of(
        cls, p: Problem, tile: PlanarTile, column_taps: int, beside: int, most_tasks: int
    ) -> Schedule:
        """Cut boxes of whole tiles, which share the cache with `beside` more channels a group."""
        caches, height, width = p.machine.caches, tile.rows, tile.vectors * p.lanes
        is_transposed = is_channels_last(p, p.source) or is_channels_last(p, p.target)
        groups = min(p.groups, ceil_div(p.lanes, min(p.inputs, p.outputs))) if is_transposed else 1
        staged = p.inputs * prod(min(axis.down, axis.window) for axis in p.axes)
        cell_bytes = groups * (staged + beside) * p.dtype.itemsize

        least, volume = _depths(p, height), caches.l1 / 2 / cell_bytes
        plane = prod(p.cells[Z:X]) * round_up(p.cells[X], p.lanes)
        if plane > volume:
            deep = prod(map(min, least, p.cells)) * _LONG_RUN
            volume = max(volume, min(deep, plane, caches.l2 * 0.3 / cell_bytes))
        elif not is_transposed:  # the planes of one image adjoin
            groups = even_step(p.groups, volume / plane)
            volume /= groups

        products = p.groups * p.inputs * p.outputs * prod(a.cells * a.taps for a in p.axes)
        shares = products / p.lanes * rates.FMA / rates.LEAST_TASK
        tasks = 1 if shares < 0.25 else min(most_tasks, 1 + shares / 2)
        volume = min(volume, prod(p.cells) * ceil_div(p.groups, groups) / tasks)
        run = width if is_channels_last(p, p.source) else max(width, _SHORT_RUN)
        while least != (1, 1, height) and prod(map(min, (*least, run), p.cells)) > volume:
            least = (1, ceil_div(least[Z], 2), round_up(least[Y] // 2 or 1, height))
        n, z, y, x = cut(p.cells, volume, width, (*least, width)).steps
        boxes = Grid(p.cells, (n, z, min(round_up(y, height), p.cells[Y]), x))
        return cls(p, tile, column_taps, boxes, Grid((p.groups,), (groups,)))

    def for_threads(self, cycles: float) -> Schedule:
        """The schedule with boxes enough for the threads. A target's sum is the same in any box."""
        p, grid = self.problem, self.boxes.times(self.blocks)
        depth = p.cells[Z] if _has_colours(p, p.target) else 1
        granules = 1, depth, self.tile.rows, self.tile.vectors * p.lanes
        return replace(self, boxes=balanced(grid, p.machine, cycles, granules).split(X + 1)[0])

    def stretched(self, problem: Problem) -> Schedule:
        """The same schedule, for the problem whose nominal one it was made for."""
        granules = self.tile.rows, self.tile.vectors * problem.lanes
        return replace(self, problem=problem, boxes=self.boxes.stretched(problem.cells, granules))

    @property
    def details(self) -> dict[str, object]:
        return {
            "tile": "{} channels x {} rows x {} vectors".format(*self.tile),
            "column": f"{self.column_taps} taps",
            "box": self.boxes.steps,
            "block": f"{self.blocks.volume} groups",
        }

    @cached_property
    def patch(self) -> RowPatch:
        """The layout in which a task stages the source."""
        p = self.problem
        return RowPatch(p, p.source, self.boxes.steps, self.blocks.volume * p.inputs)

    @cached_property
    def columns(self) -> Columns:
        return Columns(self.patch, self.column_taps)

    def ahead(self, name: str, by_blocks: bool = True) -> int:
        """The offset in the source or the target of the next block, or else of the next box."""
        p, (sizes, steps), is_source = self.problem, self.boxes, name == self.problem.source
        if by_blocks and self.blocks.boxes > 1:
            return p.strides[name][C] * self.blocks.volume * p.channels(name)
        i = next((i for i in (X, Y, Z) if nominal(steps[i]) < nominal(sizes[i])), N)
        per_cell = min(p.axes[i].down, p.axes[i].sources) if is_source else p.axes[i].up
        return p.strides[name][i] * steps[i] * per_cell


def _has_colours(p: Problem, name: str) -> bool:
    """Whether an array's planes along z share cache lines, as an image's colours do."""
    return 0 < abs(p.strides[name][Z]) < abs(p.strides[name][X])


def _depths(p: Problem, height: int) -> Shape:
    """The depth that a box wants along n, z and y. More outputs make its halo matter less."""
    times = ceil_div(_DEPTH_IN_HALOS * p.inputs, max(p.inputs, p.outputs))
    _, depth, rows, _ = halo_depths(p.axes, times)
    if _has_colours(p, p.source):
        depth = p.cells[Z]
    return 1, depth, round_up(rows, height)
