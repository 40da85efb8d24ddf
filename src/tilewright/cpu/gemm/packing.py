"""The right side of a product as it lies, and its packing into panels ahead of time."""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from tilewright.cpu.blocks.transfer import clear, transfer
from tilewright.cpu.threading.program import Program
from tilewright.kernels.grids import Box, Grid, even_step
from tilewright.kernels.views import View, dot
from tilewright.language.arguments import Fixed
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.module import DType
from tilewright.language.values import Int, ceil_div
from tilewright.operations.specs import Shape

INPUT, OUTPUT = 3, 4  # the axes of `Filters`
_TASK_BYTES = 64 << 10  # sized by the weights alone, so that one prepared form suits every plan


class Filters(NamedTuple):
    """Weights, indexed [z, y, x, input, output], in groups. A matrix has a window of one tap.

    Where the window is dense, its taps are joined along x, so that vectors may span it.
    """

    view: View
    window: Shape
    group_strides: tuple[Int, ...]

    @classmethod
    def of(cls, base: Pointer, window: Shape, channels: Shape, strides: Shape) -> Filters:
        """`strides` run along the five axes, and then along each axis of the groups."""
        taps, steps = list(window), list(strides[: OUTPUT + 1])
        for outer in (1, 0):
            if 1 not in (taps[2], taps[outer]) and steps[outer] != steps[2] * taps[2]:
                break
            steps[2] = steps[2] if taps[2] > 1 else steps[outer]
            taps[2], taps[outer] = taps[2] * taps[outer], 1
        sizes = (*taps, *channels)
        order = sorted(range(5), key=lambda axis: (sizes[axis] > 1, -abs(steps[axis])))
        outer_sizes = [Fixed(1) if size == 1 else size for size in taps[:2]]  # need no loop
        return cls(View.of(base, steps, order), (*outer_sizes, taps[2]), strides[OUTPUT + 1 :])

    def read(self, k: Kernel, start: Sequence[Int], extent: tuple[Int, Int], block: View) -> None:
        """Copy (inputs, outputs) from (*group, input, output) to a block [tap, input, output]."""
        mine = self._from(start)
        transfer(k, (*self.window, *extent), mine, self._by_window(block), order=mine.order)

    def write(self, k: Kernel, start: Sequence[Int], extent: tuple[Int, Int], block: View) -> None:
        """The copy the other way from `read`."""
        transfer(k, (*self.window, *extent), self._by_window(block), self._from(start))

    def _from(self, start: Sequence[Int]) -> View:
        *group, input_, output = start
        return self.view.moved(dot(group, self.group_strides)).shifted(0, 0, 0, input_, output)

    def _by_window(self, block: View) -> View:
        tap, (_, height, width) = block.strides[0], self.window
        fast = OUTPUT if not block.order else block.fast + 2
        order = (*(axis for axis in range(5) if axis != fast), fast)
        return View(block.base, (tap * height * width, tap * width, *block.strides), order)


class PanelPacker(NamedTuple):
    """Cuts weights into pieces [*group, output, input], one panel wide, and reads one at a time."""

    filters: Filters
    pieces: Grid
    width: int
    taps: int

    @classmethod
    def of(
        cls, filters: Filters, sizes: Shape, width: int, lanes: int, dtype: DType
    ) -> PanelPacker:
        """`sizes` are those of the groups' axes, then the numbers of outputs and of inputs."""
        taps = prod(filters.window)
        inputs = even_step(sizes[-1], _TASK_BYTES / (taps * width * dtype.itemsize), lanes)
        return cls(filters, Grid(sizes, (*[1] * (len(sizes) - 2), width, inputs)), width, taps)

    @property
    def inputs(self) -> int:
        return self.pieces.sizes[-1]

    @property
    def matrices(self) -> int:
        """The number of packed matrices [input, output]: one for each tap of each panel."""
        *groups, outputs, _ = self.pieces.sizes
        return prod(groups) * ceil_div(outputs, self.width) * self.taps

    def read(self, k: Kernel, piece: Box, block: Pointer, tap_stride: Int) -> None:
        """Fill block[tap, input, output], with zeros past the last output."""
        (*group, output, input_), (*_, outputs, inputs) = piece
        with k.when(outputs < self.width), k.loop(self.taps) as tap:
            clear(k, block + tap * tap_stride, inputs * self.width)
        view = View(block, (tap_stride, self.width, 1))
        self.filters.read(k, (*group, input_, output), (inputs, outputs), view)

    def raw(self) -> PanelPacker:
        """A packer that reads the integers of quantised weights."""
        view = self.filters.view._replace(base=self.filters.view.base.quantized(None))
        return self._replace(filters=self.filters._replace(view=view))

    def group(self, piece: Box) -> Int:
        """The number of a piece's group."""
        return Grid.each(*self.pieces.sizes[:-2]).number(piece.split(-2)[0])

    def panel(self, piece: Box) -> Int:
        """The number of a piece's panel, counted through all groups."""
        panels = ceil_div(self.pieces.sizes[-2], self.width)
        return self.group(piece) * panels + piece.start[-2] // self.width

    def place(self, piece: Box, packed: Pointer, matrices: Int) -> Pointer:
        """Where a piece starts in packed[group, panel, matrix, input, output]."""
        return packed + (self.panel(piece) * matrices * self.inputs + piece.start[-1]) * self.width


def pack_panels(program: Program, name: str, packer: PanelPacker, dtype: DType) -> Pointer:
    """The input of this name as [group, panel, tap, input, output]."""
    size = packer.matrices * packer.inputs * packer.width
    with program.packing(name, dtype, size) as packed:
        program.step(_emit, packer.pieces, packer, packed)
    return packed


def _emit(k: Kernel, piece: Box, packer: PanelPacker, packed: Pointer) -> None:
    packer.read(k, piece, packer.place(piece, packed, packer.taps), packer.inputs * packer.width)
