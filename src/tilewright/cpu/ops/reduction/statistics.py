"""The arithmetic of `reduce`, its gradient and `moments`.

Sums of integers are exact. Others are kept in float64, which costs less than the memory
traffic beside it, and so the error of a float32 result is that of rounding it once.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.cpu.context import Answers, Context
from tilewright.cpu.ops.reduction.cursor import Cursor, Iota
from tilewright.cpu.ops.reduction.kernels import Values
from tilewright.cpu.ops.reduction.planner import Planner
from tilewright.kernels.views import View
from tilewright.language.module import BOOL, BYTE, F32, F64, I32, I64, DType
from tilewright.language.quantizer import Quantizer
from tilewright.language.values import Number, Value, fma, maximum, minimum, select
from tilewright.operations.elements import is_float, is_half
from tilewright.operations.reduction import (
    EXTREMES,
    SUMS,
    Moments,
    Reduce,
    ReduceBackward,
)

_FEW = 512  # elements, among which no outlier can do much harm as the pivot of float64 sums


def add_fields(a: Values, b: Values) -> Values:
    return [x + y for x, y in zip(a, b, strict=True)]


class Sum(NamedTuple):
    """y = (total + offset) * factor / divisor, of the elements as they are stored."""

    x: View
    y: View
    dtype: DType  # of the total
    scaling: tuple[Number, Number] | None  # the offset and the factor
    divisor: Number | None

    @classmethod
    def plan(cls, planner: Planner, operation: Reduce, dtype: DType) -> Sum:
        """Scales are applied to the exact total, and equal ones cancel, so ties stay ties."""
        x, y = planner.elements("x"), planner.results("y")
        divisor = float(operation.count) if operation.kind == "mean" else None
        scaling = None
        if quantization := operation.inputs["x"].quantization:
            (scale,), (zero_point,) = quantization.scales, quantization.zero_points
            if y.base.quantizer is not None and y.base.quantizer.scale == scale:
                scale, y = 1.0, _requantized(y, y.base.quantizer._replace(scale=None))
            scaling = float(-zero_point * operation.count), scale
        return cls(x, y, dtype, scaling, divisor)

    @property
    def empty(self) -> Sequence[tuple[float, DType]]:
        return [(0, self.dtype)]

    def parameters(self, results: Cursor) -> Values:
        return []

    def add(self, state: Values, elements: Cursor, parameters: Values) -> Values:
        return [state[0] + elements.read(self.x).cast(self.dtype)]

    def merge(self, a: Values, b: Values) -> Values:
        return add_fields(a, b)

    def finish(self, state: Values, results: Cursor, parameters: Values) -> None:
        total = state[0].cast(F64)
        if self.scaling is not None:
            total = (total + self.scaling[0]) * self.scaling[1]
        results.write(self.y, total if self.divisor is None else total / self.divisor)


class Extreme(NamedTuple):
    """The least or the greatest element, or NaN if there is one."""

    x: View
    y: View
    is_max: bool

    @property
    def empty(self) -> Sequence[tuple[float, DType]]:
        return [_worst(self.x, self.is_max)]

    def parameters(self, results: Cursor) -> Values:
        return []

    def add(self, state: Values, elements: Cursor, parameters: Values) -> Values:
        return self.merge(state, [_compared(elements, self.x)])

    def merge(self, a: Values, b: Values) -> Values:
        best = maximum(a[0], b[0]) if self.is_max else minimum(a[0], b[0])
        return [select(b[0].differs(b[0]), b[0], best)]

    def finish(self, state: Values, results: Cursor, parameters: Values) -> None:
        is_quantized = self.y.base.quantizer is not None
        results.write(self.y, self.x.base.decode(state[0], F64) if is_quantized else state[0])


class FirstExtreme(NamedTuple):
    """The position of the first NaN, or else of the first extreme.

    The empty state has position 0. It only wins where all elements tie with it, and then is right.
    """

    x: View
    y: View
    is_max: bool
    positions: Iota

    @property
    def empty(self) -> Sequence[tuple[float, DType]]:
        return [_worst(self.x, self.is_max), (0, self.positions.dtype)]

    def parameters(self, results: Cursor) -> Values:
        return []

    def add(self, state: Values, elements: Cursor, parameters: Values) -> Values:
        new = [_compared(elements, self.x), elements.position(self.positions)]
        return _chosen(self._beats(new[0], state[0]), new, state)

    def merge(self, a: Values, b: Values) -> Values:
        wins = self._beats(b[0], a[0]) | (~self._beats(a[0], b[0]) & (b[1] < a[1]))
        return _chosen(wins, b, a)

    def finish(self, state: Values, results: Cursor, parameters: Values) -> None:
        results.write(self.y, state[1])

    def _beats(self, new: Value, old: Value) -> Value:
        return ~(new <= old if self.is_max else new >= old) & old.equals(old)


class MeanAndVariance(NamedTuple):
    """Sums of the distances from a pivot, and of their squares.

    They cancel only if the pivot is an outlier, so it is the median of three scattered elements.
    """

    x: View
    dtype: DType  # of the distances, and of their sums within a block
    samples: tuple[View, ...]
    results: tuple[tuple[View, View], ...]  # each pair gets the mean and the variance
    elements: Number
    divisor: Number

    @classmethod
    def plan(cls, planner: Planner, ddof: int, *results: tuple[View, View]) -> MeanAndVariance:
        count, x = planner.operation.count, planner.operation.inputs["x"]
        is_plain_byte = x.dtype.itemsize == 1 and x.quantization is None  # its blocks are exact
        dtype = F32 if is_plain_byte or is_half(x.dtype) else F64
        planner.sum_blocks_in(dtype)
        is_safe = count <= _FEW and dtype == F64
        places = [count // 2] if is_safe else [count * n // 7 for n in (1, 4, 6)]
        samples = tuple(planner.sample("x", place) for place in places)
        divisor = float(max(count - ddof, 0))
        return cls(planner.elements("x"), dtype, samples, results, float(count), divisor)

    @property
    def empty(self) -> Sequence[tuple[float, DType]]:
        return [(0, F64), (0, F64)]

    def parameters(self, results: Cursor) -> Values:
        pivot, *others = (results.read(sample, self.dtype) for sample in self.samples)
        if others:
            a, b = others
            pivot = minimum(maximum(pivot, minimum(a, b)), maximum(a, b))
        return [select(abs(pivot) < math.inf, pivot, 0)]

    def add(self, state: Values, elements: Cursor, parameters: Values) -> Values:
        distance = elements.read(self.x, self.dtype) - parameters[0]
        return [state[0] + distance, fma(distance, distance, state[1])]

    def merge(self, a: Values, b: Values) -> Values:
        return add_fields(a, b)

    def finish(self, state: Values, results: Cursor, parameters: Values) -> None:
        total, squares = state
        offset = total / self.elements
        variance = maximum(squares - total * offset, 0) / self.divisor
        for mean_view, variance_view in self.results:
            results.write(mean_view, parameters[0].cast(F64) + offset)
            results.write(variance_view, variance)


class SumGradient(NamedTuple):
    dy: View
    dx: View
    divisor: Number

    def parameters(self, results: Cursor) -> Values:
        return [(results.read(self.dy, F64) / self.divisor).cast(self.dx.base.dtype)]

    def apply(self, elements: Cursor, parameters: Values) -> None:
        elements.write(self.dx, parameters[0])


class ExtremeGradient(NamedTuple):
    dy: View
    dx: View
    winners: View
    positions: Iota

    def parameters(self, results: Cursor) -> Values:
        return [results.read(self.dy, self.dx.base.dtype), results.read(self.winners)]

    def apply(self, elements: Cursor, parameters: Values) -> None:
        dy, winner = parameters
        has_won = elements.position(self.positions).equals(winner)
        elements.write(self.dx, select(has_won, dy, 0))


def reduce(operation: Reduce, context: Context) -> Answers:
    kind, dtype = operation.kind, operation.inputs["x"].dtype
    if kind in SUMS:
        total_type = _total_type(dtype, operation.count)
        planner = Planner(operation, context, ["x"], total_type)
        yield planner.propose(Sum.plan(planner, operation, total_type))
    elif kind in EXTREMES:
        planner = Planner(operation, context, ["x"], _compared_type(dtype))
        x, y = planner.elements("x"), planner.results("y")
        source, target = operation.inputs["x"], operation.outputs["y"]
        if (source.dtype, source.quantization) == (target.dtype, target.quantization):
            y = _requantized(y, None)  # the element is copied as it is
        yield planner.propose(Extreme(x, y, kind == "max"))
    else:
        planner = _position_planner(operation, context, ["x"])
        yield planner.propose(_first_extreme(planner, planner.results("y"), kind == "argmax"))


def reduce_backward(operation: ReduceBackward, context: Context) -> Answers:
    if operation.kind in SUMS:
        planner = Planner(operation, context, ["dx"], operation.compute_type)
        divisor = float(operation.count if operation.kind == "mean" else 1)
        share = SumGradient(planner.results("dy"), planner.elements("dx"), divisor)
        yield planner.propose(None, share)
        return
    planner = _position_planner(operation, context, ["x", "dx"])
    winners = planner.scratch(_position_type(operation.count))
    search = _first_extreme(planner, winners, operation.kind == "max")
    dy, dx = planner.results("dy"), planner.elements("dx")
    yield planner.propose(search, ExtremeGradient(dy, dx, winners, search.positions))


def moments(operation: Moments, context: Context) -> Answers:
    planner = Planner(operation, context, ["x"], F64)
    results = planner.results("mean"), planner.results("variance")
    yield planner.propose(MeanAndVariance.plan(planner, operation.ddof, results))


def _total_type(dtype: DType, count: int) -> DType:
    """The narrowest integer that no sum of so many elements overflows, or else float64."""
    if is_float(dtype):
        return F64
    bound = count << 8 * dtype.itemsize
    return next((total for total in (I32, I64) if bound <= np.iinfo(total).max), F64)


def _compared_type(dtype: DType) -> DType:
    return F32 if is_half(dtype) else BYTE if dtype == BOOL else dtype


def _compared(elements: Cursor, x: View) -> Value:
    """Scales are above zero, so quantised elements are in the order of their integers."""
    return elements.read(x).cast(_compared_type(x.base.dtype))


def _requantized(view: View, quantizer: Quantizer | None) -> View:
    return view._replace(base=view.base.quantized(quantizer))


def _position_type(count: int) -> DType:
    return I32 if count < 1 << 31 else I64


def _position_planner(
    operation: Reduce | ReduceBackward, context: Context, swept: Sequence[str]
) -> Planner:
    types = _compared_type(operation.inputs["x"].dtype), _position_type(operation.count)
    widest = max(types, key=lambda dtype: dtype.itemsize)
    return Planner(operation, context, swept, widest, in_c_order=True)


def _first_extreme(planner: Planner, y: View, is_max: bool) -> FirstExtreme:
    positions = planner.positions(_position_type(planner.operation.count))
    return FirstExtreme(planner.elements("x"), y, is_max, positions)


def _worst(x: View, is_max: bool) -> tuple[float, DType]:
    dtype = _compared_type(x.base.dtype)
    if dtype.kind == "f":
        return -math.inf if is_max else math.inf, dtype
    return np.iinfo(dtype).min if is_max else np.iinfo(dtype).max, dtype


def _chosen(condition: Value, yes: Values, no: Values) -> Values:
    return [select(condition, a, b) for a, b in zip(yes, no, strict=True)]
