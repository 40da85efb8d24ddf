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
        self, site: Cursor, windows: Sequence[Window], filler: float
    ) -> tuple[Value, Value, Value]:
        """Its value or else the filler, whether it has one, and its flat position."""
        places, reads = self.windows.tap(site, windows, self.taps)
        value = select(reads, self.x.read(site, self.dtype, *places), filler)
        return value, reads, self.windows.number(places)

    def number(self, site: Cursor, number: Number) -> Value:
        if isinstance(number, Value):
            return number.cast(self.dtype)
        return site.k.constant(number, self.dtype)


class Summed(NamedTuple):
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

        def term(site: Cursor) -> State:
            value, _, _ = self.source.tap(site, windows, 0)
            return [value * value if self.source.windows.kind == "l2" else value]

        return share.accumulate(self.reducer, term)

    def finish(self, site: Cursor, state: State) -> None:
        source, rules = self.source, self.source.windows
        windows = rules.at(site)
        divisor = rules.divisor_of(site, windows, source.dtype)
        y = rules.result(state[0], divisor)
        if self.dy is None:
            y = select(rules.has_data(site, windows), y, source.number(site, self.empty))
        else:
            y = select(y.equals(0), 0, self.dy.read(site, source.dtype) / (divisor * y))
        self.y.write(site, y)


class Greatest(NamedTuple):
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

        def element(site: Cursor) -> State:
            value, reads, number = self.source.tap(site, windows, least)
            if self.skips_nan:
                value = select(value.differs(value), least, value)
            if self.indices is None:
                return [value]
            return [value, select(reads, number.cast(self.position_type), neutral[1][0])]

        return share.accumulate(self.reducer, element)

    def finish(self, site: Cursor, state: State) -> None:
        source, rules, best = self.source, self.source.windows, state[0]
        windows, floor = rules.at(site), source.number(site, self.initial)
        if rules.padding_mode == "zeros":
            is_padded = rules.count_taps(site, windows, "valid") < rules.count_taps(
                site, windows, "kernel"
            )
            floor = select(is_padded, maximum(floor, 0), floor)
        if self.y is not None:
            empty = source.number(site, self.empty)
            self.y.write(site, select(rules.has_data(site, windows), maximum(best, floor), empty))
        if self.indices is not None:
            is_none = (best < floor) | state[1].equals(limits(self.position_type)[1])
            self.indices.write(site, select(is_none, -1, state[1]))


class Gather(NamedTuple):
    """Each element of dx sums the shares of the windows that read it.

    The inner axes of `shares` and `winners` count windows. A norm's sums are multiplied by x.
    """

    shares: View
    dx: View
    windows: Windows
    dtype: DType
    winners: View | None = None
    x: View | None = None

    def compute(self, site: Cursor) -> None:
        k, rules, dtype = site.k, self.windows, self.dtype
        places = [slider.position.value(site) for slider in rules.sliders]
        total = k.variable(k.constant(0, dtype, site.lanes))
        with ExitStack() as loops:
            outputs, windows, reads = [], [], k.integer(1)
            for slider, place in zip(rules.sliders, places, strict=True):
                copies = slider.copies(place, rules.padding_mode)
                outputs.append(loops.enter_context(k.loop(*slider.readers(*copies))))
                windows.append(slider.window(outputs[-1]))
                reads *= windows[-1].count_taps(*copies)
            share, counts = self.shares.read(site, dtype, *outputs), reads > 0
            if self.winners is not None:
                index = self.winners.read(site, self.winners.base.dtype, *outputs)
                counts &= index.equals(rules.number(places).cast(index.dtype))
            elif rules.kind == "average":
                share *= 1 / rules.divisor_of(site, windows, dtype)
            if self.winners is None and rules.padding_mode == "edge":
                share *= reads.cast(dtype)
            total.value += select(counts, share, 0)
        dx = total.value
        if self.x is not None:  # an unread NaN has no gradient
            dx = select(dx.equals(0), 0, dx * self.x.read(site, dtype))
        self.dx.write(site, dx)
