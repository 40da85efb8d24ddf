"""Pooling as a fold over each window's taps, and its gradient as a gather from the windows."""

from __future__ import annotations

from contextlib import ExitStack
from typing import NamedTuple

from tilewright.cuda.reduction import Share
from tilewright.cuda.views import Cursor, Iota, View
from tilewright.kernels.finalizers import Divisor, Finalizer, Gradient
from tilewright.kernels.reducers import ArgExtreme, Item, Reducer, State
from tilewright.kernels.views import dot
from tilewright.kernels.windows import Windows
from tilewright.language.maths import clamp
from tilewright.language.module import BOOL
from tilewright.language.values import Int, maximum, select


class Plane(NamedTuple):
    """The spatial axes of a pooling."""

    windows: tuple[Windows, ...]
    positions: tuple[Iota, ...]  # of a thread's result: its window, or its element of dx
    pitches: tuple[Int, ...]  # the strides of the numbering that an argmax has


class Fold(NamedTuple):
    """Each window reduces its taps, and hands the state to the finalizer."""

    x: View  # whose inner axes are the spatial ones
    plane: Plane
    taps: tuple[Iota, ...]
    reducer: Reducer
    skips_nan: bool
    finalizer: Finalizer

    def accumulate(self, share: Share) -> State:
        k, axes, (neutral, dtype) = share.home.k, self.plane.windows, self.reducer.identity[0]
        bounds = list(map(Windows.bounds, axes, map(share.home.position, self.plane.positions)))

        def item(cursor: Cursor) -> Item:
            places, reads = [], k.constant(1, BOOL)
            for windows, (start, stop), tap in zip(axes, bounds, self.taps, strict=True):
                position = cursor.position(tap) * windows.dilation + start
                if windows.margins is not None:
                    places.append(windows.element(k, position))
                    continue
                places.append(clamp(position, 0, maximum(windows.size - 1, 0)))
                reads &= position < stop if windows.is_adaptive else position.within(windows.size)
            value = select(reads, cursor.read(self.x, dtype, *places), neutral)
            if self.skips_nan:
                value = select(value.differs(value), neutral, value)
            if not isinstance(self.reducer, ArgExtreme):
                return [value]
            index = k.integer(dot(places, self.plane.pitches)).cast(self.reducer.index_type)
            return [value, select(reads, index, self.reducer.no_index)]

        return share.accumulate(self.reducer, item)

    def finish(self, cursor: Cursor, state: State) -> None:
        if isinstance(self.reducer, ArgExtreme):
            state = [state[0], select(state[1].equals(self.reducer.no_index), -1, state[1])]
        self.finalizer.finalize(cursor, list(map(cursor.position, self.plane.positions)), state)


class Gather(NamedTuple):
    """Each element of dx sums the shares of the windows that read it.

    The inner axes of `shares` and `argmax` count windows.
    """

    shares: View
    plane: Plane
    argmax: View | None
    divisor: Divisor | None  # of each share
    finalizer: Gradient

    def compute(self, cursor: Cursor) -> None:
        k, dtype = cursor.k, self.finalizer.dtype
        places = list(map(cursor.position, self.plane.positions))
        total = k.variable(k.constant(0, dtype, cursor.lanes))
        with ExitStack() as loops:
            outputs, reads = [], k.integer(1)
            for windows, place in zip(self.plane.windows, places, strict=True):
                readers = windows.readers(k, place, once=self.argmax is not None)
                output, times = loops.enter_context(readers)
                outputs.append(output)
                reads *= times
            share, counts = cursor.read(self.shares, dtype, *outputs), reads > 0
            if self.divisor is not None:
                share *= 1 / self.divisor.at(outputs, dtype)
            if self.argmax is not None:
                index = cursor.read(self.argmax, None, *outputs)
                counts &= index.equals(k.integer(dot(places, self.plane.pitches)).cast(index.dtype))
            elif any(windows.margins for windows in self.plane.windows):
                share *= reads.cast(dtype)
            total.value += select(counts, share, 0)
        self.finalizer.finalize(cursor, places, [total.value])
