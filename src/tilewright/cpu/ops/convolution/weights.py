"""The weights as they lie, and their packing into panels."""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from tilewright.cpu.blocks.transfer import clear, transfer
from tilewright.cpu.machine import rates
from tilewright.cpu.ops.convolution.problem import Problem
from tilewright.cpu.threading.program import Program
from tilewright.kernels.grids import Grid, even_step, round_up
from tilewright.kernels.views import View
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.values import Int, Value, ceil_div
from tilewright.operations.specs import Shape

_INPUT, _OUTPUT = 3, 4
_TASK_BYTES = 64 << 10  # sized by the weights alone, so that one prepared form suits every plan


class Filters(NamedTuple):
    """The weights, indexed [z, y, x, input, output], with a stride from group to group.

    Where the window is dense, its taps are joined along x, so that vectors may span it.
    """

    view: View
    window: tuple[Int, ...]
    group_stride: Int

    @classmethod
    def of(cls, base: Pointer, window: Shape, channels: Shape, strides: Shape) -> Filters:
        window_list, steps = list(window), list(strides[:-1])
        for outer in (1, 0):
            if (
                window_list[2] == 1
                or window_list[outer] == 1
                or steps[outer] == steps[2] * window_list[2]
            ):
                steps[2] = steps[2] if window_list[2] > 1 else steps[outer]
                window_list[2], window_list[outer] = window_list[2] * window_list[outer], 1
            else:
                break
        sizes = (*window_list, *channels)
        order = sorted(range(5), key=lambda axis: (sizes[axis] > 1, -abs(steps[axis])))
        outer_sizes = [Fixed(1) if size == 1 else size for size in window_list[:2]]  # need no loop
        return cls(View.of(base, steps, order), (*outer_sizes, window_list[2]), strides[-1])

    def read(
        self, k: Kernel, start: tuple[Int, Int, Int], extent: tuple[Int, Int], block: View
    ) -> None:
        """Copy (inputs, outputs) from (group, input, output) to a block [tap, input, output]."""
        mine = self._from(*start)
        transfer(k, (*self.window, *extent), mine, self._by_window(block), order=mine.order)

    def write(
        self, k: Kernel, start: tuple[Int, Int, Int], extent: tuple[Int, Int], block: View
    ) -> None:
        transfer(k, (*self.window, *extent), self._by_window(block), self._from(*start))

    def _from(self, group: Int, input_: Int, output: Int) -> View:
        return self.view.moved(group * self.group_stride).shifted(0, 0, 0, input_, output)

    def _by_window(self, block: View) -> View:
        tap, (_, height, width) = block.strides[0], self.window
        fast = _OUTPUT if not block.order else block.fast + 2
        order = (*(axis for axis in range(5) if axis != fast), fast)
        return View(block.base, (tap * height * width, tap * width, *block.strides), order)


def filters_of(problem: Problem, base: Pointer) -> Filters:
    return Filters.of(
        base, problem.window, (problem.inputs, problem.outputs), problem.weight_strides
    )


def packing_cycles(problem: Problem) -> float:
    """What one call pays to move weights that are not prepared."""
    is_by_outputs = abs(problem.weight_strides[_OUTPUT]) <= 1
    taps, lanes = prod(problem.window), problem.lanes
    fill = 1 if taps == 1 or abs(problem.weight_strides[_INPUT]) == 1 else lanes / min(taps, lanes)
    each = rates.COPY if is_by_outputs else rates.TRANSPOSE * fill
    size = problem.weight_count * problem.dtype.itemsize
    return problem.weight_count / lanes * each + rates.traffic(problem.machine, 2 * size)


class PanelPacker(NamedTuple):
    """Cuts the weights into pieces [group, panel, inputs], and reads one at a time."""

    filters: Filters
    pieces: Grid
    width: Int
    taps: Int

    @classmethod
    def of(cls, program: Program, problem: Problem, width: int) -> PanelPacker:
        taps = prod(problem.window)
        most = _TASK_BYTES / (taps * width * problem.dtype.itemsize)
        inputs = even_step(problem.inputs, most, problem.lanes)
        pieces = Grid((problem.groups, problem.outputs, problem.inputs), (1, width, inputs))
        return cls(filters_of(problem, program.array(problem.weights)), pieces, width, taps)

    def read(self, k: Kernel, piece: Value, block: Pointer, tap_stride: Int) -> None:
        """Fill block[tap, input, output], with zeros past the last output."""
        start, (_, outputs, inputs) = self.pieces.box(piece)
        with k.when(outputs < self.width), k.loop(self.taps) as tap:
            clear(k, block + tap * tap_stride, inputs * self.width)
        group, output, input_ = start
        view = View(block, (tap_stride, self.width, 1))
        self.filters.read(k, (group, input_, output), (inputs, outputs), view)

    def raw(self) -> PanelPacker:
        """One that reads the integers of quantised weights."""
        view = self.filters.view._replace(base=self.filters.view.base.quantized(None))
        return self._replace(filters=self.filters._replace(view=view))

    def panel(self, piece: Value) -> Int:
        """The number of a piece's panel, counted through all groups."""
        (group, output, _), _ = self.pieces.box(piece)
        return group * ceil_div(self.pieces.sizes[1], self.width) + output // self.width

    def place(self, piece: Value, packed: Pointer, matrices: Int) -> Pointer:
        """Where a piece starts in packed[group, panel, matrix, input, output]."""
        first, inputs = self.pieces.box(piece).start[2], self.pieces.sizes[2]
        return packed + (self.panel(piece) * matrices * inputs + first) * self.width


def pack_panels(program: Program, problem: Problem, width: int) -> Pointer:
    """The weights as [group, panel, tap, input, output]."""
    p = problem
    size = p.groups * round_up(p.outputs, width) * prod(p.window) * p.inputs
    packer = PanelPacker.of(program, p, width)
    with program.packing(p.weights, p.dtype, size) as packed:
        program.numbered_step(_emit_packing, packer.pieces.boxes, packer, packed)
    return packed


def _emit_packing(k: Kernel, task: Value, packer: PanelPacker, packed: Pointer) -> None:
    matrix = packer.pieces.sizes[2] * packer.width
    packer.read(k, task, packer.place(task, packed, packer.taps), matrix)
