"""What a finalizer is given for one vector of a row's results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from tilewright.cpu.ops.filtering.reading import Reach
from tilewright.kernels.finalizers import Outputs, TapCount
from tilewright.kernels.reducers import State
from tilewright.kernels.views import View, dot
from tilewright.kernels.windows import indices_within
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.module import I32, I64, DType
from tilewright.language.tails import load_first, store_first
from tilewright.language.values import Int, Value, maximum


class Cursor(NamedTuple):
    """One vector of results."""

    k: Kernel
    row: Sequence[Int]  # the index of the first result of its row in the box
    column: Int
    lanes: int
    filled: Int

    def read(self, view: View, dtype: DType) -> Value:
        stored = load_first(self.k, self._place(view), self.lanes, self.filled, view.strides[-1])
        return view.base.decode(stored, dtype)

    def write(self, view: View, value: Value) -> None:
        stored = view.base.encode(value)
        store_first(self.k, self._place(view), stored, self.filled, view.strides[-1])

    def offsets(self, strides: Sequence[Int]) -> Value:
        """The offset of each lane, in an array of these strides."""
        first = dot(self.row, strides) + self.column * strides[-1]
        return self.k.vector(range(self.lanes), I64) * strides[-1] + first

    def _place(self, view: View) -> Pointer:
        return view.at(*self.row) + self.column * view.strides[-1]


class Finalizer(Protocol):
    def finalize(self, cursor: Cursor, outputs: Outputs, state: State) -> None:
        """Write a state's results. `outputs` has their number in each column, then their place."""


class ListedCounts(NamedTuple):
    """A divisor's count of taps along the row, listed once for all the rows of a box.

    It stands in the divisor for its `TapCount`, and takes a cursor's column as the last output.
    """

    taps: TapCount
    listed: Pointer
    lanes: int

    def at(self, outputs: Outputs) -> Value:
        return (self.listed + outputs[-1]).load(self.lanes)

    def fill(self, k: Kernel, reach: Reach, unit: Int) -> None:
        """List the count for each element. Only the windows at the ends lack any taps."""
        _, windows, start, stop = self.taps
        whole = k.integer(windows.taps).cast(I32).broadcast(self.lanes)
        with k.loop(0, reach.outputs * unit, self.lanes) as column:
            (self.listed + column).store(whole)
        origin, last = windows.bounds(reach.start)[0], stop - windows.span
        first, end = indices_within(origin, windows.stride, reach.outputs, start, last + 1)
        for ends in (0, first), (maximum(first, end), reach.outputs):
            with k.loop(*ends) as output:
                count = k.integer(windows.count_taps(output + reach.start, start, stop))
                with k.loop(unit) as element:
                    self.listed[output * unit + element] = count.cast(I32)
