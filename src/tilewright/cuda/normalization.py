"""Batch normalization and its gradient."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from tilewright.cuda.epilogue import Destination
from tilewright.cuda.offers import Context, Offer, arithmetic_type, bound_by_memory
from tilewright.cuda.program import Program
from tilewright.cuda.reduction import Share, add_reduction
from tilewright.cuda.statistics import add_moments, along_x
from tilewright.cuda.sweeps import add_sweep
from tilewright.cuda.views import Cursor, View
from tilewright.kernels import reducers
from tilewright.kernels.reducers import Reducer
from tilewright.kernels.states import State
from tilewright.language.maths import sqrt
from tilewright.language.module import F64, DType
from tilewright.language.values import Number, Value, fma
from tilewright.operations.normalization import BatchNorm, Normalization
from tilewright.operations.specs import TensorSpec


class Invert(NamedTuple):
    """For each channel, 1 / sqrt(variance + epsilon), and copies from one array to another."""

    variance: View
    epsilon: Number
    inverse: View
    copies: tuple[tuple[View, View], ...]

    def compute(self, cursor: Cursor) -> None:
        self.inverse.write(cursor, 1 / sqrt(self.variance.read(cursor, F64) + self.epsilon))
        for source, target in self.copies:
            target.write(cursor, source.read(cursor, F64))


class Channel(NamedTuple):
    """The numbers of a thread's channels."""

    mean: Value
    inverse: Value
    scale: Value
    shift: Value

    def standardized(self, x: Value) -> Value:
        return (x - self.mean) * self.inverse

    def scaled(self, z: Value) -> Value:
        return fma(z, self.scale, self.shift)


class Normalize(NamedTuple):
    x: View
    y: Destination
    vectors: tuple[View | None, ...]  # as in a `Channel`
    dtype: DType

    def channel(self, cursor: Cursor) -> Channel:
        return Channel(
            *(
                cursor.k.constant(default, self.dtype) if v is None else v.read(cursor, self.dtype)
                for v, default in zip(self.vectors, (0, 1, 1, 0), strict=True)
            )
        )

    def compute(self, cursor: Cursor) -> None:
        channel = self.channel(cursor)
        self.y.write(cursor, channel.scaled(channel.standardized(self.x.read(cursor, self.dtype))))

    def before_post_ops(self, cursor: Cursor, channel: Channel, dy: View) -> tuple[Value, Value]:
        """The gradient there, and x in standard deviations."""
        z = channel.standardized(self.x.read(cursor, self.dtype))
        return self.y.epilogue.gradient(
            dy.read(cursor, self.dtype), channel.scaled(z), cursor.read
        ), z


class ParameterGradients(NamedTuple):
    forward: Normalize
    dy: View
    dscale: View
    dshift: View

    @property
    def reducer(self) -> Reducer:
        return reducers.SumAndDot(self.forward.dtype)

    def accumulate(self, share: Share) -> State:
        channel = self.forward.channel(share.home)

        def terms(cursor: Cursor) -> State:
            dy, z = self.forward.before_post_ops(cursor, channel, self.dy)
            return [dy, z]

        return share.accumulate(self.reducer, terms)

    def finish(self, cursor: Cursor, state: State) -> None:
        self.dscale.write(cursor, state[1])
        self.dshift.write(cursor, state[0])


class DataGradient(NamedTuple):
    sums: ParameterGradients
    share: Number | None  # of each element in the statistics, if they are the batch's

    def compute(self, cursor: Cursor) -> None:
        sums, forward = self.sums, self.sums.forward
        channel = forward.channel(cursor)
        dy, z = forward.before_post_ops(cursor, channel, sums.dy)
        if isinstance(self.share, Value):
            dscale, dshift = (v.read(cursor, forward.dtype) for v in (sums.dscale, sums.dshift))
            dy -= fma(z, dscale, dshift) * self.share.cast(forward.dtype)
        forward.y.view.write(cursor, dy * (channel.scale * channel.inverse))


def propose(operation: Normalization, context: Context) -> list[Offer]:
    in_place = ("x",) if isinstance(operation, BatchNorm) else ("dy", "x")
    return bound_by_memory("two passes", operation, context, partial(_lay_out, operation), in_place)


def _lay_out(operation: Normalization, program: Program) -> None:
    shape, dtype = operation.x_shape, arithmetic_type(operation)
    channels = (shape[operation.axis],)
    vectors = {
        name: program.view(name)
        for name in ("mean", "variance", "scale", "shift")
        if name in operation.inputs
    }
    _, *results = map(program.view, operation.outputs)
    broadcast = partial(along_x, operation)

    copies: tuple[tuple[View, View], ...] = ()
    if isinstance(operation, BatchNorm) and operation.training:
        add_moments(program, operation, broadcast(results[0]), broadcast(results[1]))
        vectors["mean"], vectors["variance"] = results
    elif isinstance(operation, BatchNorm):
        copies = (vectors["mean"], results[0]), (vectors["variance"], results[1])
    vectors["inverse"] = inverse = program.scratch(TensorSpec(channels, dtype))
    add_sweep(
        program, Invert(vectors["variance"], operation.epsilon, inverse, copies), channels, inverse
    )

    x, destination = program.view("x"), Destination.of(program, operation)
    numbers = tuple(broadcast(vectors[n]) if n in vectors else None for n in Channel._fields)
    forward = Normalize(x, destination, numbers, dtype)
    if isinstance(operation, BatchNorm):
        add_sweep(program, forward, shape, destination.view)
        return
    sums = ParameterGradients(forward, program.view("dy"), *map(broadcast, results))
    add_reduction(program, sums, shape, operation.axes, x)
    share = 1 / operation.count if operation.training else None
    add_sweep(program, DataGradient(sums, share), shape, destination.view)
