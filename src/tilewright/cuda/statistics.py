"""Sums, extremes and moments along any axes, and the gradients of the first two."""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

from tilewright.cuda.epilogue import Destination
from tilewright.cuda.offers import Context, Offer, arithmetic_type, bound_by_memory
from tilewright.cuda.program import NARROW_REACH, Program
from tilewright.cuda.reduction import Share, add_reduction
from tilewright.cuda.sweeps import add_sweep
from tilewright.cuda.views import Cursor, Iota, View
from tilewright.kernels import reducers
from tilewright.kernels.reducers import ArgExtreme, Reducer, Sum
from tilewright.kernels.states import State
from tilewright.language.module import F32, F64, I32, I64, DType
from tilewright.language.values import Number, Value, fma, maximum, minimum, select
from tilewright.operations.elements import is_float
from tilewright.operations.reduction import (
    POSITIONS,
    SUMS,
    Moments,
    Reduce,
    ReduceBackward,
    Reduction,
)
from tilewright.operations.specs import TensorSpec, dense_strides


class Total(NamedTuple):
    x: View
    y: Destination
    dtype: DType
    divisor: Number | None = None

    @property
    def reducer(self) -> Reducer:
        return Sum(self.dtype)

    def accumulate(self, share: Share) -> State:
        return share.accumulate(self.reducer, lambda cursor: [self.x.read(cursor, self.dtype)])

    def finish(self, cursor: Cursor, state: State) -> None:
        self.y.write(cursor, _divided(state[0], self.divisor))


class Extreme(NamedTuple):
    """The first extreme or, with `positions`, where it is. NaN beats every number."""

    x: View
    y: View
    is_max: bool
    dtype: DType
    positions: Iota | None
    position_type: DType

    @property
    def reducer(self) -> Reducer:
        if self.positions is None:
            return reducers.Extreme(self.dtype, self.is_max)
        return ArgExtreme(self.dtype, self.position_type, self.is_max, in_order=False)

    def accumulate(self, share: Share) -> State:
        def element(cursor: Cursor) -> State:
            place = (
                [self.positions.value(cursor).cast(self.position_type)] if self.positions else []
            )
            return [self.x.read(cursor, self.dtype), *place]

        return share.accumulate(self.reducer, element)

    def finish(self, cursor: Cursor, state: State) -> None:
        self.y.write(cursor, state[-1])


class MeanAndVariance(NamedTuple):
    """The mean and the variance, in one pass.

    A thread sums distances from its own first element, and their squares, which is exact enough
    in the type of the data. It restates them in float64 as distances from the first of all.
    """

    x: View
    mean: View
    variance: View
    dtype: DType
    total: Number  # how many elements there are
    divisor: Number

    @property
    def reducer(self) -> Reducer:
        return reducers.SumAndDot(F64)

    def accumulate(self, share: Share) -> State:
        k, run = share.home.k, share.lanes // share.home.lanes
        pivot = self._pivot(share.cursor(minimum(share.first, share.space.size - run)))

        def terms(cursor: Cursor) -> State:
            distance = self.x.read(cursor, self.dtype) - pivot
            return [distance]

        sums = share.accumulate(reducers.SumAndDot(self.dtype), terms)
        plain, squared = (part.cast(F64) for part in sums)
        count = share.accumulate(Sum(I32), lambda _: [k.constant(1, I32)])[0].cast(F64)
        gap = pivot.cast(F64) - self._pivot(share.home).cast(F64)
        moved = fma(gap, count, plain)
        return [moved, fma(gap, plain + moved, squared)]

    def finish(self, cursor: Cursor, state: State) -> None:
        plain, squared = state
        gap = plain / self.total
        self.mean.write(cursor, self._pivot(cursor).cast(F64) + gap)
        self.variance.write(cursor, maximum(fma(-gap, plain, squared), 0) / self.divisor)

    def _pivot(self, cursor: Cursor) -> Value:
        element = self.x.read(cursor, self.dtype)
        return select(abs(element) < math.inf, element, 0)


class Distribute(NamedTuple):
    """dy for every element, or only for those whose position is that of a winner."""

    dy: View
    dx: View
    dtype: DType
    divisor: Number | None = None
    winners: tuple[View, Iota] | None = None

    def compute(self, cursor: Cursor) -> None:
        share = _divided(self.dy.read(cursor, self.dtype), self.divisor)
        if self.winners is not None:
            firsts, positions = self.winners
            own = positions.value(cursor)
            share = select(firsts.read(cursor, own.dtype).equals(own), share, 0)
        self.dx.write(cursor, share)


def propose(operation: Reduce | ReduceBackward | Moments, context: Context) -> list[Offer]:
    return bound_by_memory("fold", operation, context, partial(_lay_out, operation))


def _lay_out(operation: Reduce | ReduceBackward | Moments, program: Program) -> None:
    shape, dtype = operation.x_shape, arithmetic_type(operation)

    def reduced(name: str) -> View:
        return along_x(operation, program.view(name))

    if isinstance(operation, Moments):
        add_moments(program, operation, reduced("mean"), reduced("variance"), operation.ddof)
        return
    divisor = float(operation.count) if operation.kind == "mean" else None
    if isinstance(operation, ReduceBackward):
        winners = None
        if operation.kind not in SUMS:
            order = program.specs["x"].order
            spec = TensorSpec(operation._reduced_shape(True), position_type(operation.count), order)
            winners = program.scratch(spec), _positions(operation)
            _add_extreme(program, operation, operation.kind, *winners)
        dx = program.view("dx")
        add_sweep(program, Distribute(reduced("dy"), dx, dtype, divisor, winners), shape, dx)
    elif operation.kind in SUMS:
        x = program.view("x")
        add_reduction(
            program, Total(x, Destination(reduced("y")), dtype, divisor), shape, operation.axes, x
        )
    else:
        positions = _positions(operation) if operation.kind in POSITIONS else None
        _add_extreme(program, operation, operation.kind, reduced("y"), positions)


def add_moments(
    program: Program, operation: Reduction, mean: View, variance: View, ddof: int = 0
) -> None:
    x, count = program.view("x"), operation.count
    numbers = float(count), float(max(count - ddof, 0))
    reducer = MeanAndVariance(x, mean, variance, arithmetic_type(operation), *numbers)
    add_reduction(program, reducer, operation.x_shape, operation.axes, x)


def _add_extreme(
    program: Program, operation: Reduction, kind: str, y: View, positions: Iota | None
) -> None:
    x, dtype = program.view("x"), compared_type(program.specs["x"])
    reducer = Extreme(x, y, kind.endswith("max"), dtype, positions, position_type(operation.count))
    add_reduction(program, reducer, operation.x_shape, operation.axes, x)


def along_x(operation: Reduction, view: View) -> View:
    """A result, with or without the reduced axes, along all the axes of x."""
    rank, kept = len(operation.x_shape), operation.kept
    if len(view.strides) == rank:
        return view
    return view.along([kept.index(axis) if axis in kept else None for axis in range(rank)])


def _positions(operation: Reduction) -> Iota:
    """Numbers the elements of each result in row-major order."""
    sizes = [n if axis in operation.axes else 1 for axis, n in enumerate(operation.x_shape)]
    strides = dense_strides(sizes, range(len(sizes)))
    return Iota(tuple(s * (n > 1) for s, n in zip(strides, sizes, strict=True)), is_scalar=False)


def compared_type(spec: TensorSpec) -> DType:
    """A type of whole registers that holds each element exactly."""
    if spec.quantization:
        return F64
    if spec.dtype.itemsize >= I32.itemsize:
        return spec.dtype
    return F32 if is_float(spec.dtype) else I32


def position_type(count: int) -> DType:
    return I32 if count < NARROW_REACH else I64


def _divided(value: Value, divisor: Number | None) -> Value:
    return value / divisor.cast(value.dtype) if isinstance(divisor, Value) else value
