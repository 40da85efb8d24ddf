"""Brings slices of a matrix from the GPU's memory to shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from tilewright.cuda.products.matrices import Matrix
from tilewright.cuda.products.tiles import BlockTile
from tilewright.cuda.views import Cursor, Space
from tilewright.kernels.views import dot
from tilewright.language.gpu import GpuKernel, lanes_of
from tilewright.language.memory import Pointer
from tilewright.language.module import I32
from tilewright.language.values import Int, Value, minimum, select

# Vectors on their way through registers: as stored, whether each counts, and where each goes.
Fetched: TypeAlias = Sequence[tuple[Value, Value, Pointer]]

GROUPS, ROWS, COLUMNS, DEPTH = range(4)


class Axes(NamedTuple):
    """The four index spaces of a product. Its views run along the axes of each in turn."""

    groups: Space
    rows: Space
    columns: Space
    depth: Space

    def locate(self, part: int, number: Int) -> tuple[Int, ...]:
        """A point of one space, at the origin of those before it."""
        return (*(0 for space in self[:part] for _ in space.origin), *self[part].locate(number))


class Operand(NamedTuple):
    """A matrix, whose lines are the rows of a or the columns of b, and the way to read it."""

    matrix: Matrix
    is_along_depth: bool  # whether neighbouring threads and lanes read along a line
    lanes: int


class Panel(NamedTuple):
    """Lines of one slice in shared memory. One of its two strides is 1."""

    base: Pointer
    line_stride: int
    depth_stride: int

    def at(self, line: Int, depth: Int) -> Pointer:
        return self.base + dot((line, depth), (self.line_stride, self.depth_stride))

    def moved(self, offset: Int) -> Panel:
        return self._replace(base=self.base + offset)


class Stager:
    """Stages one thread's elements of each slice. They all have one depth, or else one line.

    Vectors that reach the panel unchanged are copied by the hardware, and take no registers.
    """

    def __init__(
        self, k: GpuKernel, tile: BlockTile, operand: Operand, part: int, strides: tuple[int, int]
    ) -> None:
        """`part` is ROWS or COLUMNS, and `strides` are those of its panel."""
        self._k, self._tile, self._operand, self._part = k, tile, operand, part
        lines, base = tile.rows if part == ROWS else tile.columns, operand.matrix.view.base
        self.strides, self.size = strides, max(lines * strides[0], tile.depth * strides[1])
        self._lane_stride = strides[operand.is_along_depth] if operand.lanes > 1 else 1
        self.is_copied = (
            (base.dtype, base.quantizer, self._lane_stride) == (tile.dtype, None, 1)
            and operand.lanes * base.dtype.itemsize >= I32.itemsize
            and not tile.is_tf32
        )

        slow, fast = (lines, tile.depth) if operand.is_along_depth else (tile.depth, lines)
        across = fast // operand.lanes
        down, thread = k.threads // across, k.thread
        # Where there are more threads than vectors, some bring the same one.
        slows = [thread // across % slow + i for i in range(0, slow, down)]
        fasts = [thread % across * operand.lanes]
        self._lines, self._depths = (slows, fasts) if operand.is_along_depth else (fasts, slows)

    def aim(self, axes: Axes, group: Int, first_line: Int) -> None:
        """Find where the thread's lines start. Those past the end repeat the last."""
        self._axes, operand, part = axes, self._operand, self._part
        last = axes[part].size - (1 if operand.is_along_depth else operand.lanes)
        origins = [
            operand.matrix.view.offset(Cursor(self._k, axes.locate(GROUPS, group))),
            *(bound.position.origin for bound in operand.matrix.bounds),
        ]
        rises = (self._rises(part, minimum(line + first_line, last)) for line in self._lines)
        self._starts = [[a + b for a, b in zip(origins, each, strict=True)] for each in rises]

    def fetch(self, first: Int, stop: Int, memory: Pointer) -> Fetched:
        """Start the loads of the slice from one depth. Nothing here waits for them."""
        k, (view, bounds, _), lanes = self._k, self._operand.matrix, self._operand.lanes
        panel, fetched = Panel(memory, *self.strides), []
        for depth in self._depths:
            rises = self._rises(DEPTH, depth + first)
            for line, starts in zip(self._lines, self._starts, strict=True):
                offset, *positions = (k.integer(a + b) for a, b in zip(starts, rises, strict=True))
                counts = depth + first < stop
                for position, bound in zip(positions, bounds, strict=True):
                    counts &= position.within(bound.size)
                offset, place = select(counts, offset, 0), panel.at(line, depth)
                if self.is_copied:
                    k.start_copy(place, view.base + offset, lanes, counts)
                else:
                    fetched.append((view.load(offset, lanes), counts, place))
        return fetched

    def place(self, fetched: Fetched) -> None:
        for stored, counts, place in fetched:
            base = self._operand.matrix.view.base
            value = select(counts, base.decode(stored, self._tile.dtype), 0)
            value = self._k.as_tf32(value) if self._tile.is_tf32 else value
            if self._lane_stride == 1:
                place.store(value)
                continue
            for i, element in enumerate(lanes_of(value)):
                place[i * self._lane_stride] = element

    def _rises(self, part: int, number: Int) -> list[Int]:
        """What a point of one space adds to the offset, and to each bounded position."""
        index, (view, bounds, _) = self._axes.locate(part, number), self._operand.matrix
        return [dot(index, view.strides), *(dot(index, bound.position.strides) for bound in bounds)]
