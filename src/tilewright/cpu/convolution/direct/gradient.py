"""The gradient of the weights: a row of the tile is a tap and an input, and depth is pixels."""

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
from tilewright.cpu.convolution.problem import Problem, X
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
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.module import I64
from tilewright.language.values import Int, Value, ceil_div, minimum, select
from tilewright.runtime.plan import Proposal

_PIXEL_WORDS = 4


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
        volume = p.machine.caches.l1 * knob("gbox", 0.35) / (self.panels.width * p.dtype.itemsize)
        return cut(
            p.cells, min(volume, 512), p.lanes if p.axes[-1].is_plain else 1, halo_depths(p.axes)
        )

    def blocks(self, count: int) -> Grid:
        """At least `count` blocks [group, output, input] whose sums fit L2, cut to stage least."""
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

    def _x_layout(self, inputs: int) -> Whole | Patch:
        p = self.problem
        is_unpadded = all(axis.products == axis.targets * axis.window for axis in p.axes)
        has_whole_blocks = p.inputs % inputs == 0 or prod(p.window) == 1
        if is_unpadded and has_whole_blocks and p.lies_ready(p.source):
            return Whole(p, p.source, p.axes)
        return Patch(p, p.source, p.axes, self.grid.steps, inputs)

    def _dy_layout(self, inputs: int) -> Whole | Patch:
        """A panel whose pixels compete for a few sets of L1 is staged, if many tiles read it."""
        p, axes = self.problem, target_axes(self.problem)
        competes = (
            p.strides[p.target][X] * p.dtype.itemsize % (2 * self.panels.width * p.dtype.itemsize)
            == 0
        )
        is_worth_staging = competes and prod(p.window) * inputs >= knob("dyst", 128)
        if p.lies_ready(p.target) and p.outputs % p.lanes == 0 and not is_worth_staging:
            return Whole(p, p.target, axes)
        return Patch(p, p.target, axes, self.grid.steps, self.panels.width)

    def build(self) -> Program:
        p, panels, grid = self.problem, self.panels, self.grid
        program = Program(p.operation, p.machine.target)
        blocks = self.blocks(
            ceil_div(costs.wanted_tasks(p.machine, self.cycles, each=1), self.splits)
        )
        _, outputs, inputs = blocks.steps
        x, dy = self._x_layout(inputs), self._dy_layout(inputs)
        taps = tap_offsets(x, [axis.phases[0] for axis in p.axes])
        rows = np.add.outer(taps, range(inputs)).ravel()
        tiles = ceil_div(len(rows), panels.rows)
        method = _DirectGradient(
            panels=panels,
            x=x.source(program),
            dy=dy.source(program),
            inputs=p.inputs,
            outputs=p.outputs,
            block_inputs=inputs,
            rows=len(rows),
            row_offsets=program.table(rows),
            pixels=program.local(I64, _PIXEL_WORDS * grid.volume),
            arrays=(
                Whole(p, p.source, p.axes).source(program).cells,
                Whole(p, p.target, target_axes(p)).source(program).cells,
            ),
            fetches=Fixed(min(panels.vectors, ceil_div(panels.vectors + 1, tiles))),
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
    pixels: Pointer  # for each pixel of the box: its offsets in x and dy, then in their arrays
    arrays: tuple[View, View]
    fetches: int  # cache lines that each step of a tile asks for

    def accumulate(self, k: Kernel, box: Box, following: Box, block: Box, sums: Pointer) -> None:
        (group, first_output, first_input), (_, outputs, inputs) = block
        input_, width = group * self.inputs + first_input, self.panels.width
        stop, used = self._list_pixels(k, box), self.rows - (self.block_inputs - inputs)
        x = self.x.open(k, box, input_, inputs).base
        x_array, dy_array = self.arrays
        next_x, x_fetched = x_array.at(*following.start, input_), k.variable(0)
        with k.loop(0, outputs, width) as output:
            channel = group * self.outputs + first_output + output
            dy = self.dy.open(k, box, channel, minimum(outputs - output, width)).base
            next_dy = dy_array.at(*box.start, channel + width).unless(
                output + width >= outputs, dy_array.at(*following.start, channel - output)
            )
            panel, is_last = (
                sums + output * (self.rows + 1),
                first_output + output + width >= self.outputs,
            )
            for count in self.panels.each_width(k, is_last):
                with k.apart():
                    dy_fetched = k.variable(0)
                    for row, rows in self.panels.each_height(k, 0, k.integer(used)):
                        # Tiles fetch the next panel of dy, then the next box of x.
                        wants_dy, step = dy_fetched.value < width, self.fetches * self.panels.lanes
                        ahead = (next_x + minimum(x_fetched.value, inputs - 1)).unless(
                            wants_dy, next_dy + dy_fetched.value
                        )
                        ahead_offsets = self.pixels + 2 + wants_dy.cast(I64)
                        dy_fetched.value += step
                        x_fetched.value += select(wants_dy, k.integer(0), step)

                        tile = Tile(k, sums.dtype, rows, ceil_div(count, self.panels.lanes))
                        sources = [
                            x + self.row_offsets[minimum(row + r, used - 1)] for r in range(rows)
                        ]
                        with k.loop(0, stop, _PIXEL_WORDS) as pixel:
                            for line in range(self.fetches):
                                (ahead + ahead_offsets[pixel] + line * tile.lanes).prefetch(level=2)
                            tile.add(sources, self.pixels[pixel], dy + self.pixels[pixel + 1])
                        tile.absorb(panel + row * width, width)
                        tile.keep(panel + row * width, width)

    def _list_pixels(self, k: Kernel, box: Box) -> Value:
        listed = k.variable(0)
        with k.loops(*box.extent) as cell:
            for word, view in enumerate((self.x.cells, self.dy.cells, *self.arrays)):
                self.pixels[listed.value + word] = dot(cell, view.strides)
            listed.value += _PIXEL_WORDS
        return listed.value

    def finish(self, k: Kernel, block: Box, sums: Pointer, filters: Filters) -> None:
        (group, first_output, first_input), (_, outputs, inputs) = block
        width = self.panels.width
        with k.loop(0, outputs, width) as output:
            panel = View(sums + output * (self.rows + 1), (self.block_inputs * width, width, 1))
            extent = (inputs, minimum(outputs - output, width))
            filters.write(k, (group, first_input, first_output + output), extent, panel)
