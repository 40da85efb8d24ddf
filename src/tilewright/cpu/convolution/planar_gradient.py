"""The gradient of the weights with vectors along the rows, for groups with few output channels."""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from operator import add
from typing import NamedTuple

import numpy as np

from tilewright.cpu.convolution import costs
from tilewright.cpu.convolution.boxes import Box, Grid, even_step, round_up
from tilewright.cpu.convolution.gradient import assemble, choose_splits, target_axes
from tilewright.cpu.convolution.planar import planar_partition
from tilewright.cpu.convolution.problem import C, Problem, X
from tilewright.cpu.convolution.source import Patch, Staged, tap_offsets
from tilewright.cpu.convolution.weights import Filters, filters_of
from tilewright.cpu.program import Program
from tilewright.cpu.views import View
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel
from tilewright.language.lanes import fold
from tilewright.language.memory import Pointer
from tilewright.language.values import Int, ceil_div, fma, minimum
from tilewright.runtime.plan import Declined, Proposal


def propose(p: Problem) -> Iterator[Proposal | Declined]:
    if p.outputs >= p.lanes:
        yield Declined("planar", "a group's output channels fill a vector")
        return
    columns = prod(p.window) * p.inputs
    rows = even_step(p.outputs, p.machine.target.registers // 8)
    wide = even_step(columns, 9 if rows == 1 else 5)
    grid, groups = planar_partition(p, 1)
    x = Patch(p, p.source, p.axes, grid.steps, groups * p.inputs, by_rows=True)

    steps = prod(grid.steps[:X]) * (ceil_div(grid.steps[X], p.lanes) + 0.5)
    tile = steps * max(rows * wide * costs.FMA, wide + rows, 4) + 5 * rows * wide
    arithmetic = grid.boxes * ceil_div(p.outputs, rows) * ceil_div(columns, wide) * tile
    staging = grid.boxes * x.pixels * costs.moving(p, p.source, x.channels, to_rows=True)
    staging += p.target_pixels * costs.moving(p, p.target, groups * p.outputs, to_rows=True)
    cycles = p.groups * (arithmetic + staging / groups) + 0.7 * costs.array_traffic(p)
    splits = choose_splits(p, grid.boxes, cycles, p.weight_count)

    def build() -> Program:
        program = Program(p.operation, p.machine.target)
        taps = tap_offsets(x, [axis.phases[0] for axis in p.axes])
        offsets = np.add.outer(np.arange(p.inputs) * x.cell_strides[C], taps).ravel()
        pitch = round_up(columns, wide)
        dy = Patch(p, p.target, target_axes(p), grid.steps, groups * p.outputs, by_rows=True)
        method = _PlanarGradient(
            tile=(Fixed(rows), Fixed(wide)),
            x=x.source(program),
            dy=dy.source(program),
            inputs=p.inputs,
            outputs=p.outputs,
            sums_strides=(round_up(p.outputs, rows) * pitch, pitch, len(taps)),
            offsets=program.table(np.resize(offsets, pitch)),
        )
        blocks, size = Grid((p.groups,), (groups,)), groups * round_up(p.outputs, rows) * pitch
        return assemble(
            program,
            p,
            method,
            grid=grid,
            blocks=blocks,
            splits=splits,
            sums_size=size,
            filters=filters_of,
        )

    details = {"tile": f"{rows} channels x {wide} taps", "splits": splits}
    yield Proposal("planar", costs.seconds(cycles), build, details)


class _PlanarGradient(NamedTuple):
    """The sums are [group, output, input, tap], padded to whole tiles."""

    tile: tuple[int, int]
    x: Staged
    dy: Staged
    inputs: Int
    outputs: Int
    sums_strides: tuple[Int, Int, Int]
    offsets: Pointer  # in the patch, of each input and tap

    def accumulate(self, k: Kernel, box: Box, following: Box, block: Box, sums: Pointer) -> None:
        ((first,), (groups,)), (rows, wide) = block, self.tile
        lanes, (group_stride, pitch, _) = k.lanes(sums.dtype), self.sums_strides
        x = self.x.open(k, box, first * self.inputs, groups * self.inputs)
        dy = self.dy.open(k, box, first * self.outputs, groups * self.outputs)
        with (
            k.loop(groups) as g,
            k.loop(0, self.outputs, rows) as output,
            k.loop(0, pitch, wide) as column,
        ):
            totals = [[k.variable(k.zeros(sums.dtype)) for _ in range(wide)] for _ in range(rows)]
            channels = [
                g * self.outputs + minimum(output + r, self.outputs - 1) for r in range(rows)
            ]
            offsets = [self.offsets[column + j] for j in range(wide)]
            with k.loops(*box.extent[:X]) as row:
                for position, count in k.strips(box.extent[X], lanes):
                    gradients = [dy.at(*row, position, c).load(lanes, count) for c in channels]
                    for j, offset in enumerate(offsets):
                        value = (x.at(*row, position, g * self.inputs) + offset).load(lanes, count)
                        for line, gradient in zip(totals, gradients, strict=True):
                            line[j].value = fma(value, gradient, line[j].value)
            for r, line in enumerate(totals):
                for j, total in enumerate(line):
                    sums[g * group_stride + (output + r) * pitch + column + j] += fold(
                        total.value, add
                    )

    def finish(self, k: Kernel, block: Box, sums: Pointer, filters: Filters) -> None:
        ((first,), (groups,)), (group_stride, pitch, taps) = block, self.sums_strides
        with k.loop(groups) as g:
            by_taps = View(sums + g * group_stride, (1, taps, pitch), order=(0,))
            filters.write(k, (first + g, 0, 0), (self.inputs, self.outputs), by_taps)
