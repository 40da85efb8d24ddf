"""Pooling as a fold over each window's taps, and its gradient as a gather from the windows."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

from tilewright.cuda.epilogue import Destination
from tilewright.cuda.pooling.windows import Window, Windows
from tilewright.cuda.reduction import Share
from tilewright.cuda.views import Cursor, Iota, View
from tilewright.kernels import reducers
from tilewright.kernels.reducers import ArgExtreme, Reducer, Sum, limits
from tilewright.kernels.states import State
from tilewright.language.module import DType
from tilewright.language.values import Number, Value, maximum, select


class Source(NamedTuple):
    """x, whose inner axes are the spatial ones, as the taps see it."""

    x: View
    windows: Windows
    taps: tuple[Iota, ...]
    dtype: DType

    def tap(
        self, cursor: Cursor, windows: Sequence[Window], filler: float
    ) -> tuple[Value, Value, Value]:
        """Its value or else the filler, whether it has one, and its flat position."""
        places, reads = self.windows.tap(cursor, windows, self.taps)
        value = select(reads, self.x.read(cursor, self.dtype, *places), filler)
        return value, reads, self.windows.number(places)

    def number(self, cursor: Cursor, number: Number) -> Value:
        if isinstance(number, Value):
            return number.cast(self.dtype)
        return cursor.k.constant(number, self.dtype)


class SumPool(NamedTuple):
    """An average or a norm. With `dy`, it writes what the norm's gradient multiplies x by."""

    source: Source
    y: Destination
    empty: Number
    dy: View | None = None

    @property
    def reducer(self) -> Reducer:
        return Sum(self.source.dtype)

    def accumulate(self, share: Share) -> State:
        windows = self.source.windows.at(share.home)

        def term(cursor: Cursor) -> State:
            value, _, _ = self.source.tap(cursor, windows, 0)
            return [value * value if self.source.windows.kind == "l2" else value]

        return share.accumulate(self.reducer, term)

    def finish(self, cursor: Cursor, state: State) -> None:
        source, rules = self.source, self.source.windows
        windows = rules.at(cursor)
        divisor = rules.divisor_of(cursor, windows, source.dtype)
        y = rules.result(state[0], divisor)
        if self.dy is None:
            y = select(rules.has_data(cursor, windows), y, source.number(cursor, self.empty))
        else:
            y = select(y.equals(0), 0, self.dy.read(cursor, source.dtype) / (divisor * y))
        self.y.write(cursor, y)


class MaxPool(NamedTuple):
    """The first maximum, its position, or both."""

    source: Source
    y: Destination | None
    indices: View | None
    position_type: DType
    skips_nan: bool
    initial: Number
    empty: Number

    @property
    def reducer(self) -> Reducer:
        if self.indices is None:
            return reducers.Extreme(self.source.dtype)
        return ArgExtreme(self.source.dtype, self.position_type, in_order=False)

    def accumulate(self, share: Share) -> State:
        windows, neutral = self.source.windows.at(share.home), self.reducer.identity
        least = neutral[0][0]

        def element(cursor: Cursor) -> State:
            value, reads, number = self.source.tap(cursor, windows, least)
            if self.skips_nan:
                value = select(value.differs(value), least, value)
            if self.indices is None:
                return [value]
            return [value, select(reads, number.cast(self.position_type), neutral[1][0])]

        return share.accumulate(self.reducer, element)

    def finish(self, cursor: Cursor, state: State) -> None:
        source, rules, best = self.source, self.source.windows, state[0]
        windows, floor = rules.at(cursor), source.number(cursor, self.initial)
        if rules.padding_mode == "zeros":
            is_padded = rules.count_taps(cursor, windows, "valid") < rules.count_taps(
                cursor, windows, "kernel"
            )
            floor = select(is_padded, maximum(floor, 0), floor)
        if self.y is not None:
            empty = source.number(cursor, self.empty)
            self.y.write(
                cursor, select(rules.has_data(cursor, windows), maximum(best, floor), empty)
            )
        if self.indices is not None:
            is_none = (best < floor) | state[1].equals(limits(self.position_type)[1])
            self.indices.write(cursor, select(is_none, -1, state[1]))


class Gradient(NamedTuple):
    """Each element of dx sums the shares of the windows that read it.

    The inner axes of `shares` and `argmax` count windows. A norm's sums are multiplied by x.
    """

    shares: View
    dx: View
    windows: Windows
    dtype: DType
    argmax: View | None = None
    x: View | None = None

    def compute(self, cursor: Cursor) -> None:
        k, rules, dtype = cursor.k, self.windows, self.dtype
        places = [slider.position.value(cursor) for slider in rules.sliders]
        total = k.variable(k.constant(0, dtype, cursor.lanes))
        with ExitStack() as loops:
            outputs, windows, reads = [], [], k.integer(1)
            for slider, place in zip(rules.sliders, places, strict=True):
                copies = slider.copies(place, rules.padding_mode)
                outputs.append(loops.enter_context(k.loop(*slider.readers(*copies))))
                windows.append(slider.window(outputs[-1]))
                reads *= windows[-1].count_taps(*copies)
            share, counts = self.shares.read(cursor, dtype, *outputs), reads > 0
            if self.argmax is not None:
                index = self.argmax.read(cursor, self.argmax.base.dtype, *outputs)
                counts &= index.equals(rules.number(places).cast(index.dtype))
            elif rules.kind == "average":
                share *= 1 / rules.divisor_of(cursor, windows, dtype)
            if self.argmax is None and rules.padding_mode == "edge":
                share *= reads.cast(dtype)
            total.value += select(counts, share, 0)
        dx = total.value
        if self.x is not None:  # an unread NaN has no gradient
            dx = select(dx.equals(0), 0, dx * self.x.read(cursor, dtype))
        self.dx.write(cursor, dx)
