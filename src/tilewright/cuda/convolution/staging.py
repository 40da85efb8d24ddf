"""Brings slices of a matrix from the GPU's memory through registers to shared memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from tilewright.cuda.convolution.products import Matrix
from tilewright.cuda.views import Cursor, Space
from tilewright.kernels.views import dot
from tilewright.language.gpu import GpuKernel, lanes_of
from tilewright.language.memory import Pointer
from tilewright.language.module import DType
from tilewright.language.values import Int, Value, minimum, select

Fetched: TypeAlias = Sequence[tuple[Value, Value]]  # vectors as stored, and whether each counts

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
    """Stages one thread's elements of each slice. They all have one depth, or else one line."""

    def __init__(
        self,
        k: GpuKernel,
        operand: Operand,
        axes: Axes,
        group: Int,
        part: int,
        first_line: Int,
        shape: tuple[int, int],
    ) -> None:
        """`part` is ROWS or COLUMNS, and `shape` the lines and the depth of a slice."""
        self._k, self._operand, self._axes = k, operand, axes
        slow, fast = shape if operand.is_along_depth else shape[::-1]
        across = fast // operand.lanes
        down, thread = k.threads // across, k.thread
        assert k.threads % across == 0 and (slow % down == 0 or down > slow)
        # Where there are more threads than vectors, some bring the same one.
        slows = [thread // across % slow + i for i in range(0, slow, down)]
        fasts = [thread % across * operand.lanes]
        self._lines, self._depths = (slows, fasts) if operand.is_along_depth else (fasts, slows)

        # Lines past the end repeat the last, and their results are dropped.
        last = axes[part].size - (1 if operand.is_along_depth else operand.lanes)
        view, bounds = operand.matrix
        origins = [
            view.offset(Cursor(k, axes.locate(GROUPS, group))),
            *(b[0].origin for b in bounds),
        ]
        self._starts = [
            [
                a + b
                for a, b in zip(
                    origins, self._rises(part, minimum(line + first_line, last)), strict=True
                )
            ]
            for line in self._lines
        ]

    def fetch(self, first: Int, stop: Int) -> Fetched:
        """Start the loads of the slice from one depth. Nothing here waits for them."""
        k, (view, bounds), fetched = self._k, self._operand.matrix, []
        for depth in self._depths:
            rises = self._rises(DEPTH, depth + first)
            for starts in self._starts:
                offset, *positions = (k.integer(a + b) for a, b in zip(starts, rises, strict=True))
                counts = depth + first < stop
                for position, bound in zip(positions, bounds, strict=True):
                    counts &= position.within(bound.size)
                fetched.append((view.load(select(counts, offset, 0), self._operand.lanes), counts))
        return fetched

    def place(self, fetched: Fetched, panel: Panel, dtype: DType, *, as_tf32: bool) -> None:
        operand = self._operand
        stride = panel.depth_stride if operand.is_along_depth else panel.line_stride
        places = [panel.at(line, depth) for depth in self._depths for line in self._lines]
        for (stored, counts), place in zip(fetched, places, strict=True):
            value = select(counts, operand.matrix.view.base.decode(stored, dtype), 0)
            value = self._k.as_tf32(value) if as_tf32 else value
            if stride == 1:
                place.store(value)
                continue
            for i, element in enumerate(lanes_of(value)):
                place[i * stride] = element

    def _rises(self, part: int, number: Int) -> list[Int]:
        """What a point of one space adds to the offset, and to each bounded position."""
        index, (view, bounds) = self._axes.locate(part, number), self._operand.matrix
        return [dot(index, view.strides), *(dot(index, bound.position.strides) for bound in bounds)]
