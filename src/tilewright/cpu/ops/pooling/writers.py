"""What becomes of a target's state once all its sources are in."""

from __future__ import annotations

import operator
from functools import reduce
from typing import NamedTuple, TypeAlias

from tilewright.cpu.ops.pooling.axes import Taps
from tilewright.cpu.ops.pooling.sites import Data, Site
from tilewright.kernels.epilogue import Epilogue
from tilewright.kernels.states import State
from tilewright.language.module import I32, DType
from tilewright.language.values import Int, Number, Value, intrinsic, select


class Count(NamedTuple):
    """The number of a window's taps that lie in range(start, stop) along one spatial axis."""

    axis: int
    windows: Taps
    start: Int
    stop: Int

    def at(self, site: Site) -> Value:
        return site.k.integer(
            self.windows.taps_within(site.coordinate(self.axis), self.start, self.stop)
        )


class Divisor(NamedTuple):
    """A constant, times the counts that differ between windows."""

    constant: Number
    counts: tuple[Count, ...] = ()

    def at(self, site: Site, dtype: DType) -> Value:
        counts = (count.at(site) for count in reversed(self.counts))
        # Counts differ between lanes only in small windows, and few targets convert int64 vectors.
        factors = [(count.cast(I32) if count.lanes > 1 else count).cast(dtype) for count in counts]
        return reduce(operator.mul, factors, _typed(self.constant, dtype))


class Where(NamedTuple):
    """A number for the windows in which any of these counts is below its limit."""

    number: Number
    limits: tuple[tuple[Count, Int], ...]

    def applies(self, site: Site) -> Value:
        return reduce(operator.or_, (count.at(site) < limit for count, limit in self.limits))


class Result(NamedTuple):
    """The forward result. Each field that is not given leaves its step out of the kernel."""

    dtype: DType
    y: Data | None
    indices: Data | None = None
    divisor: Divisor | None = None
    takes_root: bool = False
    factor: Number | None = None  # what a step of a quantised x is worth
    initial: Number | None = None  # beats any lesser maximum
    padding: Where | None = None  # so does this, in the windows that touch padding
    empty: Where | None = None
    epilogue: Epilogue = Epilogue()

    def write(self, site: Site, state: State) -> None:
        value, overrules = state[0], []
        if self.divisor is not None:
            value /= self.divisor.at(site, value.dtype)
        if self.takes_root:
            value = intrinsic("sqrt", value)
        if self.factor is not None:
            value *= _typed(self.factor, value.dtype)
        value = value.cast(self.dtype)

        def overrule(condition: Value, number: Number) -> Value:
            overrules.append(condition)
            return select(condition, _typed(number, self.dtype), value)

        if self.initial is not None:
            value = overrule(value < _typed(self.initial, self.dtype), self.initial)
        if self.padding is not None:
            loses = value < _typed(self.padding.number, self.dtype)
            value = overrule(self.padding.applies(site) & loses, self.padding.number)
        if self.empty is not None:
            value = overrule(self.empty.applies(site), self.empty.number)
        if self.y is not None:
            site.store(self.y, self.epilogue.apply(value, lambda v: site.load(v, self.dtype)))
        if self.indices is not None:
            place = reduce(lambda kept, lost: select(lost, -1, kept), overrules, state[1])
            site.store(self.indices, place)


class NormShare(NamedTuple):
    """dy / (divisor * y): what an L2 window's gradient gives to each tap, per unit of x."""

    dtype: DType
    dy: Data
    shares: Data
    divisor: Divisor | None

    def write(self, site: Site, state: State) -> None:
        squares = state[0]
        if self.divisor is not None:
            squares *= self.divisor.at(site, squares.dtype)
        norm = intrinsic("sqrt", squares).cast(self.dtype)
        site.store(self.shares, select(norm.equals(0), 0, site.load(self.dy, self.dtype) / norm))


class Gradient(NamedTuple):
    """dx: the state, perhaps times a constant or x."""

    dtype: DType
    dx: Data
    scale: Number | None = None
    x: Data | None = None

    def write(self, site: Site, state: State) -> None:
        value = state[0].cast(self.dtype)
        if self.scale is not None:
            value *= _typed(self.scale, self.dtype)
        if self.x is not None:  # a NaN that no window read has no gradient
            value = select(value.equals(0), 0, value * site.load(self.x, self.dtype))
        site.store(self.dx, value)


Writer: TypeAlias = Result | NormShare | Gradient


def _typed(number: Number, dtype: DType) -> Value:
    assert isinstance(number, Value)  # numbers reach a kernel at run time
    return number.cast(dtype)
