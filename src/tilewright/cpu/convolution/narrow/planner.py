"""Chooses the tiles, boxes and blocks, and estimates the cost."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod

from tilewright.cpu.convolution import costs
from tilewright.cpu.convolution.axes import Axis
from tilewright.cpu.convolution.boxes import Grid, cut, even_step, round_up
from tilewright.cpu.convolution.gradient import assemble, choose_splits, target_axes
from tilewright.cpu.convolution.narrow.groups import Groups
from tilewright.cpu.convolution.narrow.kernels import Forward, Gradient, emit_forward
from tilewright.cpu.convolution.narrow.rows import Rows, RowShape
from tilewright.cpu.convolution.narrow.weights import Packing, pack_weights, vector_size
from tilewright.cpu.convolution.problem import C, Problem, X, Y, Z
from tilewright.cpu.convolution.sink import is_buffered, operands_in_place, plan_sink
from tilewright.cpu.convolution.source import Patch, Whole, halo_depths
from tilewright.cpu.convolution.weights import filters_of
from tilewright.cpu.program import Program
from tilewright.language.arguments import Fixed
from tilewright.language.module import F32
from tilewright.language.values import ceil_div
from tilewright.runtime.arrays import CACHE_LINE
from tilewright.runtime.plan import Declined, Proposal

_MOST_TAPS, _MOST_PHASES = 64, 4  # along x, where they are unrolled
_MOST_WEIGHTS = 1 << 16  # of one group; a table describes each
_WIDEST_REACH = 256  # of a stride or a window
_MOST_UNROLLED = 128  # products of a tile of more than 8 cells, along one row of the window
_EXACT_IN_FLOAT32 = 1 << 24
_PAGE = 4096  # addresses this far apart share a set of L1
_MANY_TURNS = 8
_GRADIENT_TASKS = 64
_BLOCK, _STAGED_BLOCK = 4, 1
_BOX = 0.5
_FILL = 0.6


def propose(problem: Problem) -> Iterator[Proposal | Declined]:
    name = "depthwise" if min(problem.inputs, problem.outputs) == 1 else "narrow-groups"
    if reason := _objection(problem):
        yield Declined(name, reason)
        return
    schedule = _Schedule(problem)
    details = {
        "tile": f"{schedule.tiles[0]} cells of a row",
        "source": "staged" if schedule.is_source_staged else "in place",
        "target": "through scratch" if schedule.is_target_staged else "in place",
    }
    if schedule.streams:
        details["target"] = "past the caches"
    build = schedule.build_gradient if problem.is_gradient else schedule.build
    yield Proposal(name, costs.seconds(schedule.cycles), build, details)


def _objection(p: Problem) -> str | None:
    less, more = sorted((p.inputs, p.outputs))
    if p.groups == 1 or more > p.lanes:
        return f"needs several groups, of at most {p.lanes} channels"
    if more % less:
        return "a group's inputs must be a multiple of its outputs, or the other way round"
    if p.axes[X].taps > _MOST_TAPS or p.axes[X].up > _MOST_PHASES:
        return "the window's rows are too long to unroll"
    if p.weight_count > _MOST_WEIGHTS * p.groups:
        return f"a group has over {_MOST_WEIGHTS} weights"
    if any(max(a.down, -a.offsets[0], a.offsets[-1]) > _WIDEST_REACH for a in p.axes):
        return f"a stride or the window reaches over {_WIDEST_REACH} elements"
    return None


@dataclass(frozen=True)
class _Schedule:
    problem: Problem

    @cached_property
    def groups(self) -> Groups:
        """Integer sums are formed in float32 where that is exact, since FMAs are quicker."""
        p, sums = self.problem, self.problem.operation.sums
        dtype = F32 if sums and sums.largest <= _EXACT_IN_FLOAT32 else p.dtype
        rest = p.groups % (p.lanes // max(p.inputs, p.outputs))
        return Groups(p.inputs, p.outputs, dtype, p.lanes, rest)

    @property
    def _vectors(self) -> int:
        return ceil_div(self.problem.groups, self.groups.per_vector)

    @cached_property
    def _is_far(self) -> bool:
        """Whether the arrays will mostly come from memory."""
        return self.problem.array_bytes > self.problem.machine.caches.l3 / 2

    @cached_property
    def _prefetches(self) -> bool:
        """From the caches the processor does as well by itself, unless it has time to spare."""
        p = self.problem
        is_slow = self.groups.turns > 1 and p.array_bytes > p.machine.caches.l2
        return p.axes[Y].cells > 1 and (self._is_far or is_slow)

    @cached_property
    def streams(self) -> bool:
        """Whether the target would not stay in the caches anyway, and fills whole lines."""
        p, l3 = self.problem, self.problem.machine.caches.l3
        if p.is_gradient or self.is_target_staged or not p.machine.target.is_x86:
            return False
        size, line = p.stored(p.target).itemsize, CACHE_LINE // p.stored(p.target).itemsize
        counts = (*p.strides[p.target][:C], p.groups * p.outputs)
        is_whole = self.groups.per_vector * p.outputs == p.lanes and size == p.dtype.itemsize
        is_large = p.array_bytes > 0.75 * l3 and p.target_pixels * counts[-1] * size > l3 / 4
        return is_large and is_whole and all(count % line == 0 for count in counts)

    @cached_property
    def is_source_staged(self) -> bool:
        """Every turn reads the source again, so with many it should lie at its best."""
        p = self.problem
        if not p.has_adjacent_channels(p.source):
            return True
        is_awkward = p.is_converted(p.source) or self._columns_in_l1(p.strides[p.source][X]) < 14
        return is_awkward and self.groups.turns >= _MANY_TURNS

    @cached_property
    def is_target_staged(self) -> bool:
        p = self.problem
        return not p.has_adjacent_channels(p.target) if p.is_gradient else is_buffered(p)

    def _columns_in_l1(self, pitch: int) -> float:
        """How many cells of a row keep their source in L1 until the next row has used it.

        Pixels whose distance has a large power of two in it compete for a few of its sets.
        """
        p, (depth, height, width) = self.problem, self.problem.axes[Z:]
        lines = len(depth.offsets) * len(height.offsets) * width.down + width.up
        pixel = max(_BLOCK * CACHE_LINE, gcd(pitch * p.stored(p.source).itemsize, _PAGE))
        return _FILL * p.machine.caches.l1 / (pixel * lines)

    @cached_property
    def _widest_box(self) -> int:
        p = self.problem
        if self.is_source_staged or self.is_target_staged or p.axes[Y].cells == 1:
            return p.axes[X].cells
        return max(8, int(self._columns_in_l1(p.strides[p.source][X])))

    @cached_property
    def tiles(self) -> tuple[int, ...]:
        """The sizes that cover a row most cheaply, each half of the one before."""
        axis, room = self.problem.axes[X], self.problem.machine.target.registers // 2
        most = min(max(2, room // axis.up), self._widest_box, max(8, _MOST_UNROLLED // axis.window))
        firsts = [n for n in (7, 8, 14, 16) if n <= most] or [most]
        ladders = (tuple(n >> i for i in range(n.bit_length())) for n in firsts)
        return min(ladders, key=self._row_cycles)

    def _row_cycles(self, tiles: Sequence[int]) -> float:
        """For one vector, one turn and one row of the window."""
        axis, cycles = self.problem.axes[X], 0.0
        left = axis.cells
        for size in tiles:
            count, left = divmod(left, size)
            columns = min(
                size * axis.taps, (size - 1) * axis.down + 1 + axis.offsets[-1] - axis.offsets[0]
            )
            cycles += count * (max(size * axis.taps * costs.FMA, 0.6 * (columns + axis.taps)) + 4)
        return cycles

    @cached_property
    def cycles(self) -> float:
        p = self.problem
        lines = prod(axis.products for axis in p.axes[:X])
        arithmetic = self._vectors * self.groups.turns * lines * self._row_cycles(self.tiles)
        cycles = costs.overlapped(arithmetic, costs.array_traffic(p))
        if self.is_source_staged:
            cycles += p.source_pixels * costs.moving(
                p, p.source, p.groups * p.inputs, to_rows=False
            )
        if self.is_target_staged:
            cycles += p.target_pixels * costs.moving(
                p, p.target, p.groups * p.outputs, to_rows=False
            )
        return cycles

    @cached_property
    def _blocks(self) -> Grid:
        """Of groups. A narrow block keeps its rows in L1, and a wide one streams better."""
        p = self.problem
        per_line = CACHE_LINE // p.machine.target.vector_bytes
        lines = _BLOCK * (1 + (self._widest_box <= 8))
        if not (p.has_adjacent_channels(p.source) and p.has_adjacent_channels(p.target)):
            lines = _STAGED_BLOCK
        vectors = round_up(even_step(self._vectors, lines * per_line), per_line)
        return Grid((p.groups,), (min(vectors, self._vectors) * self.groups.per_vector,))

    def _boxes(self, tasks: int) -> Grid:
        p, blocks, tile = self.problem, self._blocks, self.tiles[0]
        channels = p.inputs * prod(axis.down for axis in p.axes) + p.outputs * p.phases
        fitting = _BOX * p.machine.caches.l2 / (blocks.volume * channels * p.dtype.itemsize)
        volume = min(fitting, prod(p.cells) * blocks.boxes / tasks)
        width = p.axes[X].cells
        if width > self._widest_box:
            width = self._widest_box // tile * tile
        least = halo_depths(p.axes)[:X] if self.is_source_staged else (1, 1, 1)
        return Grid(p.cells, cut((*p.cells[:X], width), volume, tile, (*least, 8 * tile)).steps)

    def _patch(self, name: str, axes: Sequence[Axis], grid: Grid, channels: int) -> Patch:
        p, channels = self.problem, self._blocks.volume * channels
        raw = self.groups.dtype if p.operation.sums else None
        return Patch(p, name, axes, grid.steps, channels, dense=True, is_padded=False, raw=raw)

    @property
    def _spare_registers(self) -> int:
        p = self.problem
        held = self.tiles[0] * p.axes[X].up + 2 + p.is_converted(p.source)
        return p.machine.target.registers - held

    def _rows(self, program: Program, grid: Grid, most_taps: int) -> Rows:
        p, axis, is_staged = self.problem, self.problem.axes[X], self.is_source_staged
        layout = (
            self._patch(p.source, p.axes, grid, p.inputs)
            if is_staged
            else Whole(p, p.source, p.axes)
        )
        shape = RowShape.of(axis, self.tiles, most_taps, layout.cell_strides[X] // axis.down)
        prefetches = self._prefetches and not is_staged
        return Rows.of(program, p, self.groups, shape, layout, prefetches=prefetches)

    def build(self) -> Program:
        p, blocks = self.problem, self._blocks
        program = Program(p.operation, p.machine.target)
        program.in_place = operands_in_place(p)
        grid = self._boxes(costs.wanted_tasks(p.machine, self.cycles))
        sink = plan_sink(program, p, grid.steps, blocks.volume * p.outputs)
        pitch = (sink.buffer or sink.target).strides[X]
        assert isinstance(pitch, int)
        kernel = Forward(
            rows=self._rows(program, grid, self._spare_registers),
            sink=sink,
            pitch=Fixed(pitch),
            weights=pack_weights(program, p, self.groups),
            turn_size=prod(p.window) * p.lanes,
            prefetches=self._prefetches and not (self.is_target_staged or self.streams),
            streams=self.streams,
        )
        program.step(emit_forward, grid.boxes * blocks.boxes, kernel, grid, blocks)
        return program

    @property
    def _chains(self) -> int:
        return 2 if 2 * self.problem.axes[X].taps <= self._spare_registers else 1

    def build_gradient(self) -> Program:
        p, groups, blocks = self.problem, self.groups, self._blocks
        program = Program(p.operation, p.machine.target)
        grid = self._boxes(max(1, min(_GRADIENT_TASKS, int(self.cycles / costs.LEAST_TASK))))
        axes, is_staged = target_axes(p), self.is_target_staged
        dy = self._patch(p.target, axes, grid, p.outputs) if is_staged else Whole(p, p.target, axes)
        packing = Packing.of(program, p, groups)
        method = Gradient(
            rows=self._rows(program, grid, self._spare_registers),
            dy=dy.source(program),
            pitch=Fixed(dy.cell_strides[X]),
            packing=packing,
            turn_size=prod(p.window) * p.lanes,
            prefetches=self._prefetches and not is_staged,
            chains=Fixed(self._chains),
        )
        return assemble(
            program,
            p,
            method,
            grid=grid,
            blocks=blocks,
            splits=choose_splits(p, grid.boxes, self.cycles, 2 * p.weight_count / packing.lanes),
            sums_size=blocks.volume // groups.per_vector * vector_size(p, groups),
            filters=filters_of,
        )
