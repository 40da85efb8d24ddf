"""The passes of softmax and its gradient, for both engines.

The forward direction takes three: the maximum, the sum of the powers, and their scaling.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tilewright.kernels.passes import Cursor, Parameters, Planner
from tilewright.kernels.reducers import Dot, Extreme, Item, State, Sum, TwoSums
from tilewright.kernels.views import AnyView
from tilewright.language.maths import exp, exp_to_one, log1p
from tilewright.language.module import DType
from tilewright.language.values import Value, fma, select
from tilewright.operations.softmax import Softmax, SoftmaxBackward


class Powers(NamedTuple):
    """exp(x - largest) * 2 ** lift"""

    x: AnyView
    largest: AnyView
    dtype: DType

    @property
    def lift(self) -> int:
        """Enough that each power that gives a denormal probability is a normal number."""
        return int(np.finfo(self.dtype).nmant) + 2

    def distance(self, elements: Cursor, largest: Value) -> Value:
        return elements.read(self.x, self.dtype) - largest

    def at(self, elements: Cursor, largest: Value) -> Value:
        return exp_to_one(self.distance(elements, largest), self.lift)


class Largest(NamedTuple):
    """The maximum. It passes over NaN, which reaches every result through the sum."""

    powers: Powers
    reducer: Extreme

    def parameters(self, results: Cursor) -> Parameters:
        return []

    def item(self, elements: Cursor, parameters: Parameters) -> Item:
        return [elements.read(self.powers.x, self.powers.dtype)]

    def finish(self, state: State, results: Cursor, parameters: Parameters) -> None:
        results.write(self.powers.largest, state[0])


class InverseSum(NamedTuple):
    """One over the sum of the powers, which it keeps in the stash if there is one."""

    powers: Powers
    stash: AnyView | None
    factor: AnyView
    reducer: Sum

    def parameters(self, results: Cursor) -> Parameters:
        return [results.read(self.powers.largest)]

    def item(self, elements: Cursor, parameters: Parameters) -> Item:
        power = self.powers.at(elements, parameters[0])
        if self.stash is not None:
            elements.write(self.stash, power)
        return [power]

    def finish(self, state: State, results: Cursor, parameters: Parameters) -> None:
        results.write(self.factor, 1 / state[0])


class Probabilities(NamedTuple):
    """y = exp(x - largest) / sum"""

    sums: InverseSum
    y: AnyView

    def parameters(self, results: Cursor) -> Parameters:
        return [results.read(self.sums.factor), results.read(self.sums.powers.largest)]

    def apply(self, elements: Cursor, parameters: Parameters) -> None:
        (factor, largest), stash = parameters, self.sums.stash
        power = elements.read(stash) if stash else self.sums.powers.at(elements, largest)
        elements.write(self.y, power * factor)


class LogSum(NamedTuple):
    """The logarithm of the sum of the powers. The largest are counted, lest they swamp the rest."""

    powers: Powers
    log_sum: AnyView
    reducer: TwoSums

    def parameters(self, results: Cursor) -> Parameters:
        return [results.read(self.powers.largest)]

    def item(self, elements: Cursor, parameters: Parameters) -> Item:
        distance = self.powers.distance(elements, parameters[0])
        power, is_largest = exp_to_one(distance, self.powers.lift), distance.equals(0)
        return [select(is_largest, 0, power), select(is_largest, power, 0)]

    def finish(self, state: State, results: Cursor, parameters: Parameters) -> None:
        others, ties = (total * 2.0**-self.powers.lift for total in state)
        results.write(self.log_sum, log1p((others + (ties - 1)).cast(self.powers.dtype)))


class LogProbabilities(NamedTuple):
    """y = x - largest - log(sum)"""

    sums: LogSum
    y: AnyView

    def parameters(self, results: Cursor) -> Parameters:
        return [results.read(self.sums.powers.largest), results.read(self.sums.log_sum)]

    def apply(self, elements: Cursor, parameters: Parameters) -> None:
        largest, log_sum = parameters
        elements.write(self.y, self.sums.powers.distance(elements, largest) - log_sum)


class Level(NamedTuple):
    """The sum of dy * y or, for the logarithm, of dy."""

    factors: tuple[AnyView, ...]
    level: AnyView
    reducer: Sum | Dot

    def parameters(self, results: Cursor) -> Parameters:
        return []

    def item(self, elements: Cursor, parameters: Parameters) -> Item:
        return [elements.read(view, self.level.base.dtype) for view in self.factors]

    def finish(self, state: State, results: Cursor, parameters: Parameters) -> None:
        results.write(self.level, state[0])


class LogitsGradient(NamedTuple):
    """dx = y * (dy - level) or, for the logarithm, dy - exp(y) * level."""

    dy: AnyView
    y: AnyView
    dx: AnyView
    level: AnyView
    is_log: bool

    def parameters(self, results: Cursor) -> Parameters:
        return [results.read(self.level)]

    def apply(self, elements: Cursor, parameters: Parameters) -> None:
        (level,) = parameters
        dy, y = (elements.read(view, level.dtype) for view in (self.dy, self.y))
        elements.write(self.dx, fma(exp(y), -level, dy) if self.is_log else y * (dy - level))


def softmax(operation: Softmax, planner: Planner) -> None:
    dtype, wide = operation.compute_type, planner.float_type
    planner.follow(["x", "y"], dtype, rereads=True)
    powers, y = Powers(planner.elements("x"), planner.scratch(dtype), dtype), planner.elements("y")
    planner.reduce(Largest(powers, Extreme(dtype, propagates_nan=False)))
    if operation.log:
        planner.reduce(log := LogSum(powers, planner.scratch(dtype), TwoSums(wide)), TwoSums(dtype))
        planner.broadcast(LogProbabilities(log, y))
    else:
        sums = InverseSum(powers, planner.stash(dtype), planner.scratch(dtype), Sum(wide))
        planner.reduce(sums, Sum(dtype))
        planner.broadcast(Probabilities(sums, y))


def softmax_backward(operation: SoftmaxBackward, planner: Planner) -> None:
    dtype, reducer = operation.compute_type, Sum if operation.log else Dot
    planner.follow(["dy", "y", "dx"], dtype, rereads=True)
    (dy, y, dx), level = map(planner.elements, ("dy", "y", "dx")), planner.scratch(dtype)
    factors = (dy,) if operation.log else (dy, y)
    planner.reduce(Level(factors, level, reducer(planner.float_type)), reducer(dtype))
    planner.broadcast(LogitsGradient(dy, y, dx, level, operation.log))
