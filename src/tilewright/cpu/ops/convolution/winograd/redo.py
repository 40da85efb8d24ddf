"""Sums directly the weights whose gradient Winograd's method did not get right.

What is redone is one input's taps for a narrow panel of outputs, over the boxes of one split.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

from tilewright.cpu.gemm.packing import Filters
from tilewright.cpu.gemm.panels import Panels
from tilewright.cpu.ops.convolution.direct.gradient import DirectGradient, DirectGradientScheduler
from tilewright.cpu.ops.convolution.problem import Problem
from tilewright.cpu.threading.program import Program
from tilewright.kernels.grids import Box, Grid
from tilewright.kernels.views import View
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.module import BYTE, I64
from tilewright.language.values import Int, Value, ceil_div, minimum
from tilewright.operations.specs import Shape
from tilewright.runtime.arrays import CACHE_LINE


class Redo(NamedTuple):
    direct: DirectGradient  # its rows are listed here, as [tap, failed input]
    steps: Shape  # the extents of the smaller boxes that it works in
    tap_offsets: Pointer
    taps: Int
    is_promising: Pointer  # if it holds 0, Winograd's method has not run
    failed: View  # [panel, input]: nonzero for a failure
    listed: View  # [panel]: the inputs that failed

    @classmethod
    def of(
        cls,
        program: Program,
        problem: Problem,
        panels: Panels,
        boxes: Grid,
        blocks: Grid,
        is_promising: Pointer,
    ) -> Redo:
        scheduler, (_, outputs, inputs) = DirectGradientScheduler(problem), blocks.steps
        grid, count = scheduler.cut(boxes.steps, panels), outputs // panels.width
        # x is staged only for the inputs near a failure.
        line = min(inputs, CACHE_LINE // problem.dtype.itemsize)
        parts = blocks._replace(steps=(1, outputs, line))
        direct, tap_offsets = scheduler.method(program, panels, grid, parts, lists_rows=True)
        return cls(
            direct=direct,
            steps=grid.steps,
            tap_offsets=program.table(tap_offsets),
            taps=prod(problem.window),
            is_promising=is_promising,
            failed=View(program.local(BYTE, count * inputs), (inputs, 1)),
            listed=View(program.local(I64, count * line), (line, 1)),
        )

    def is_worth_trying(self) -> Value:
        return self.is_promising[0] > 0

    def failures(self, k: Kernel, block: Box) -> Iterator[tuple[Box, Int]]:
        (group, output, first), (_, outputs, inputs) = block
        with k.loop(0, inputs, self.direct.block_inputs) as i:
            count = minimum(inputs - i, self.direct.block_inputs)
            size = self._list_rows(k, self.failed.shifted(0, i), outputs, count)
            with k.when(size > 0):
                yield Box((group, output, first + i), (1, outputs, count)), size

    def _list_rows(self, k: Kernel, failures: View, outputs: Int, inputs: Int) -> Value:
        """Returns the size of the sums up to the last panel that has rows."""
        rows = self.direct.rows
        width, size = self.direct.panels.width, k.variable(0)
        assert self.direct.row_counts is not None
        with k.loop(ceil_div(outputs, width)) as panel:
            listed, count = self.listed.at(panel), k.variable(0)
            failed, has_run = failures.at(panel), self.is_worth_trying()
            with k.loop(inputs) as i, k.when(~has_run | (failed[i] > 0)):
                listed[count.value] = i
                count.value += 1
                size.value = (panel + 1) * width * (rows + 1)
            with k.loop(self.taps) as tap, k.loop(count.value) as j:
                row = panel * rows + tap * count.value + j
                self.direct.row_offsets[row] = self.tap_offsets[tap] + listed[j]
            self.direct.row_counts[panel] = self.taps * count.value
        return size.value

    def accumulate(self, k: Kernel, box: Box, following: Box, block: Box, sums: Pointer) -> None:
        parts = prod(map(ceil_div, box.extent, self.steps))
        with k.loop(parts) as number:
            own, following = (box.part(self.steps, minimum(number + n, parts - 1)) for n in (0, 1))
            self.direct.accumulate(k, own, following, block, sums)

    def finish(self, k: Kernel, block: Box, sums: Pointer, filters: Filters) -> None:
        (group, first_output, first_input), (_, outputs, _) = block
        width, counts = self.direct.panels.width, self.direct.row_counts
        assert counts is not None
        with k.loop(0, outputs, width) as output:
            count = counts[output // width] // self.taps
            panel = View(sums + output * (self.direct.rows + 1), (count * width, width, 1))
            with k.loop(count) as j:
                start = (
                    group,
                    first_input + self.listed.at(output // width)[j],
                    first_output + output,
                )
                filters.write(k, start, (1, minimum(outputs - output, width)), panel.shifted(0, j))
