"""The arithmetic of batch normalization and its gradient.

With given statistics each takes one sweep. With the batch's they take two, and the second comes
from the caches as far as a channel's data fits there.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.cpu.context import Answers, Context
from tilewright.cpu.ops.reduction.cursor import Cursor, Iota
from tilewright.cpu.ops.reduction.kernels import Values
from tilewright.cpu.ops.reduction.planner import Planner
from tilewright.cpu.ops.reduction.statistics import MeanAndVariance, add_fields
from tilewright.kernels.epilogue import Epilogue, operand_strides
from tilewright.kernels.views import View
from tilewright.language.maths import sqrt
from tilewright.language.module import F64, I64, DType
from tilewright.language.values import Number, Value, fma
from tilewright.operations.normalization import BatchNorm, BatchNormBackward, Normalization


class Affine(NamedTuple):
    """Each channel's y = (x - centre) * slope + offset, and the post-ops after it.

    Subtracting first keeps a large mean from swamping the rest.
    """

    x: View
    mean: View
    variance: View
    scale: View | None
    shift: View | None
    epsilon: Number
    epilogue: Epilogue
    dtype: DType  # of the arithmetic on elements

    @classmethod
    def plan(cls, planner: Planner, operation: Normalization, mean: View, variance: View) -> Affine:
        scale, shift = planner.optional("scale"), planner.optional("shift")
        x, epilogue = planner.elements("x"), planner.epilogue()
        return cls(
            x, mean, variance, scale, shift, operation.epsilon, epilogue, operation.compute_type
        )

    def inverse_deviation(self, results: Cursor) -> Value:
        return 1 / sqrt(results.read(self.variance, F64) + self.epsilon)

    def coefficients(self, results: Cursor) -> Values:
        """The centre, the slope and the offset."""
        dtype, slope = self.dtype, self.inverse_deviation(results)
        if self.scale is not None:
            slope *= results.read(self.scale, F64)
        offset = results.read(self.shift, F64) if self.shift else results.k.constant(0, F64)
        mean = results.read(self.mean, F64)
        centre = mean.cast(dtype)
        if self.mean.base.dtype != dtype:  # put back what rounding the mean took away
            offset -= (mean - centre.cast(F64)) * slope
        return [centre, slope.cast(dtype), offset.cast(dtype)]

    def gradient(self, dy: View, elements: Cursor, coefficients: Values) -> tuple[Value, Value]:
        """x - centre, and the gradient for y before the post-ops."""
        centre, slope, offset = coefficients
        distance = elements.read(self.x, self.dtype) - centre
        y = fma(distance, slope, offset)
        return distance, self.epilogue.gradient(elements.read(dy, self.dtype), y, elements.read)


class Copies(NamedTuple):
    """Where given statistics are returned. The task with a channel's first element writes them."""

    mean: View
    variance: View
    positions: Iota


class Normalize(NamedTuple):
    affine: Affine
    y: View
    copies: Copies | None

    def parameters(self, results: Cursor) -> Values:
        if self.copies is not None:
            with results.k.when(results.first_position(self.copies.positions) < 1):
                results.write(self.copies.mean, results.read(self.affine.mean, F64))
                results.write(self.copies.variance, results.read(self.affine.variance, F64))
        return self.affine.coefficients(results)

    def apply(self, elements: Cursor, parameters: Values) -> None:
        centre, slope, offset = parameters
        y = fma(elements.read(self.affine.x, self.affine.dtype) - centre, slope, offset)
        elements.write(self.y, self.affine.epilogue.apply(y, elements.read))


class GradientSums(NamedTuple):
    affine: Affine
    dy: View
    dscale: View
    dshift: View
    dx: View | None  # with given statistics it needs no sums, and is written on the way

    @property
    def empty(self) -> Sequence[tuple[float, DType]]:
        return [(0, F64), (0, F64)]

    def parameters(self, results: Cursor) -> Values:
        return self.affine.coefficients(results)

    def add(self, state: Values, elements: Cursor, parameters: Values) -> Values:
        distance, dy = self.affine.gradient(self.dy, elements, parameters)
        if self.dx is not None:
            elements.write(self.dx, dy * parameters[1])
        dy, distance = dy.cast(state[0].dtype), distance.cast(state[0].dtype)
        return [state[0] + dy, fma(dy, distance, state[1])]

    def merge(self, a: Values, b: Values) -> Values:
        return add_fields(a, b)

    def finish(self, state: Values, results: Cursor, parameters: Values) -> None:
        results.write(self.dshift, state[0])
        results.write(self.dscale, state[1] * self.affine.inverse_deviation(results))


class TrainingGradient(NamedTuple):
    """dx where the statistics depend on x too."""

    sums: GradientSums
    dx: View
    elements: Number

    def parameters(self, results: Cursor) -> Values:
        affine, dtype = self.sums.affine, self.sums.affine.dtype
        level = results.read(self.sums.dshift, F64) / self.elements
        trend = results.read(self.sums.dscale, F64) / self.elements
        trend *= affine.inverse_deviation(results)
        return [*affine.coefficients(results), level.cast(dtype), (-trend).cast(dtype)]

    def apply(self, elements: Cursor, parameters: Values) -> None:
        *coefficients, level, trend = parameters
        distance, dy = self.sums.affine.gradient(self.sums.dy, elements, coefficients)
        elements.write(self.dx, fma(distance, trend, dy - level) * coefficients[1])


def batch_norm(operation: BatchNorm, context: Context) -> Answers:
    state = F64 if operation.training else operation.compute_type
    planner = Planner(operation, context, ["x", "y"], state)
    planner.program.in_place = ("x", *operand_strides(operation))
    y = planner.elements("y")
    used = planner.results("used_mean"), planner.results("used_variance")
    if operation.training:
        exact = planner.scratch(F64), planner.scratch(F64)
        affine = Affine.plan(planner, operation, *exact)
        statistic = MeanAndVariance.plan(planner, 0, used, exact)
        yield planner.propose(statistic, Normalize(affine, y, None))
    else:
        affine = Affine.plan(
            planner, operation, planner.results("mean"), planner.results("variance")
        )
        yield planner.propose(None, Normalize(affine, y, Copies(*used, planner.positions(I64))))


def batch_norm_backward(operation: BatchNormBackward, context: Context) -> Answers:
    planner = Planner(operation, context, ["dy", "x", "dx"], F64)
    planner.program.in_place = ("dy", "x")
    planner.sum_blocks_in(operation.compute_type)
    affine = Affine.plan(planner, operation, planner.results("mean"), planner.results("variance"))
    dy, dx = planner.elements("dy"), planner.elements("dx")
    sums = GradientSums(affine, dy, planner.results("dscale"), planner.results("dshift"), None)
    if operation.training:
        yield planner.propose(sums, TrainingGradient(sums, dx, float(operation.count)))
    else:
        yield planner.propose(sums._replace(dx=dx))
