"""Depthwise convolution, and groups so narrow that a vector spans several, in all directions."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

from tilewright.cpu.convolution import costs
from tilewright.cpu.convolution.axes import Axis
from tilewright.cpu.convolution.boxes import Box, Grid, cut, round_up
from tilewright.cpu.convolution.gradient import assemble, choose_splits, target_axes
from tilewright.cpu.convolution.knob import knob
from tilewright.cpu.convolution.narrow_rows import Rows
from tilewright.cpu.convolution.problem import Problem, X, Y, Z
from tilewright.cpu.convolution.sink import Sink, is_buffered, operands_in_place, plan_sink
from tilewright.cpu.convolution.source import InPlace, Patch, Staged, Whole, halo_depths
from tilewright.cpu.convolution.weights import Filters
from tilewright.cpu.program import Program
from tilewright.cpu.transfer import clear
from tilewright.cpu.views import View
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.values import Int, Value, ceil_div, fma
from tilewright.runtime.plan import Declined, Proposal

_MOST_UNROLLED = 32  # taps of a row times channels of a group
_WIDEST_REACH = 256  # of a stride or a window along x


def propose(problem: Problem) -> Iterator[Proposal | Declined]:
    axis, group = problem.axes[X], problem.inputs
    name = "depthwise" if group == 1 else "narrow-groups"
    schedule = _Schedule(problem)
    if problem.groups == 1 or problem.outputs != group or problem.lanes % (2 * group):
        reason = "needs groups with as many outputs as inputs, of which several fill a vector"
        yield Declined(name, reason)
    elif axis.window * group > _MOST_UNROLLED + 8 * (group > 1) or axis.up > 4:
        yield Declined(name, "the window's rows are too long to unroll")
    elif any(max(a.down, -a.offsets[0], a.offsets[-1]) > _WIDEST_REACH for a in problem.axes):
        yield Declined(name, f"a stride or the window reaches over {_WIDEST_REACH} elements")
    else:
        details = {
            "tile": f"{schedule.cells} cells of a row",
            "arrays": "staged" if schedule.is_staged else "in place",
        }
        build = schedule.build_gradient if problem.is_gradient else schedule.build
        yield Proposal(name, costs.seconds(schedule.cycles), build, details)


@dataclass(frozen=True)
class _Schedule:
    problem: Problem

    @property
    def channels(self) -> int:
        return self.problem.groups * self.problem.inputs

    @cached_property
    def cells(self) -> int:
        """Enough sums to hide the latency of an FMA, and the fewest cells left over."""
        p, axis = self.problem, self.problem.axes[X]
        is_roomy = p.machine.target.registers >= 32 and axis.up * axis.window * p.inputs <= 12
        options = (7, 8) if axis.up == 1 or is_roomy else (8 // axis.up,)
        if p.inputs > 1 and axis.down > 1:  # few cells, as each input loads every column again
            return 4
        return 4 if axis.cells < options[0] > 4 else min(options, key=lambda n: axis.cells % n)

    @cached_property
    def _is_target_staged(self) -> bool:
        p = self.problem
        return not p.has_adjacent_channels(p.target) if p.is_gradient else is_buffered(p)

    @property
    def is_staged(self) -> bool:
        return self._is_target_staged or not self.problem.has_adjacent_channels(self.problem.source)

    @cached_property
    def cycles(self) -> float:
        p, axis = self.problem, self.problem.axes[X]
        whole, rest = divmod(axis.cells, self.cells)
        products = axis.taps * p.inputs * costs.FMA
        line = whole * (self.cells * (products + 0.15 * axis.down * p.inputs) + 3) + rest * (
            2.5 * products + 3
        )
        lines = prod(other.products for other in p.axes[:X])
        arithmetic = ceil_div(self.channels, p.lanes) * (lines * line + p.target_pixels)
        cycles = costs.overlapped(arithmetic, costs.array_traffic(p))
        if not p.has_adjacent_channels(p.source):
            cycles += (
                1.2 * p.source_pixels * costs.moving(p, p.source, self.channels, to_rows=False)
            )
        if self._is_target_staged:
            cycles += p.target_pixels * costs.moving(p, p.target, self.channels, to_rows=False)
        return cycles

    def _partition(self, tasks: int) -> tuple[Grid, Grid]:
        """Boxes, and blocks of channels. A block is narrow, so that its rows stay in L1."""
        p = self.problem
        widths = [n * p.lanes for n in ((1,) if self.is_staged else (4, 3, 2, 1))]
        step = next((n for n in widths if self.channels % n == 0), min(widths[0], self.channels))
        cell_bytes = step * p.dtype.itemsize * (prod(a.down for a in p.axes) + p.phases)
        volume = min(
            p.machine.caches.l2 * knob("nbox", 0.25) / cell_bytes,
            prod(p.cells) * ceil_div(self.channels, step) / tasks,
        )
        least = halo_depths(p.axes)[:X] if self.is_staged else (1, 1, 1)
        grid = cut(p.cells, volume, self.cells, (*least, 16 * self.cells))
        return grid, Grid((self.channels,), (step,))

    def _layout(self, name: str, axes: list[Axis], grid: Grid) -> Whole | Patch:
        p = self.problem
        if p.has_adjacent_channels(name):
            return Whole(p, name, axes)
        return Patch(p, name, axes, grid.steps, p.lanes, dense=True)

    def _block_channels(self, blocks: Grid) -> int | None:
        return Fixed(blocks.steps[0]) if self.channels % blocks.steps[0] == 0 else None

    def build(self) -> Program:
        p = self.problem
        program = Program(p.operation, p.machine.target)
        program.in_place = operands_in_place(p)
        grid, blocks = self._partition(costs.wanted_tasks(p.machine, self.cycles))
        pitch, taps = round_up(self.channels, p.lanes), prod(p.window)
        with program.packing(p.weights, p.dtype, taps * p.inputs * pitch) as packed:
            filters = _filters(p, program.array(p.weights))
            program.step(
                _emit_packing, 1, filters, Fixed(p.inputs), packed, taps, pitch, self.channels
            )
        rows = Rows.of(program, p, self._layout(p.source, list(p.axes), grid), self.cells, pitch)
        sink = plan_sink(program, p, grid.steps, blocks.steps[0])
        kernel = _Narrow(rows, sink, packed, Fixed(pitch), self._block_channels(blocks))
        program.step(_emit, grid.boxes * blocks.boxes, kernel, grid, blocks)
        return program

    def build_gradient(self) -> Program:
        p = self.problem
        program = Program(p.operation, p.machine.target)
        grid, blocks = self._partition(max(1, min(64, int(self.cycles / costs.LEAST_TASK))))
        pitch = round_up(blocks.steps[0], p.lanes)
        method = _NarrowGradient(
            Rows.of(program, p, self._layout(p.source, list(p.axes), grid), self.cells, pitch),
            self._layout(p.target, target_axes(p), grid).source(program),
            Fixed(pitch),
            self._block_channels(blocks),
        )
        splits = choose_splits(p, grid.boxes, self.cycles, p.weight_count / 2)
        size = prod(p.window) * p.inputs * pitch
        return assemble(
            program,
            p,
            method,
            grid=grid,
            blocks=blocks,
            splits=splits,
            sums_size=size,
            filters=_filters,
        )


def _filters(problem: Problem, base: Pointer) -> Filters:
    """The weights with their axes renamed so that a block is [tap, groups, outputs] of one input.

    With one channel to a group, the groups take the place of the outputs.
    """
    *window, inputs, outputs, groups = problem.weight_strides
    if problem.inputs == 1:
        return Filters.of(base, problem.window, (1, problem.groups), (*window, 0, groups, 0))
    return Filters.of(
        base, problem.window, (problem.groups, problem.outputs), (*window, groups, outputs, inputs)
    )


def _pieces(
    k: Kernel, group: int, packed: Pointer, pitch: Int, first: Int, channels: Int
) -> Iterator[tuple[tuple[Int, Int, Int], tuple[Int, Int], View]]:
    """Matches some channels of `_filters` with packed[tap, input, channel], an input at a time."""
    with k.loop(group) as member:
        block = View(packed + member * pitch, (group * pitch, group, 1))
        if group == 1:
            yield (0, 0, first), (1, channels), block
        else:
            yield (member, first // group, 0), (channels // group, group), block


def _emit_packing(
    k: Kernel,
    task: Value,
    filters: Filters,
    group: int,
    packed: Pointer,
    taps: Int,
    pitch: Int,
    channels: Int,
) -> None:
    clear(k, packed, taps * group * pitch)
    for piece in _pieces(k, group, packed, pitch, 0, channels):
        filters.read(k, *piece)


class _Narrow(NamedTuple):
    rows: Rows
    sink: Sink
    weights: Pointer
    pitch: int
    channels: int | None  # of every block, if they are alike


def _emit(k: Kernel, task: Value, kernel: _Narrow, grid: Grid, blocks: Grid) -> None:
    rows, sink, shape = kernel.rows, kernel.sink, kernel.rows.shape
    box, ((first,), (channels,)) = grid.box(task // blocks.boxes), blocks.box(task % blocks.boxes)
    lanes, zeros = k.lanes(kernel.weights.dtype), k.zeros_in_memory(kernel.weights.dtype)
    cells, outlet = rows.source.open(k, box, first, channels), sink.open(box, first)
    next_row = sink.ups[Y] * outlet.strides[Y]
    targets = box.scaled(sink.ups, sink.sizes).extent[X]
    for tile in rows.tiles(k, box, kernel.channels or channels, lanes):
        sums = [k.variable(k.zeros(zeros.dtype)) for _ in range(tile.cells * shape.up)]
        for line, offset in rows.lines(k, box, cells, tile):
            weights = kernel.weights + first + tile.channel + offset
            for member in range(shape.group):
                w = {
                    j: (weights + (j * shape.group + member) * kernel.pitch).load(lanes)
                    for _, _, j in shape.taps
                }
                for column, uses in shape.uses(tile.cells).items():
                    x = line.read(column, member, zeros)
                    for target, j in uses:
                        sums[target].value = fma(x, w[j], sums[target].value)
                    if shape.group > 1:
                        k.settle([sums[target].value for target, _ in uses])

        n, z, y, x = tile.cell
        slab, band = tile.parts
        start = outlet.offset(
            (n, z * sink.ups[Z] + slab.phase, y * sink.ups[Y] + band.phase, x * shape.up)
        )
        for i, total in enumerate(sums):
            (outlet.base + (start + next_row + i * outlet.strides[X] + tile.channel)).prefetch()
            is_certain = i <= len(sums) - shape.up  # a row's last cell may lack its later phases
            with k.when(is_certain or x * shape.up + i < targets):
                outlet.store(
                    [(start + i * outlet.strides[X], tile.channel, total.value, tile.filled)]
                )
    sink.close(k, box, first, channels)


class _NarrowGradient(NamedTuple):
    """The sums lie like the packed weights."""

    rows: Rows
    dy: InPlace | Staged
    pitch: int
    channels: int | None

    def accumulate(self, k: Kernel, box: Box, following: Box, block: Box, sums: Pointer) -> None:
        rows, shape, ((first,), (channels,)) = self.rows, self.rows.shape, block
        lanes, zeros = k.lanes(sums.dtype), k.zeros_in_memory(sums.dtype)
        cells, dy_cells = (
            source.open(k, box, first, channels) for source in (rows.source, self.dy)
        )
        for tile in rows.tiles(k, box, self.channels or channels, lanes):
            start = dy_cells.at(*tile.cell, tile.channel)
            dy = [
                (start + i * dy_cells.strides[X]).load(lanes, tile.filled)
                for i in range(tile.cells)
            ]
            for i in range(tile.cells):
                (start + dy_cells.strides[Y] + i * dy_cells.strides[X]).prefetch()
            for line, offset in rows.lines(k, box, cells, tile):
                for member in range(shape.group):
                    parts: dict[int, Value] = {}
                    for column, uses in shape.uses(tile.cells).items():
                        x = line.read(column, member, zeros)
                        for cell, j in uses:
                            parts[j] = fma(x, dy[cell], parts[j]) if j in parts else x * dy[cell]
                    for j, part in parts.items():
                        place = (
                            sums + offset + tile.channel + (j * shape.group + member) * self.pitch
                        )
                        place.store(place.load(lanes) + part)

    def finish(self, k: Kernel, block: Box, sums: Pointer, filters: Filters) -> None:
        (first,), (channels,) = block
        for piece in _pieces(k, self.rows.shape.group, sums, self.pitch, first, channels):
            filters.write(k, *piece)
