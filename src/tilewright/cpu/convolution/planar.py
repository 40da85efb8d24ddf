"""Convolution with vectors along the rows, for few output channels and for channels-first data.

The tile's rows are output channels, whose weights are read where they lie. In the patch a whole
plane is one run, so short rows waste only the lanes that fall on its halo.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import prod
from typing import NamedTuple

import numpy as np

from tilewright.cpu.convolution import costs
from tilewright.cpu.convolution.boxes import Grid, cut, even_step, round_up
from tilewright.cpu.convolution.knob import knob
from tilewright.cpu.convolution.problem import CHANNELS_FIRST, CHANNELS_LAST, C, N, Problem, X, Y, Z
from tilewright.cpu.convolution.sink import operands_in_place, target_and_epilogue
from tilewright.cpu.convolution.source import (
    Patch,
    Staged,
    halo_depths,
    prefetch_distance,
    tap_offsets,
)
from tilewright.cpu.convolution.tile import Tile
from tilewright.cpu.epilogue import Epilogue
from tilewright.cpu.program import Program
from tilewright.cpu.transfer import transfer
from tilewright.cpu.views import View
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.values import Int, Value, ceil_div, minimum
from tilewright.operations.intake import Array
from tilewright.runtime.plan import Declined, Proposal

_MOST_ROWS = 6
_MOST_PHASES = 256
_PHASE_WORDS = 5


def propose(problem: Problem) -> Iterator[Proposal | Declined]:
    if problem.phases > _MOST_PHASES:
        yield Declined("planar", f"the strides make over {_MOST_PHASES} phases")
        return
    schedule = _Schedule(problem)
    details = {"tile": "{} channels x {} vectors".format(*schedule.tile)}
    yield Proposal("planar", costs.seconds(schedule.cycles), schedule.build, details)


def planar_partition(problem: Problem, tasks: int) -> tuple[Grid, int]:
    """Boxes that are cheap to stage by rows, and the groups that one task takes."""
    p, caches = problem, problem.machine.caches
    transposes = CHANNELS_LAST in (p.order(p.source), p.order(p.target))
    groups = min(p.groups, ceil_div(p.lanes, min(p.inputs, p.outputs))) if transposes else 1
    cell_bytes = (
        groups
        * p.dtype.itemsize
        * (p.inputs * prod(min(a.down, a.window) for a in p.axes) + min(p.outputs, 64))
    )
    volume = max(
        caches.l1 * knob("pl1", 0.6) / cell_bytes,
        min(knob("pmin", 1024), caches.l2 * 0.4 / cell_bytes),
        4 * p.lanes,
    )
    plane = prod(p.cells[Z:])
    if not transposes and plane < volume:  # the planes of one image adjoin
        groups = even_step(p.groups, volume / plane)
        volume /= groups
    volume = min(volume, max(4 * p.lanes, prod(p.cells) * ceil_div(p.groups, groups) / tasks))
    return cut(p.cells, volume, 4 * p.lanes, halo_depths(p.axes, times=4)), groups


@dataclass(frozen=True)
class _Schedule:
    problem: Problem

    @cached_property
    def tile(self) -> tuple[int, int]:
        rows = even_step(self.problem.outputs, _MOST_ROWS)
        return rows, min(4, (self.problem.machine.target.registers - 2) // (rows + 1))

    @cached_property
    def cycles(self) -> float:
        p, (rows, vectors) = self.problem, self.tile
        grid, groups = planar_partition(p, 1)
        patch = Patch(p, p.source, p.axes, grid.steps, groups * p.inputs, by_rows=True)
        tiles = grid.boxes * prod(grid.steps[:Y]) * ceil_div(_run(patch), vectors * p.lanes)
        # A load along a row mostly straddles two cache lines.
        step = max(rows * vectors * costs.FMA, 0.95 * vectors + 0.5 * rows, 4) + 0.3
        steps = prod(axis.taps for axis in p.axes) * p.inputs
        arithmetic = (
            tiles * ceil_div(p.outputs, rows) * (steps * step + p.phases * (rows * vectors + 8))
        )
        staging = (
            grid.boxes * patch.pixels * costs.moving(p, p.source, groups * p.inputs, to_rows=True)
        )
        storing = (
            p.target_pixels
            * costs.moving(p, p.target, groups * p.outputs, to_rows=True)
            * p.axes[X].up
        )
        return p.groups * (arithmetic + (staging + storing) / groups) + 0.7 * costs.array_traffic(p)

    def build(self) -> Program:
        p, (rows, vectors) = self.problem, self.tile
        program = Program(p.operation, p.machine.target)
        program.in_place = operands_in_place(p)
        tasks = costs.wanted_tasks(p.machine, self.cycles)
        grid, groups = planar_partition(p, tasks)
        outputs = p.outputs if groups > 1 else even_step(p.outputs, 8 * rows, rows)
        patch = Patch(p, p.source, p.axes, grid.steps, groups * p.inputs, by_rows=True)

        phases, taps = [], list[Array]()
        for numbers in product(*(range(axis.up) for axis in p.axes[Z:])):
            chosen = [axis.phases[r] for axis, r in zip(p.axes, (0, *numbers), strict=True)]
            weights = sum(
                np.ix_(
                    *(
                        np.array(c.weights, np.int64) * s
                        for c, s in zip(chosen[Z:], p.weight_strides, strict=False)
                    )
                )
            )
            first = 2 * sum(map(len, taps))
            taps.append(np.stack([tap_offsets(patch, chosen), np.ravel(weights)], axis=1))
            phases.append((*numbers, first, first + taps[-1].size))

        run = round_up(_run(patch), vectors * p.lanes)
        slab = grid.steps[Z] * run
        plane = grid.steps[N] * slab + p.lanes
        buffer = program.local(p.dtype, (groups * outputs + rows) * plane)
        target, epilogue = target_and_epilogue(program, p)
        kernel = _Planar(
            rows=Fixed(rows),
            vectors=Fixed(vectors),
            source=patch.source(program, slack=vectors * p.lanes),
            weights=View(program.array(p.weights), p.weight_strides[:2:-1]),
            inputs=Fixed(p.inputs) if p.inputs == 1 else p.inputs,
            outputs=p.outputs,
            outputs_at_once=outputs,
            phase_count=p.phases,
            phases=program.table(phases),
            taps=program.table(np.concatenate(taps)),
            buffer=View.of(buffer, (slab, run, patch.cell_strides[Y], 1, plane), CHANNELS_FIRST),
            target=target,
            epilogue=epilogue.with_operands(lambda view: view.fixing(target.fast)),
            ups=(*(axis.up for axis in p.axes[:X]), Fixed(p.axes[X].up)),
            sizes=tuple(axis.targets for axis in p.axes),
            ahead=prefetch_distance(p, p.target),
        )
        blocks = Grid((p.groups,), (groups,))
        program.step(_emit, grid.boxes * blocks.boxes, kernel, grid, blocks)
        return program


def _run(patch: Patch) -> int:
    """From a plane's first cell to its last."""
    return (patch.steps[Y] - 1) * patch.cell_strides[Y] + patch.steps[X]


class _Planar(NamedTuple):
    rows: int
    vectors: int
    source: Staged
    weights: View  # [group, output, input]
    inputs: Int
    outputs: Int
    outputs_at_once: Int
    phase_count: Int
    phases: Pointer  # for each: its number along z, y and x, and its range of taps
    taps: Pointer  # for each: its offsets in the patch and in the weights
    buffer: View
    target: View
    epilogue: Epilogue
    ups: tuple[Int, ...]
    sizes: tuple[Int, ...]
    ahead: Int

    def compute(
        self,
        k: Kernel,
        extent: tuple[Int, ...],
        cells: View,
        weights: View,
        outputs: Int,
        buffer: View,
        taps: tuple[Value, Value],
    ) -> None:
        """Some outputs of one group, for one phase."""
        dtype = cells.base.dtype
        run, step = (extent[Y] - 1) * cells.strides[Y] + extent[X], self.vectors * k.lanes(dtype)
        with (
            k.apart(),
            k.loops(*extent[:Y]) as plane,
            k.loop(0, run, step) as position,
            k.loop(0, outputs, self.rows) as output,
        ):
            tile = Tile(k, dtype, self.rows, self.vectors)
            rows = [weights.at(0, minimum(output + r, outputs - 1)) for r in range(self.rows)]
            with k.loop(*taps, 2) as tap, k.loop(self.inputs) as i:
                line = cells.at(*plane, 0, position, i) + self.taps[tap]
                tile.add(rows, self.taps[tap + 1] + i * weights.strides[2], line)
            tile.keep(buffer.at(*plane, 0, position, output), buffer.strides[C])


def _emit(k: Kernel, task: Value, kernel: _Planar, grid: Grid, blocks: Grid) -> None:
    number = task // blocks.boxes
    box, ((first,), (groups,)) = grid.box(number), blocks.box(task % blocks.boxes)
    cells = kernel.source.open(k, box, first * kernel.inputs, groups * kernel.inputs)
    with (
        k.loop(0, kernel.outputs, kernel.outputs_at_once) as output,
        k.loop(kernel.phase_count) as turn,
    ):
        outputs, phase = (
            minimum(kernel.outputs - output, kernel.outputs_at_once),
            kernel.phases + turn * _PHASE_WORDS,
        )
        with k.loop(groups) as group:
            kernel.compute(
                k,
                box.extent,
                cells.shifted(0, 0, 0, 0, group * kernel.inputs),
                kernel.weights.shifted(first + group, output),
                outputs,
                kernel.buffer.shifted(0, 0, 0, 0, group * outputs),
                (phase[3], phase[4]),
            )
        numbers: tuple[Int, ...] = (0, phase[0], phase[1], phase[2])
        columns = zip(box.start, box.extent, numbers, kernel.ups, kernel.sizes, strict=True)
        extent = [minimum(e, ceil_div(size - r, up) - start) for start, e, r, up, size in columns]

        def to_phase(view: View) -> View:
            strides = (s * up for s, up in zip(view.strides, (*kernel.ups, 1), strict=True))
            by_cells = View(view.at(*numbers), tuple(strides), view.order)
            return by_cells.shifted(*box.start, first * kernel.outputs + output)

        epilogue = kernel.epilogue.with_operands(to_phase)
        transfer(
            k,
            (*extent, groups * outputs),
            kernel.buffer,
            to_phase(kernel.target),
            epilogue,
            ahead=(None, kernel.ahead if knob("_ta", 1) else None),
        )
