"""The gradient of the weights on the direct tile: a row is a tap and an input, and depth is pixels."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from math import prod, sqrt
from typing import NamedTuple

import numpy as np

from tilewright.cpu.convolution import costs
from tilewright.cpu.convolution.boxes import Box, Grid, cut, even_step, round_up
from tilewright.cpu.convolution.gradient import assemble, choose_splits, target_axes
from tilewright.cpu.convolution.knob import knob
from tilewright.cpu.convolution.problem import Problem
from tilewright.cpu.convolution.source import (
    InPlace,
    Patch,
    Staged,
    Whole,
    halo_depths,
    tap_offsets,
)
from tilewright.cpu.convolution.tile import Panels, Tile
from tilewright.cpu.convolution.weights import Filters, filters_of, packing_cycles
from tilewright.cpu.program import Program
from tilewright.cpu.views import View, dot
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.module import I64
from tilewright.language.values import Int, ceil_div, minimum
from tilewright.runtime.plan import Proposal


def propose(problem: Problem) -> Iterator[Proposal]:
    schedule = _Schedule(problem)
    details = {"tile": schedule.panels, "splits": schedule.splits}
    name = "pointwise" if prod(problem.window) == 1 else "direct"
    yield Proposal(name, costs.seconds(schedule.cycles), schedule.build, details)


@dataclass(frozen=True)
class _Schedule:
    problem: Problem

    @cached_property
    def panels(self) -> Panels:
        return Panels.choose(self.problem.machine.target, self.problem.dtype, self.problem.outputs)

    @cached_property
    def grid(self) -> Grid:
        """One panel of a box's dy stays in L1."""
        p = self.problem
        volume = p.machine.caches.l1 * knob("gbox", 0.66) / (self.panels.width * p.dtype.itemsize)
        return cut(
            p.cells, min(volume, 512), p.lanes if p.axes[-1].is_plain else 1, halo_depths(p.axes)
        )

    def blocks(self, count: int) -> Grid:
        """At least `count` blocks [group, output, input] whose sums fit L2, cut to stage the least."""
        p, width = self.problem, self.panels.width
        taps, reread = prod(p.window), prod(min(a.down, a.window) for a in p.axes)
        fitting = p.machine.caches.l2 * knob("gblock", 0.5) / (taps * p.dtype.itemsize)
        area = min(fitting, p.groups * p.inputs * p.outputs / count)
        outputs = even_step(p.outputs, max(sqrt(area * reread), area / p.inputs), width)
        inputs = even_step(p.inputs, area / outputs, p.lanes)
        return Grid((p.groups, p.outputs, p.inputs), (1, round_up(outputs, width), inputs))

    @cached_property
    def cycles(self) -> float:
        p, (_, outputs, inputs) = self.problem, self.blocks(1).steps
        rows = round_up(prod(p.window) * inputs, 2) * p.inputs / inputs
        arithmetic = rows * (self.panels.cycles(p.outputs) + 0.06) * p.target_pixels
        arithmetic += rows * self.grid.boxes * 2 * ceil_div(p.outputs, p.lanes)
        patch = Patch(p, p.source, p.axes, self.grid.steps, inputs)
        x = self.grid.boxes * patch.pixels * costs.moving(p, p.source, p.inputs, to_rows=False)
        dy = p.target_pixels * costs.moving(p, p.target, p.outputs, to_rows=False)
        staging = x * ceil_div(p.outputs, outputs) + dy * ceil_div(p.inputs, inputs)
        return p.groups * (arithmetic + staging) + 0.7 * costs.array_traffic(p) + packing_cycles(p)

    @cached_property
    def splits(self) -> int:
        return choose_splits(
            self.problem, self.grid.boxes, self.cycles, packing_cycles(self.problem)
        )

    def build(self) -> Program:
        p, panels, grid = self.problem, self.panels, self.grid
        program = Program(p.operation, p.machine.target)
        blocks = self.blocks(
            ceil_div(costs.wanted_tasks(p.machine, self.cycles, each=1), self.splits)
        )
        _, outputs, inputs = blocks.steps
        is_unpadded = all(len(a.bands) == 1 and a.products == a.targets * a.window for a in p.axes)
        x_in_place = (
            is_unpadded
            and p.has_adjacent_channels(p.source)
            and p.inputs % inputs == 0
            and knob("xin", 0)
        )
        x = (
            Whole(p, p.source, p.axes)
            if x_in_place
            else Patch(p, p.source, p.axes, grid.steps, inputs)
        )
        axes = target_axes(p)
        dy_in_place = (
            p.has_adjacent_channels(p.target) and p.outputs % p.lanes == 0 and knob("dyin", 0)
        )
        dy = (
            Whole(p, p.target, axes)
            if dy_in_place
            else Patch(
                p, p.target, axes, grid.steps, min(panels.width, round_up(p.outputs, p.lanes))
            )
        )
        rows = np.add.outer(
            tap_offsets(x, [axis.phases[0] for axis in p.axes]), range(inputs)
        ).ravel()
        method = _DirectGradient(
            panels=panels,
            x=x.source(program),
            dy=dy.source(program),
            inputs=p.inputs,
            outputs=p.outputs,
            block_inputs=inputs,
            rows=len(rows),
            row_offsets=program.table([*rows, rows[-1]]),
            pixels=program.local(I64, 2 * grid.volume),
        )
        size = (len(rows) + 1) * outputs
        return assemble(
            program,
            p,
            method,
            grid=grid,
            blocks=blocks,
            splits=self.splits,
            sums_size=size,
            filters=filters_of,
        )


class _DirectGradient(NamedTuple):
    """The sums are [panel, tap, input, output], with a spare row for a tile that overhangs."""

    panels: Panels
    x: InPlace | Staged
    dy: InPlace | Staged
    inputs: Int
    outputs: Int
    block_inputs: Int
    rows: Int
    row_offsets: Pointer
    pixels: Pointer  # for each pixel of the box: its offsets in x and in dy

    def accumulate(self, k: Kernel, box: Box, block: Box, sums: Pointer) -> None:
        (group, first_output, first_input), (_, outputs, inputs) = block
        width, listed = self.panels.width, k.variable(0)
        with k.loops(*box.extent) as cell:
            entry = self.pixels + listed.value
            entry[0], entry[1] = dot(cell, self.x.cells.strides), dot(cell, self.dy.cells.strides)
            listed.value += 2
        x = self.x.open(k, box, group * self.inputs + first_input, inputs).base
        with k.loop(0, outputs, width) as output:
            channel = first_output + output
            dy = self.dy.open(
                k, box, group * self.outputs + channel, minimum(outputs - output, width)
            ).base
            for count in self.panels.each_width(k, lambda: channel + width >= self.outputs):
                for row, rows in self.panels.each_height(k, 0, k.integer(self.rows)):
                    tile = Tile(k, sums.dtype, rows, ceil_div(count, self.panels.lanes))
                    sources = [x + self.row_offsets[row + r] for r in range(rows)]
                    with k.loop(0, listed.value, 2) as pixel:
                        tile.add(sources, self.pixels[pixel], dy + self.pixels[pixel + 1])
                    place = sums + output * (self.rows + 1) + row * width
                    tile.absorb(place, width)
                    tile.keep(place, width)

    def finish(self, k: Kernel, block: Box, sums: Pointer, filters: Filters) -> None:
        (group, first_output, first_input), (_, outputs, inputs) = block
        width = self.panels.width
        with k.loop(0, outputs, width) as output:
            panel = View(sums + output * (self.rows + 1), (self.block_inputs * width, width, 1))
            extent = (inputs, minimum(outputs - output, width))
            filters.write(k, (group, first_input, first_output + output), extent, panel)
