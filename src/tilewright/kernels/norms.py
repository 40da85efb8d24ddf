"""The passes of batch normalization and its gradient, for both engines.

With given statistics the forward direction takes one pass. With the batch's, each takes two.
"""

from __future__ import annotations

from typing import NamedTuple

from tilewright.kernels.epilogue import Epilogue
from tilewright.kernels.passes import AnyIota, Cursor, Parameters, Planner
from tilewright.kernels.reducers import Item, State, SumAndDot
from tilewright.kernels.statistics import add_moments
from tilewright.kernels.views import AnyView
from tilewright.language.maths import sqrt
from tilewright.language.module import F64, I64, DType
from tilewright.language.values import Number, Value, fma
from tilewright.operations.normalization import BatchNorm, BatchNormBackward, Norm
from tilewright.symbolic.sizes import real


class Affine(NamedTuple):
    """Each channel's y = (x - centre) * slope + offset, and the post-ops after it.

    Subtracting first keeps a large mean from swamping the rest.
    """

    x: AnyView
    mean: AnyView | None  # None stands for 0, which is then no statistic of x
    variance: AnyView
    scale: AnyView | None
    shift: AnyView | None
    epsilon: Number
    epilogue: Epilogue
    dtype: DType  # of the arithmetic on elements

    @classmethod
    def plan(cls, operation: Norm, planner: Planner, *statistics: AnyView) -> Affine:
        """`statistics` are the mean and the variance, unless those are the operation's inputs."""
        mean, variance = statistics or map(planner.results, ("mean", "variance"))
        scale, shift = (
            planner.results(name) if name in operation.inputs else None
            for name in ("scale", "shift")
        )
        x, epsilon, dtype = planner.elements("x"), operation.epsilon, operation.compute_type
        return cls(x, mean, variance, scale, shift, epsilon, planner.epilogue(), dtype)

    def inverse_deviation(self, results: Cursor) -> Value:
        return 1 / sqrt(results.read(self.variance, F64) + self.epsilon)

    def coefficients(self, results: Cursor) -> Parameters:
        """The centre, the slope and the offset."""
        dtype, slope = self.dtype, self.inverse_deviation(results)
        if self.scale is not None:
            slope *= results.read(self.scale, F64)
        offset = results.read(self.shift, F64) if self.shift else results.k.constant(0, F64)
        mean = results.read(self.mean, F64) if self.mean else results.k.constant(0, F64)
        centre = mean.cast(dtype)
        if self.mean and self.mean.base.dtype != dtype:  # put back what rounding the mean took away
            offset -= (mean - centre.cast(F64)) * slope
        return [centre, slope.cast(dtype), offset.cast(dtype)]

    def apply(self, elements: Cursor, coefficients: Parameters) -> tuple[Value, Value]:
        """x - centre, and y before the post-ops."""
        centre, slope, offset = coefficients
        distance = elements.read(self.x, self.dtype) - centre
        return distance, fma(distance, slope, offset)

    def gradient(self, dy: AnyView, elements: Cursor, coefficients: Parameters) -> Item:
        """The gradient for y before the post-ops, and x - centre."""
        distance, y = self.apply(elements, coefficients)
        return [self.epilogue.gradient(elements.read(dy, self.dtype), y, elements.read), distance]


class Copies(NamedTuple):
    """Where given statistics are returned. The task with a channel's first element writes them."""

    mean: AnyView
    variance: AnyView
    positions: AnyIota


class Normalize(NamedTuple):
    """The forward direction."""

    affine: Affine
    y: AnyView
    copies: Copies | None = None

    def parameters(self, results: Cursor) -> Parameters:
        if self.copies is not None:
            with results.k.when(results.first_position(self.copies.positions) < 1):
                results.write(self.copies.mean, results.read(self.affine.mean, F64))
                results.write(self.copies.variance, results.read(self.affine.variance, F64))
        return self.affine.coefficients(results)

    def apply(self, elements: Cursor, parameters: Parameters) -> None:
        _, y = self.affine.apply(elements, parameters)
        elements.write(self.y, self.affine.epilogue.apply(y, elements.read))


class GradientSums(NamedTuple):
    """dshift = sum(dy), and dscale = sum(dy * (x - mean)) / deviation."""

    affine: Affine
    dy: AnyView
    dscale: AnyView
    dshift: AnyView
    dx: AnyView | None = None  # written on the way, where the statistics are constants
    reducer: SumAndDot = SumAndDot(F64)

    def parameters(self, results: Cursor) -> Parameters:
        return self.affine.coefficients(results)

    def item(self, elements: Cursor, parameters: Parameters) -> Item:
        dy, distance = self.affine.gradient(self.dy, elements, parameters)
        if self.dx is not None:
            elements.write(self.dx, dy * parameters[1])
        return [dy, distance]

    def finish(self, state: State, results: Cursor, parameters: Parameters) -> None:
        results.write(self.dshift, state[0])
        results.write(self.dscale, state[1] * self.affine.inverse_deviation(results))


class DataGradient(NamedTuple):
    """dx. Where the statistics depend on x too, dy first loses its mean, and its trend along x."""

    sums: GradientSums
    dx: AnyView
    elements: Number | None  # in each channel, if the statistics are the batch's

    def parameters(self, results: Cursor) -> Parameters:
        affine, dtype = self.sums.affine, self.sums.affine.dtype
        if self.elements is None:
            return affine.coefficients(results)
        level = results.read(self.sums.dshift, F64) / self.elements
        level = level if affine.mean else results.k.constant(0, F64)
        trend = results.read(self.sums.dscale, F64) / self.elements
        trend *= affine.inverse_deviation(results)
        return [*affine.coefficients(results), level.cast(dtype), (-trend).cast(dtype)]

    def apply(self, elements: Cursor, parameters: Parameters) -> None:
        dy, distance = self.sums.affine.gradient(self.sums.dy, elements, parameters[:3])
        if self.elements is not None:
            level, trend = parameters[3:]
            dy = fma(distance, trend, dy - level)
        elements.write(self.dx, dy * parameters[1])


def batch_norm(operation: BatchNorm, planner: Planner) -> None:
    dtype = operation.compute_type
    planner.follow(["x", "y", *planner.operands], F64 if operation.training else dtype)
    y = planner.elements("y")
    used = planner.results("used_mean"), planner.results("used_variance")
    if operation.training:
        exact = planner.scratch(F64), planner.scratch(F64)
        add_moments(planner, 0, used, exact)
        normalize = Normalize(Affine.plan(operation, planner, *exact), y)
    else:
        copies = Copies(*used, planner.positions(I64))
        normalize = Normalize(Affine.plan(operation, planner), y, copies)
    planner.broadcast(normalize, costly=[dtype] * 3)


def batch_norm_backward(operation: BatchNormBackward, planner: Planner) -> None:
    planner.follow(["dy", "x", "dx", *planner.operands], F64)
    affine, dtype = Affine.plan(operation, planner), operation.compute_type
    dy, dx = planner.elements("dy"), planner.elements("dx")
    sums = GradientSums(affine, dy, planner.results("dscale"), planner.results("dshift"))
    is_one_pass = planner.is_sequential and not operation.training
    planner.reduce(sums._replace(dx=dx if is_one_pass else None), SumAndDot(dtype), [dtype] * 3)
    if operation.training:
        planner.broadcast(DataGradient(sums, dx, real(operation.count)), costly=[dtype] * 5)
    elif not is_one_pass:
        planner.broadcast(DataGradient(sums, dx, None), costly=[dtype] * 3)
