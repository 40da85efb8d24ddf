"""One head's matrices, in the arrays and in a thread's scratch, and the copies between them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from tilewright.cpu.blocks.transfer import transfer
from tilewright.kernels.epilogue import Epilogue, Stage
from tilewright.kernels.views import View, changed_in
from tilewright.language.kernel import Kernel
from tilewright.language.lanes import any_lane
from tilewright.language.memory import Pointer
from tilewright.language.module import DType
from tilewright.language.tails import load_first, store_first
from tilewright.language.values import Int, Number, Value, is_known, select

T = TypeVar("T")

ROWS_AHEAD = 16  # how far prefetching runs in front


class Rows(NamedTuple):
    """An array's rows. Its last three axes are the position, the head in a group and the column."""

    view: View
    group: Int  # the number of heads, which take turns from row to row
    size: Int  # the number of columns

    @property
    def pitch(self) -> Int:
        """The stride from one position to the next."""
        return self.view.strides[-3]

    @property
    def step(self) -> Int:
        """The stride along a row."""
        return self.view.strides[-1]

    def at(self, row: Int) -> Pointer:
        position, head = row // self.group, row % self.group
        return self.view.base + (position * self.pitch + head * self.view.strides[-2])

    def block(self, first: Int) -> View:
        """The rows of k, v or their gradients from one on, as a matrix."""
        return View(self.at(first), (self.pitch, self.step), self.view.order)

    def read(self, k: Kernel, row: Pointer, dtype: DType, column: Int, count: Int) -> Value:
        """A vector of a row. Lanes past `count` are 0."""
        lanes = k.lanes(dtype)
        value = load_first(k, row + column * self.step, lanes, count, self.step).cast(dtype)
        return select(k.first_lanes(lanes, count), value, 0) if is_known(self.step, 0) else value

    def write(self, k: Kernel, row: Pointer, value: Value, column: Int, count: Int) -> None:
        store_first(k, row + column * self.step, value.cast(row.dtype), count, self.step)


class Matrix(NamedTuple):
    """Rows of adjacent elements. In scratch they are whole vectors, and one more is spare."""

    base: Pointer
    pitch: Int
    is_finite: Value | None = None  # where that is known

    def at(self, row: Int) -> Pointer:
        return self.base + row * self.pitch

    def below(self, row: Int) -> Matrix:
        """The matrix that starts at one of the rows."""
        return self._replace(base=self.at(row))

    def load(self, k: Kernel, rows: Rows, first: Int, count: Int, scale: Number = 1) -> Matrix:
        """Copy some of an array's rows in, times a scale. The result knows if they are finite."""
        dtype, word = self.base.dtype, np.dtype(f"i{self.base.dtype.itemsize}")
        nan_bits = k.variable(k.zeros(word))
        with k.loop(count) as row:
            source = rows.at(first + row)
            for column, lanes in k.whole_strips(rows.size, k.lanes(dtype)):
                value = rows.read(k, source, dtype, column, lanes) * k.real(scale, dtype)
                (self.at(row) + column).store(value)
                nan_bits.value |= (value - value).bitcast(word)
                (source + (ROWS_AHEAD * rows.pitch + column * rows.step)).prefetch(level=2)
        return self._replace(is_finite=~any_lane(nan_bits.value.differs(0)))

    def store(self, k: Kernel, rows: Rows, first: Int, count: Int, adds: bool) -> None:
        """Copy the first rows out to an array, or add them to what it holds."""
        dtype = self.base.dtype
        if rows.view.fast == 0:  # the array is a transpose
            turned = rows.block(first)
            earlier = Epilogue((Stage("add", (1.0,), turned),) * adds)
            transfer(
                k, (count, rows.size), View(self.base, (self.pitch, 1), (0, 1)), turned, earlier
            )
            return
        with k.loop(count) as row:
            target = rows.at(first + row)
            for column, lanes in k.whole_strips(rows.size, k.lanes(dtype)):
                value = (self.at(row) + column).load(k.lanes(dtype))
                if adds:
                    value += rows.read(k, target, dtype, column, lanes)
                rows.write(k, target, value, column, lanes)


def of_head(tree: T, index: Sequence[Int]) -> T:
    """A tree of tuples, with every array in it moved to an index of the batch axes."""
    moved: T = changed_in(tree, lambda view: view.shifted(*index), View)
    return moved
