"""Pooling and its gradient. A problem's axes are (N, C, *space), and for a fold, the taps too."""

from __future__ import annotations

from math import prod
from typing import Any

from tilewright.cuda.divisors import Divisor
from tilewright.cuda.epilogue import Destination
from tilewright.cuda.nest import strides_of
from tilewright.cuda.offers import Context, Offer, arithmetic_type, bound_by_memory
from tilewright.cuda.pooling.kernels import Fold, Gather, Plane
from tilewright.cuda.program import Program
from tilewright.cuda.reduction import add_reduction
from tilewright.cuda.sweeps import add_sweep
from tilewright.cuda.views import Iota, View
from tilewright.kernels.finalizers import Finalizer, Gradient, NormGradient, Result
from tilewright.kernels.pooling import Rules, may_overflow, windows_of
from tilewright.kernels.reducers import (
    ArgExtreme,
    Dot,
    Extreme,
    Reducer,
    ScaledSum,
    Sum,
    index_type,
)
from tilewright.kernels.windows import Windows
from tilewright.language.arguments import Fixed, known
from tilewright.language.module import I32, DType
from tilewright.language.values import power_of_two
from tilewright.operations.pooling import Pool, Pooling
from tilewright.operations.pooling.geometry import Axis, PoolGeometry
from tilewright.operations.specs import TensorSpec, dense_strides


def propose(operation: Pooling, context: Context) -> list[Offer]:
    def lay_out(program: Program) -> None:
        planner = _Planner(operation, program)
        planner.forward() if isinstance(operation, Pool) else planner.backward()

    return bound_by_memory("windows", operation, context, lay_out)


class _Planner:
    def __init__(self, operation: Pooling, program: Program) -> None:
        self.operation, self.program, self.geometry = operation, program, operation.geometry
        self.layout, self.dtype = operation.geometry.layout, arithmetic_type(operation)
        axes = self.geometry.axes
        self.rank, self.index_type = len(axes), index_type(prod(axis.size for axis in axes))
        windows = [_windows(axis, self.geometry) for axis in axes]
        self.rules = Rules(self.geometry, axes, windows)
        program.reaches(prod(axis.taps for axis in axes), *map(_reach, axes))

    def forward(self) -> None:
        program, stored = self.program, self.program.specs["x"].dtype
        y = Destination.of(program, self.operation).changed(self._with_taps)
        indices = self._with_taps(program.view("indices")) if "indices" in program.specs else None
        result = self.rules.result(self.dtype, y.view, indices)._replace(epilogue=y.epilogue)
        if "x" in self.operation._exact:  # integers are compared as they are, in whole registers
            dtype = stored if stored.itemsize >= I32.itemsize else I32
            result = result.within(stored)._replace(dtype=dtype)
        self._fold(result, finds_argmax=indices is not None)

    def backward(self) -> None:
        program, geometry, dtype = self.program, self.geometry, self.dtype
        dy, dx = program.view("dy"), program.view("dx").along(self.layout.axes)
        shares, argmax, divisor, gradient = dy, None, self.rules.divisor(), Gradient(dtype, dx)
        if "indices" in program.specs:
            argmax = program.view("indices")
        elif geometry.is_extreme:
            argmax = self._like_dy(self.index_type)
            self._fold(self.rules.result(dtype, None, self._with_taps(argmax)), finds_argmax=True)
        elif geometry.kind == "l2":
            shares = self._like_dy(dtype)
            self._fold(NormGradient(dtype, self._with_taps(dy), self._with_taps(shares), divisor))
            divisor, gradient = None, gradient._replace(x=program.view("x").along(self.layout.axes))
        shares, argmax = (
            self._by_plane(shares, self.rank),
            argmax and self._by_plane(argmax, self.rank),
        )
        body = Gather(shares, self._plane(2 + self.rank), argmax, divisor, gradient)
        add_sweep(program, body, self.layout.logical(geometry.x_shape, 1), dx)

    def _reducer(self, dtype: DType, finds_argmax: bool) -> Reducer:
        if not self.geometry.is_extreme:
            return Dot(dtype, fuses=False) if self.geometry.kind == "l2" else Sum(dtype)
        if finds_argmax:
            return ArgExtreme(dtype, self.index_type, self.geometry.is_max, in_order=False)
        return Extreme(dtype, self.geometry.is_max)

    def _fold(self, finalizer: Finalizer, finds_argmax: bool = False) -> None:
        program, axes, rank = self.program, self.geometry.axes, 2 + 2 * self.rank
        taps, x = range(2 + self.rank, rank), self._by_plane(program.view("x"), 2 * self.rank)
        iotas = tuple(Iota.coordinate(axis, rank) for axis in taps)
        reducer = self._reducer(finalizer.dtype, finds_argmax)
        if may_overflow(self.operation, finalizer.dtype):
            assert isinstance(finalizer, Result)
            terms = Fixed(power_of_two(prod(axis.taps for axis in axes)))
            reducer, finalizer = ScaledSum(finalizer.dtype, terms), finalizer.after_scaling(terms)
        fold = Fold(x, self._plane(rank), iotas, reducer, self.geometry.nan == "skip", finalizer)
        shape = (*self.layout.logical(self.geometry.y_shape, 1), *(axis.taps for axis in axes))
        batch, channel, *space = strides_of(program.view("x").along(self.layout.axes))
        slid = [step * max(1, a.size // a.outputs) for step, a in zip(space, axes, strict=True)]
        add_reduction(
            program,
            fold,
            shape,
            taps,
            x,
            paces=[batch, channel, *slid, *space],
            is_window=all(axis.outputs > 1 or axis.taps == 1 for axis in axes),
            is_serial=self.operation.rounding == "armnn",  # whose order decides near ties
        )

    def _plane(self, rank: int) -> Plane:
        """The spatial axes within a problem of so many."""
        positions = tuple(Iota.coordinate(2 + axis, rank) for axis in range(self.rank))
        pitches = dense_strides([axis.size for axis in self.geometry.axes], range(self.rank))
        return Plane(tuple(self.rules.windows), positions, pitches)

    def _like_dy(self, dtype: DType) -> View:
        order = self.program.specs["x"].order
        return self.program.scratch(TensorSpec(self.geometry.y_shape, dtype, order))

    def _with_taps(self, result: View) -> View:
        return result.along([*self.layout.axes, *[None] * self.rank])

    def _by_plane(self, view: View, other_axes: int) -> View:
        """The view with its spatial axes as inner ones."""
        batch, channel, *space = self.layout.axes
        outer = view.along([batch, channel, *[None] * other_axes])
        return outer._replace(inner=view.along(space).strides)


def _windows(axis: Axis, geometry: PoolGeometry) -> Windows:
    """The windows of an axis, with a multiplier for each run-time number that they divide by."""
    windows = windows_of(axis, geometry.padding_mode, geometry.is_extreme)
    names = ("size", "outputs") if axis.is_adaptive else ("stride", "dilation")
    numbers = {name: getattr(windows, name) for name in names}
    divisors: dict[str, Any] = {name: Divisor(n) for name, n in numbers.items() if type(n) is int}
    if (margins := windows.margins) and windows.is_periodic:
        repeats = margins.repeats._replace(period=Divisor(known(margins.repeats.period)))
        divisors["margins"] = margins._replace(repeats=repeats)
    return windows._replace(**divisors)


def _reach(axis: Axis) -> int:
    """A bound on the integers that the arithmetic on an axis meets."""
    if axis.is_adaptive:
        return (axis.size + 1) * (axis.outputs + 1)
    slid = (axis.outputs + 1) * axis.stride + 2 * axis.span + axis.dilation
    return slid + 3 * axis.size + 2 * abs(axis.before) + max(axis.counted)
