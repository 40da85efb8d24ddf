"""Reducers: how many values become one, in reductions and windows on either engine.

A reducer works on plain values, and knows nothing of where they come from. Its state is a vector
for each field, and so is each item that it takes in. Lanes never mix. Reducers are named tuples of
types and flags, so a kernel that takes one as an argument has it compiled in.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np

from tilewright.language.kernel import Kernel, Variable
from tilewright.language.module import I32, I64, DType
from tilewright.language.values import Value, fma, maximum, minimum, select
from tilewright.operations.elements import is_float, range_of

State: TypeAlias = Sequence[Value]
Item: TypeAlias = Sequence[Value]
Identity: TypeAlias = Sequence[tuple[float, DType]]


class Reducer(Protocol):
    @property
    def identity(self) -> Identity:
        """The number and the type of each field in the state of no items."""

    def add(self, state: State, item: Item) -> State:
        """The state after one more item."""

    def merge(self, a: State, b: State) -> State:
        """The state of two sets of items together."""


class Sum(NamedTuple):
    dtype: DType

    @property
    def identity(self) -> Identity:
        return [(0, self.dtype)]

    def add(self, state: State, item: Item) -> State:
        return _add_fields(state, item)

    def merge(self, a: State, b: State) -> State:
        return _add_fields(a, b)


class TwoSums(Sum):
    """The sums of a and of b, for items (a, b)."""

    @property
    def identity(self) -> Identity:
        return [(0, self.dtype)] * 2


class Dot(NamedTuple):
    """The sum of the products of pairs. An item of one value is squared, as for an L2 norm."""

    dtype: DType
    fuses: bool = True  # if not, each product is rounded before it is added

    @property
    def identity(self) -> Identity:
        return [(0, self.dtype)]

    def add(self, state: State, item: Item) -> State:
        a, b = item[0], item[-1]
        return [fma(a, b, state[0]) if self.fuses else state[0] + a * b]

    def merge(self, a: State, b: State) -> State:
        return _add_fields(a, b)


class ScaledSum(NamedTuple):
    """The sum of items over a power of two, so that the mean of huge values does not overflow."""

    dtype: DType
    terms: int  # the power of two: the most items that it is safe for

    @property
    def identity(self) -> Identity:
        return [(0, self.dtype)]

    def add(self, state: State, item: Item) -> State:
        return [fma(item[0], 1 / self.terms, state[0])]

    def merge(self, a: State, b: State) -> State:
        return _add_fields(a, b)


class SumAndDot(NamedTuple):
    """The sums of a and of a * b, for items (a, b). Items of one value give its two moments."""

    dtype: DType

    @property
    def identity(self) -> Identity:
        return [(0, self.dtype), (0, self.dtype)]

    def add(self, state: State, item: Item) -> State:
        return [state[0] + item[0], fma(item[0], item[-1], state[1])]

    def merge(self, a: State, b: State) -> State:
        return _add_fields(a, b)


class Extreme(NamedTuple):
    """The maximum or the minimum."""

    dtype: DType
    is_max: bool = True
    propagates_nan: bool = True  # if not, items that are NaN are passed over

    @property
    def identity(self) -> Identity:
        return [(range_of(self.dtype)[not self.is_max], self.dtype)]

    def add(self, state: State, item: Item) -> State:
        return self.merge(state, item)

    def merge(self, a: State, b: State) -> State:
        # These keep a NaN in a, and pass over one in b.
        best = maximum(a[0], b[0]) if self.is_max else minimum(a[0], b[0])
        if not (self.propagates_nan and is_float(self.dtype)):
            return [best]
        # A word of ones is a NaN, and setting bits costs less than a blend.
        bits = best.bitcast(np.dtype(f"i{self.dtype.itemsize}"))
        return [select(b[0].differs(b[0]), -1, bits).bitcast(self.dtype)]


class ArgExtreme(NamedTuple):
    """The maximum or the minimum of items (value, index), and the least index that has it.

    `in_order` promises that `add` gets each lane's indices in rising order, and saves comparing
    them. Then an item that only ties with the identity, such as -inf, leaves `no_index` in place.
    """

    dtype: DType
    index_type: DType
    is_max: bool = True
    propagates_nan: bool = True  # if so, NaN beats every number; if not, it never wins
    in_order: bool = True

    @property
    def no_index(self) -> int:
        """The index in the state of no items, which loses every tie."""
        return int(np.iinfo(self.index_type).max)

    @property
    def identity(self) -> Identity:
        return [*Extreme(self.dtype, self.is_max).identity, (self.no_index, self.index_type)]

    def add(self, state: State, item: Item) -> State:
        if self.in_order:
            return _select_fields(self._beats(item[0], state[0]), item, state)
        if self.propagates_nan:
            return self.merge(state, item)
        return _select_fields(item[0].equals(item[0]), self.merge(state, item), state)

    def merge(self, a: State, b: State) -> State:
        wins = self._beats(b[0], a[0]) | (~self._beats(a[0], b[0]) & (b[1] < a[1]))
        return _select_fields(wins, b, a)

    def _beats(self, new: Value, old: Value) -> Value:
        if self.propagates_nan:
            return ~(new <= old if self.is_max else new >= old) & old.equals(old)
        return new > old if self.is_max else new < old


class Accumulator:
    """A state that is carried through loops."""

    def __init__(self, first: State) -> None:
        self._variables = [Variable(value) for value in first]

    @property
    def state(self) -> State:
        return [variable.value for variable in self._variables]

    def update(self, step: Callable[..., State], *arguments: object) -> None:
        """Replace the state by `step(state, *arguments)`."""
        for variable, value in zip(self._variables, step(self.state, *arguments), strict=True):
            variable.value = value


def merge_lanes(state: State, merge: Callable[[State, State], State], lanes: int = 1) -> State:
    """The state with its lanes merged, half against half, until so many are left."""
    while (half := state[0].lanes // 2) >= lanes:
        low, high = ([field.shuffle(range(i, i + half)) for field in state] for i in (0, half))
        state = merge(low, high)
    return state


def initial_state(k: Kernel, reducer: Reducer, lanes: int) -> State:
    """The reducer's identity, as vectors."""
    return [k.constant(number, dtype, lanes) for number, dtype in reducer.identity]


def index_type(count: int) -> DType:
    """The narrowest type for the indices of `count` items, which leaves `no_index` free."""
    return I32 if count < 1 << 31 else I64


def _add_fields(a: State, b: State) -> State:
    return [x + y for x, y in zip(a, b, strict=True)]


def _select_fields(condition: Value, yes: State, no: State) -> State:
    return [select(condition, a, b) for a, b in zip(yes, no, strict=True)]
