"""The passes of `reduce`, its gradient and `moments`, for both engines.

Sums of integers are exact. The CPU sums floats in float64, which costs less than the memory traffic
beside it, and so the error of a float32 result is that of rounding it once.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from tilewright.kernels.passes import AnyIota, Cursor, Parameters, Planner
from tilewright.kernels.reducers import ArgExtreme, Extreme, Item, State, Sum, SumAndDot, index_type
from tilewright.kernels.views import AnyView
from tilewright.language.maths import clamp
from tilewright.language.module import BOOL, BYTE, F32, F64, I32, I64, DType
from tilewright.language.quantizer import Quantizer
from tilewright.language.values import Number, Value, maximum, minimum, select
from tilewright.operations.elements import is_float, is_half, range_of
from tilewright.operations.reduction import EXTREMES, SUMS, Moments, Reduce, ReduceBackward
from tilewright.symbolic.sizes import greater, real

_FEW = 512  # elements, among which no outlier can do much harm as the pivot of float64 sums


class Reduced(NamedTuple):
    """y = (value + offset) * factor / divisor, where the value reduces the elements as stored.

    Scales are above zero, so quantised elements are in the order of their integers.
    """

    x: AnyView
    y: AnyView
    reducer: Sum | Extreme
    dtype: DType  # of the arithmetic on the value
    scaling: tuple[Number, Number] | None  # the offset and the factor
    divisor: Number | None

    def parameters(self, results: Cursor) -> Parameters:
        return []

    def item(self, elements: Cursor, parameters: Parameters) -> Item:
        return [elements.read(self.x).cast(self.reducer.dtype)]

    def finish(self, state: State, results: Cursor, parameters: Parameters) -> None:
        value = state[0].cast(self.dtype)
        if self.scaling is not None:
            value = (value + self.scaling[0]) * self.scaling[1]
        if self.divisor is not None:
            value /= results.k.real(self.divisor, value.dtype)
        results.write(self.y, value)


class FirstExtremum(NamedTuple):
    """The position of the first NaN, or else of the first extreme."""

    x: AnyView
    y: AnyView
    reducer: ArgExtreme
    positions: AnyIota

    def parameters(self, results: Cursor) -> Parameters:
        return []

    def item(self, elements: Cursor, parameters: Parameters) -> Item:
        value = elements.read(self.x).cast(self.reducer.dtype)
        return [value, elements.position(self.positions).cast(self.reducer.index_type)]

    def finish(self, state: State, results: Cursor, parameters: Parameters) -> None:
        all_tie = state[1].equals(self.reducer.no_index)  # with the identity, such as -inf
        results.write(self.y, select(all_tie, 0, state[1]))


class MeanAndVariance(NamedTuple):
    """Both moments in one pass, from the sums of the distances from a pivot and of their squares.

    Those cancel only if the pivot is an outlier, so it is the median of three scattered elements.
    """

    x: AnyView
    dtype: DType  # of the distances, and of their sums within a block
    samples: tuple[AnyView, ...]
    results: tuple[tuple[AnyView, AnyView], ...]  # each pair gets the mean and the variance
    elements: Number  # in each result
    divisor: Number
    reducer: SumAndDot = SumAndDot(F64)

    def parameters(self, results: Cursor) -> Parameters:
        pivot, *others = (results.read(sample, self.dtype) for sample in self.samples)
        if others:
            a, b = others
            pivot = clamp(pivot, minimum(a, b), maximum(a, b))
        return [as_pivot(pivot)]

    def item(self, elements: Cursor, parameters: Parameters) -> Item:
        return [elements.read(self.x, self.dtype) - parameters[0]]

    def finish(self, state: State, results: Cursor, parameters: Parameters) -> None:
        total, squares = state
        offset = total / self.elements
        variance = maximum(squares - total * offset, 0) / self.divisor
        for mean_view, variance_view in self.results:
            results.write(mean_view, parameters[0].cast(F64) + offset)
            results.write(variance_view, variance)


class SumGradient(NamedTuple):
    """dx = dy / divisor, for every element."""

    dy: AnyView
    dx: AnyView
    dtype: DType  # of the division
    divisor: Number

    def parameters(self, results: Cursor) -> Parameters:
        share = results.read(self.dy, self.dtype) / results.k.real(self.divisor, self.dtype)
        return [share.cast(self.dx.base.dtype)]

    def apply(self, elements: Cursor, parameters: Parameters) -> None:
        elements.write(self.dx, parameters[0])


class ExtremumGradient(NamedTuple):
    """dx = dy at the position of the first extreme, and 0 elsewhere."""

    dy: AnyView
    dx: AnyView
    winners: AnyView
    positions: AnyIota

    def parameters(self, results: Cursor) -> Parameters:
        return [results.read(self.dy, self.dx.base.dtype), results.read(self.winners)]

    def apply(self, elements: Cursor, parameters: Parameters) -> None:
        dy, winner = parameters
        has_won = elements.position(self.positions).cast(winner.dtype).equals(winner)
        elements.write(self.dx, select(has_won, dy, 0))


def reduce(operation: Reduce, planner: Planner) -> None:
    if operation.kind in SUMS:
        _add_reduced(operation, planner, Sum(_sum_type(planner)))
    elif operation.kind in EXTREMES:
        _add_reduced(operation, planner, Extreme(_compared_type(planner), operation.kind == "max"))
    else:
        search = _follow_positions(planner, ["x"], operation.kind == "argmax")
        x, positions = planner.elements("x"), planner.positions(search.index_type)
        planner.reduce(FirstExtremum(x, planner.results("y"), search, positions))


def reduce_backward(operation: ReduceBackward, planner: Planner) -> None:
    if operation.kind in SUMS:
        planner.follow(["dx"], operation.compute_type)
        dy, dx = planner.results("dy"), planner.elements("dx")
        divisor = real(operation.count if operation.kind == "mean" else 1)
        planner.broadcast(SumGradient(dy, dx, planner.float_type, divisor))
        return
    search = _follow_positions(planner, ["x", "dx"], operation.kind == "max")
    winners, positions = planner.scratch(search.index_type), planner.positions(search.index_type)
    planner.reduce(FirstExtremum(planner.elements("x"), winners, search, positions))
    dy, dx = planner.results("dy"), planner.elements("dx")
    planner.broadcast(ExtremumGradient(dy, dx, winners, positions))


def moments(operation: Moments, planner: Planner) -> None:
    planner.follow(["x"], F64)
    add_moments(planner, operation.ddof, (planner.results("mean"), planner.results("variance")))


def add_moments(planner: Planner, ddof: int, *results: tuple[AnyView, AnyView]) -> None:
    """Add the pass that writes the mean and the variance of x to each pair of views."""
    count, dtype = planner.count, squaring_type(planner)
    is_safe = count <= _FEW and dtype == F64
    places = [count // 2] if is_safe else [count * n // 7 for n in (1, 4, 6)]
    samples = tuple(planner.sample("x", place) for place in places)
    numbers = real(count), real(greater(count - ddof, 0))
    statistic = MeanAndVariance(planner.elements("x"), dtype, samples, results, *numbers)
    planner.reduce(statistic, SumAndDot(dtype))


def squaring_type(planner: Planner) -> DType:
    """The type in which to square the elements of x, and to sum a block of squares."""
    x = planner.specs["x"]
    is_plain_byte = x.dtype.itemsize == 1 and x.quantization is None  # its blocks are exact
    if is_plain_byte or is_half(x.dtype):
        return F32
    return planner.float_type if is_float(x.dtype) else F64


def as_pivot(element: Value) -> Value:
    """The element if it is finite, or else 0, so that an infinite mean does not become NaN."""
    return select(abs(element) < math.inf, element, 0)


def _add_reduced(operation: Reduce, planner: Planner, reducer: Sum | Extreme) -> None:
    """Scales are applied to the exact value, and equal ones cancel, so ties stay ties."""
    planner.follow(["x"], reducer.dtype)
    source, target = operation.inputs["x"], operation.outputs["y"]
    x, y, scaling = planner.elements("x"), planner.results("y"), None
    is_sum, quantization = isinstance(reducer, Sum), source.quantization
    is_copied = not is_sum and (source.dtype, quantization) == (target.dtype, target.quantization)
    dtype = reducer.dtype if is_copied or (is_sum and is_float(reducer.dtype)) else F64
    if is_copied:
        y = _requantized(y, None)
    elif quantization:
        (scale,), (zero_point,) = quantization.scales, quantization.zero_points
        if y.base.quantizer is not None and y.base.quantizer.scale == scale:
            scale, y = 1.0, _requantized(y, y.base.quantizer._replace(scale=None))
        scaling = real(-zero_point * (operation.count if is_sum else 1)), scale
    divisor = real(operation.count) if operation.kind == "mean" else None
    planner.reduce(Reduced(x, y, reducer, dtype, scaling, divisor))


def _sum_type(planner: Planner) -> DType:
    """For integers, the narrowest integer that their sum cannot overflow, or else float64."""
    dtype = planner.specs["x"].dtype
    if is_float(dtype):
        return planner.float_type
    bound = planner.operation.count << 8 * dtype.itemsize
    return next((total for total in (I32, I64) if bound <= range_of(total)[1]), F64)


def _compared_type(planner: Planner) -> DType:
    """A type that holds each element of x exactly, and that the engine can compare in."""
    dtype = planner.specs["x"].dtype
    if is_half(dtype):
        return F32
    return I32 if dtype.itemsize < planner.least_itemsize else BYTE if dtype == BOOL else dtype


def _follow_positions(planner: Planner, swept: list[str], is_max: bool) -> ArgExtreme:
    """Call `follow` for a search for the first extreme, and return that search's reducer."""
    types = _compared_type(planner), index_type(planner.operation.count)
    planner.follow(swept, max(types, key=lambda dtype: dtype.itemsize), in_c_order=True)
    return ArgExtreme(*types, is_max, in_order=planner.is_sequential)


def _requantized(view: AnyView, quantizer: Quantizer | None) -> AnyView:
    return view._replace(base=view.base.quantized(quantizer))
