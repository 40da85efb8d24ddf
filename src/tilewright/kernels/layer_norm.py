"""The passes of layer normalization and its gradient, for both engines.

They are batch norm's along other axes, with the scale and the shift as the first post-ops. They
also serve a group norm whose channels have few elements.
"""

from __future__ import annotations

from typing import NamedTuple

from tilewright.kernels.epilogue import Epilogue, Stage
from tilewright.kernels.norms import Affine, DataGradient, GradientSums, Normalize
from tilewright.kernels.passes import Cursor, Parameters, Planner, Statistic
from tilewright.kernels.reducers import Dot, Item, State, Sum, SumAndDot
from tilewright.kernels.statistics import Reduced, add_moments, squaring_type
from tilewright.kernels.views import AnyView
from tilewright.language.maths import sqrt
from tilewright.language.module import F64, DType
from tilewright.language.values import Number, fma
from tilewright.operations.sample_norms import SampleNorm
from tilewright.symbolic.sizes import real

# By a gradient, the temporary with its sums over parts of the batch.
PARTIAL_SUMS = {"dscale": "parts of dscale", "dshift": "parts of dshift"}


class MeanSquare(NamedTuple):
    """RMS norm's statistics: a mean of 0, and the mean square as the variance."""

    x: AnyView
    dtype: DType  # of the squares, and of their sums within a block
    mean: AnyView
    variances: tuple[AnyView, ...]
    elements: Number  # in each result
    reducer: Dot = Dot(F64)

    def parameters(self, results: Cursor) -> Parameters:
        return []

    def item(self, elements: Cursor, parameters: Parameters) -> Item:
        return [elements.read(self.x, self.dtype)]

    def finish(self, state: State, results: Cursor, parameters: Parameters) -> None:
        results.write(self.mean, results.k.constant(0, F64))
        for variance in self.variances:
            results.write(variance, state[0] / self.elements)


class InverseDeviation(NamedTuple):
    """1 / sqrt(variance + epsilon), with the statistics as its elements."""

    variance: AnyView
    inverse: AnyView
    epsilon: Number

    def parameters(self, results: Cursor) -> Parameters:
        return []

    def apply(self, elements: Cursor, parameters: Parameters) -> None:
        elements.write(self.inverse, 1 / sqrt(elements.read(self.variance, F64) + self.epsilon))


class ChannelSums(NamedTuple):
    """dshift = sum(dy) and dscale = sum(dy * z), where each element has statistics of its own."""

    dy: AnyView
    x: AnyView
    mean: AnyView | None
    inverse_deviation: AnyView
    scaling: Epilogue
    post_ops: Epilogue
    gradients: tuple[AnyView | None, AnyView | None]  # dshift and dscale
    reducer: SumAndDot = SumAndDot(F64)

    def parameters(self, results: Cursor) -> Parameters:
        return []

    def item(self, elements: Cursor, parameters: Parameters) -> Item:
        inverse = elements.read(self.inverse_deviation)
        dy, distance = (elements.read(view, inverse.dtype) for view in (self.dy, self.x))
        if self.mean is not None:
            distance -= elements.read(self.mean, inverse.dtype)
        y = self.scaling.apply(z := distance * inverse, elements.read)
        return [self.post_ops.gradient(dy, y, elements.read), z]

    def finish(self, state: State, results: Cursor, parameters: Parameters) -> None:
        for view, total in zip(self.gradients, state, strict=True):
            if view is not None:
                results.write(view, total)


class TallyingSums(NamedTuple):
    """The sums for dx, which add each element to its channel's dshift and dscale on the way."""

    sums: GradientSums
    scaling: Epilogue
    post_ops: Epilogue
    tallies: tuple[AnyView | None, AnyView | None]  # of dshift and dscale
    reducer: SumAndDot = SumAndDot(F64)

    def parameters(self, results: Cursor) -> Parameters:
        return self.sums.parameters(results)

    def item(self, elements: Cursor, parameters: Parameters) -> Item:
        affine = self.sums.affine
        distance, z = affine.apply(elements, parameters)
        y, dy = self.scaling.apply(z, elements.read), elements.read(self.sums.dy, affine.dtype)
        dy = self.post_ops.gradient(dy, y, elements.read)
        item = [self.scaling.gradient(dy, z, elements.read), distance]
        dshift, dscale = self.tallies
        if dshift is not None:
            elements.write(dshift, elements.read(dshift) + dy)
        if dscale is not None:
            elements.write(dscale, fma(dy, z, elements.read(dscale)))
        return item

    def finish(self, state: State, results: Cursor, parameters: Parameters) -> None:
        self.sums.finish(state, results, parameters)


def layer_norm(operation: SampleNorm, planner: Planner) -> None:
    planner.follow(["x", "y", *scale_and_shift(operation), *planner.operands], F64, rereads=True)
    given = planner.results("mean"), planner.results("variance")
    mean, variance = planner.scratch(F64) if operation.center else None, planner.scratch(F64)
    if mean is not None:
        add_moments(planner, 0, given, (mean, variance))
    else:
        x, dtype, count = planner.elements("x"), squaring_type(planner), real(planner.count)
        planner.reduce(MeanSquare(x, dtype, given[0], (given[1], variance), count), Dot(dtype))
    affine = _standardizing(operation, planner, mean, variance)
    planner.broadcast(Normalize(affine, planner.elements("y")), [operation.compute_type] * 3)


def layer_norm_backward(operation: SampleNorm, planner: Planner) -> None:
    dtype, wanted = operation.compute_type, _channel_gradients(operation)
    if "dx" in operation.outputs and (not wanted or operation.axes == operation.channel_axes):
        sums, names = _follow_samples(operation, planner), [PARTIAL_SUMS[name] for name in wanted]
        if not wanted:
            _add_data_gradient(planner, sums, sums)
            return
        if views := planner.tallies(names, dtype):
            found = dict(zip(wanted, views, strict=True))
            epilogues = _scaling(operation, planner), planner.epilogue()
            tallying = TallyingSums(sums, *epilogues, (found.get("dshift"), found.get("dscale")))
            _add_data_gradient(planner, sums, tallying)
            add_channel_totals(operation, planner)
            return

    # Otherwise the channels' sums take a sweep of their own, while a block is still in the cache.
    planner.temporary("inverse deviation", dtype, operation.kept)
    with planner.in_blocks({*operation.kept} - {*operation.channel_axes}):
        if "dx" in operation.outputs:
            _add_data_gradient(planner, sums := _follow_samples(operation, planner), sums)
        planner.follow(["inverse deviation", "variance"], F64, axes=(), beside=[])
        variance, inverse = map(planner.elements, ("variance", "inverse deviation"))
        planner.broadcast(InverseDeviation(variance, inverse, operation.epsilon))
        _add_channel_sums(operation, planner)


def add_channel_totals(operation: SampleNorm, planner: Planner) -> None:
    """Add the sweep that sums dscale and dshift from their temporaries in `PARTIAL_SUMS`."""
    if wanted := _channel_gradients(operation):
        batch = [axis for axis in operation.kept if axis not in operation.channel_axes]
        planner.follow([PARTIAL_SUMS[name] for name in wanted], F64, axes=batch, beside=wanted)
        for name in wanted:
            parts, total = planner.elements(PARTIAL_SUMS[name]), planner.results(name)
            planner.reduce(Reduced(parts, total, Sum(F64), F64, None, None))


def _follow_samples(operation: SampleNorm, planner: Planner) -> GradientSums:
    """Start the sweep for dx, and return its statistic."""
    swept = ["dy", "x", "dx", *scale_and_shift(operation), *planner.operands]
    planner.follow(swept, operation.compute_type, rereads=True)
    mean = planner.results("mean") if operation.center else None
    affine = _standardizing(operation, planner, mean, planner.results("variance"))
    return GradientSums(affine, planner.elements("dy"), planner.scratch(F64), planner.scratch(F64))


def _add_data_gradient(planner: Planner, sums: GradientSums, statistic: Statistic) -> None:
    dtype = sums.affine.dtype
    planner.reduce(statistic, SumAndDot(dtype), [dtype] * 3)
    planner.broadcast(DataGradient(sums, planner.elements("dx"), real(planner.count)), [dtype] * 5)


def _add_channel_sums(operation: SampleNorm, planner: Planner) -> None:
    dtype, rank = operation.compute_type, len(operation.x_shape)
    swept = ["dy", "x", "inverse deviation", *["mean"] * operation.center]
    swept += [*scale_and_shift(operation), *planner.operands] if operation.post_ops else []
    others = [axis for axis in range(rank) if axis not in operation.channel_axes]
    wanted = _channel_gradients(operation)
    planner.follow(swept, dtype, axes=others, beside=wanted)
    dy, x, inverse = map(planner.elements, swept[:3])
    mean = planner.elements("mean") if operation.center else None
    scaling = _scaling(operation, planner) if operation.post_ops else Epilogue()
    dshift, dscale = (planner.results(n) if n in wanted else None for n in ("dshift", "dscale"))
    sums = ChannelSums(dy, x, mean, inverse, scaling, planner.epilogue(), (dshift, dscale))
    planner.reduce(sums, SumAndDot(dtype))


def _standardizing(
    operation: SampleNorm, planner: Planner, mean: AnyView | None, variance: AnyView
) -> Affine:
    epilogue = Epilogue((*_scaling(operation, planner).stages, *planner.epilogue().stages))
    x, dtype = planner.elements("x"), operation.compute_type
    return Affine(x, mean, variance, None, None, operation.epsilon, epilogue, dtype)


def _scaling(operation: SampleNorm, planner: Planner) -> Epilogue:
    stages = {"scale": Stage("multiply", (), None), "shift": Stage("add", (1.0,), None)}
    names = scale_and_shift(operation)
    return Epilogue(tuple(stages[name]._replace(operand=planner.elements(name)) for name in names))


def _channel_gradients(operation: SampleNorm) -> list[str]:
    return [name for name in PARTIAL_SUMS if name in operation.outputs]


def scale_and_shift(operation: SampleNorm) -> list[str]:
    """The names of those of the two that the operation has."""
    return [name for name in ("scale", "shift") if name in operation.inputs]
