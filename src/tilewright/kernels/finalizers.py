"""What becomes of the state of a pooling's window or gradient once all its terms are in."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from tilewright.kernels.epilogue import Epilogue
from tilewright.kernels.reducers import State
from tilewright.kernels.views import AnyView
from tilewright.kernels.windows import Windows
from tilewright.language.module import I32, DType
from tilewright.language.values import Int, Number, Value, intrinsic, select
from tilewright.operations.elements import nearest_integer

Outputs: TypeAlias = Sequence[Value]  # a window's number along each spatial axis


class Cursor(Protocol):
    """A vector of results, in any of an engine's views."""

    def read(self, view: AnyView, dtype: DType) -> Value: ...
    def write(self, view: AnyView, value: Value) -> None: ...


class TapCount(NamedTuple):
    """The number of a window's taps that lie in range(start, stop) along one spatial axis."""

    axis: int
    windows: Windows
    start: Int
    stop: Int

    def at(self, outputs: Outputs) -> Value:
        count = self.windows.count_taps(outputs[self.axis], self.start, self.stop)
        assert isinstance(count, Value)
        return count


class Divisor(NamedTuple):
    """The divisor of a window's sum: a constant, times the counts that differ between windows."""

    constant: Number
    counts: tuple[TapCount, ...] = ()

    def at(self, outputs: Outputs, dtype: DType) -> Value:
        counts = (count.at(outputs) for count in reversed(self.counts))
        # Counts differ between lanes only in small windows, and few targets convert int64 vectors.
        factors = [(count.cast(I32) if count.lanes > 1 else count).cast(dtype) for count in counts]
        return reduce(operator.mul, factors, _typed(self.constant, dtype))


class Override(NamedTuple):
    """A number that replaces a window's result if any of these counts is below its limit."""

    number: Number
    limits: tuple[tuple[TapCount, Int], ...]

    def applies(self, outputs: Outputs) -> Value:
        return reduce(operator.or_, (count.at(outputs) < limit for count, limit in self.limits))


class Result(NamedTuple):
    """The forward result. Each field that is not given leaves its step out of the kernel."""

    dtype: DType
    y: AnyView | None
    indices: AnyView | None = None
    divisor: Divisor | None = None
    takes_root: bool = False
    factor: Number | None = None  # what a step of a quantised x is worth
    initial: Number | None = None  # beats any lesser maximum, or greater minimum
    padding: Override | None = None  # so does this, in the windows that touch padding
    empty: Override | None = None
    epilogue: Epilogue = Epilogue()
    is_max: bool = True  # which way `initial` and `padding` win

    def finalize(self, cursor: Cursor, outputs: Outputs, state: State) -> None:
        value, overrules = state[0], []
        if self.divisor is not None:
            value /= self.divisor.at(outputs, value.dtype)
        if self.takes_root:
            value = intrinsic("sqrt", value)
        if self.factor is not None:
            value *= _typed(self.factor, value.dtype)
        value = value.cast(self.dtype)

        def overrule(condition: Value, number: Number) -> Value:
            overrules.append(condition)
            return select(condition, _typed(number, self.dtype), value)

        def loses_to(number: Number) -> Value:
            rival = _typed(number, self.dtype)
            return value < rival if self.is_max else value > rival

        if self.initial is not None:
            value = overrule(loses_to(self.initial), self.initial)
        if self.padding is not None:
            loses = loses_to(self.padding.number)
            value = overrule(self.padding.applies(outputs) & loses, self.padding.number)
        if self.empty is not None:
            value = overrule(self.empty.applies(outputs), self.empty.number)
        if self.y is not None:
            cursor.write(self.y, self.epilogue.apply(value, lambda v: cursor.read(v, self.dtype)))
        if self.indices is not None:
            place = reduce(lambda kept, lost: select(lost, -1, kept), overrules, state[1])
            cursor.write(self.indices, place)

    def after_scaling(self, terms: int) -> Result:
        """For planners: the same finalizer, for sums that were already divided by `terms`."""
        assert self.divisor is not None
        return self._replace(divisor=self.divisor._replace(constant=self.divisor.constant / terms))

    def within(self, dtype: DType) -> Result:
        """For planners: the same finalizer, with the nearest numbers that an integer type holds."""

        def nearest(number: Number) -> int:
            assert isinstance(number, float)
            whole = np.array(nearest_integer(number, dtype), dtype)
            return int(whole.astype(np.int64))  # which is how integers reach a kernel

        padding, empty = (
            old and old._replace(number=nearest(old.number)) for old in (self.padding, self.empty)
        )
        initial = None if self.initial is None else nearest(self.initial)
        return self._replace(initial=initial, padding=padding, empty=empty)


class NormGradient(NamedTuple):
    """dy / (divisor * y): the gradient of an L2 window at each tap, per unit of x."""

    dtype: DType
    dy: AnyView
    shares: AnyView
    divisor: Divisor | None

    def finalize(self, cursor: Cursor, outputs: Outputs, state: State) -> None:
        squares = state[0]
        if self.divisor is not None:
            squares *= self.divisor.at(outputs, squares.dtype)
        norm = intrinsic("sqrt", squares).cast(self.dtype)
        dy = cursor.read(self.dy, self.dtype)
        cursor.write(self.shares, select(norm.equals(0), 0, dy / norm))


class Gradient(NamedTuple):
    """dx: the state, perhaps times a constant or x."""

    dtype: DType
    dx: AnyView
    scale: Number | None = None
    x: AnyView | None = None

    def finalize(self, cursor: Cursor, outputs: Outputs, state: State) -> None:
        value = state[0]
        if self.scale is not None:
            value *= _typed(self.scale, value.dtype)
        value = value.cast(self.dtype)
        if self.x is not None:  # a NaN that no window read has no gradient
            value = select(value.equals(0), 0, value * cursor.read(self.x, self.dtype))
        cursor.write(self.dx, value)

    def after_scaling(self, terms: int) -> Gradient:
        """For planners: the same finalizer, for sums that were already divided by `terms`."""
        assert self.scale is not None
        return self._replace(scale=self.scale * terms)


Finalizer: TypeAlias = Result | NormGradient | Gradient


def _typed(number: Number, dtype: DType) -> Value:
    assert isinstance(number, Value)  # numbers reach a kernel at run time
    return number.cast(dtype)
