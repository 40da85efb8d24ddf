"""Normalization layers."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tilewright.errors import ShapeError
from tilewright.graph.layers.arithmetic import (
    Arithmetic,
    chain,
    step,
    typed_like,
    widening_halves,
)
from tilewright.graph.layers.base import Apply, Composite, Fusable, as_axis, as_results, bundled
from tilewright.graph.layers.pooling import Pool
from tilewright.graph.layers.reduction import Reduce
from tilewright.graph.layers.views import Expand, Reshape, Transpose
from tilewright.operations import normalization, sample_norms
from tilewright.operations.operation import Operation
from tilewright.operations.specs import Shape


class BatchNorm(Fusable):
    """`tw.batch_norm` of x, scale and shift, then mean and variance unless they are the batch's."""

    epsilon: float = 1e-5
    axis: int = 1

    def operation_with(
        self, x: Any, scale: Any, shift: Any, mean: Any = None, variance: Any = None, **options: Any
    ) -> Operation:
        options |= {"scale": scale, "shift": shift, "mean": mean, "variance": variance}
        return normalization.BatchNorm(x, epsilon=self.epsilon, axis=self.axis, **options)


class AnyRankBatchNorm(Composite):
    """`BatchNorm` along axis 1, where a vector is a batch of one channel."""

    epsilon: float = 1e-5

    def expand(self, apply: Apply, x: Any, *vectors: Any) -> Any:
        norm = BatchNorm(self.epsilon)
        if x.ndim != 1:
            return apply(norm, x, *vectors)
        y, *statistics = as_results(apply(norm, apply(Reshape((*x.shape, 1)), x), *vectors))
        return bundled([apply(Reshape(x.shape), y), *statistics])


class LayerNorm(Composite):
    """Normalizes the axes from `axis` on, then applies a scale and perhaps a shift.

    Its other results are the mean and the reciprocal of the standard deviation.
    """

    axis: int = -1
    epsilon: float = 1e-5

    def expand(self, apply: Apply, x: Any, scale: Any, shift: Any = None) -> Any:
        axis = as_axis(self.axis, x.ndim)
        arrays = [scale] if shift is None else [scale, shift]
        post_ops = (step("multiply"), step("add"))[: len(arrays)]
        axes = tuple(range(axis, x.ndim))
        if self.epsilon < 0:
            y, mean, variance = _with_negative_epsilon(apply, x, axes, self.epsilon)
            y = apply(chain(*post_ops), y, *arrays)
        else:
            kernel = LayerNormKernel(axes, self.epsilon, post_ops=post_ops)
            y, mean, variance = apply(kernel, x, *arrays)
        factor = apply(chain(step("linear", 1.0, self.epsilon), "sqrt", "reciprocal"), variance)
        kept = Reshape(x.shape[:axis] + (1,) * (x.ndim - axis))
        return y, apply(kept, mean), apply(kept, factor)


class LayerNormKernel(Fusable, is_saved=False):
    """`tw.layer_norm` of x. A scale and a shift are post-ops, so that they broadcast freely."""

    axis: Shape = ()
    epsilon: float = 1e-5
    center: bool = True

    def operation_with(self, x: Any, **options: Any) -> Operation:
        options |= {"axis": self.axis, "epsilon": self.epsilon, "center": self.center}
        return sample_norms.LayerNorm(x, **options)


class GroupNorm(Composite):
    """Normalizes each image's channels in `groups`, by default one for each channel.

    The scale and the shift have a number for each channel, or for each group.
    """

    groups: int | None = None
    epsilon: float = 1e-5

    def expand(self, apply: Apply, x: Any, scale: Any, shift: Any) -> Any:
        channels = x.shape[as_axis(1, x.ndim)]
        groups = channels if self.groups is None else self.groups
        if groups < 1 or channels % groups:
            raise ShapeError(f"{channels} channels do not divide into {groups} groups")

        def per_channel(vector: Any) -> Any:
            if math.prod(vector.shape) not in (groups, channels):
                raise ShapeError(
                    f"a scale or a shift of shape {vector.shape} has a number neither for each of "
                    f"{channels} channels nor for each of {groups} groups"
                )
            rows = apply(Reshape((groups, -1)), vector)
            return apply(Reshape((channels,)), apply(Expand((groups, channels // groups)), rows))

        vectors = per_channel(scale), per_channel(shift)
        if self.epsilon >= 0:
            return apply(GroupNormKernel(groups, self.epsilon), x, *vectors)[0]
        grouped = apply(Reshape((x.shape[0], groups, -1)), x)
        y = apply(Reshape(x.shape), _with_negative_epsilon(apply, grouped, (2,), self.epsilon)[0])
        columns = (apply(Reshape((channels, *[1] * (x.ndim - 2))), vector) for vector in vectors)
        return apply(chain("multiply", "add"), y, *columns)


class GroupNormKernel(Fusable, is_saved=False):
    """`tw.group_norm` of x, a scale and a shift."""

    groups: int
    epsilon: float = 1e-5

    def operation_with(self, x: Any, scale: Any, shift: Any, **options: Any) -> Operation:
        options |= {"scale": scale, "shift": shift, "epsilon": self.epsilon}
        return sample_norms.GroupNorm(x, self.groups, **options)


class LpNorm(Composite):
    """x over its "l1" or "l2" norm along an axis. Zeros stay zeros."""

    kind: str = "l2"
    axis: int = -1

    @widening_halves
    def expand(self, apply: Apply, x: Any) -> Any:
        norm = apply(Reduce(self.kind, self.axis, keepdims=True), x)
        divisor = apply(Arithmetic("where"), norm, norm, np.ones((), norm.dtype))
        return apply(Arithmetic("divide"), x, divisor)


class LocalResponseNorm(Composite):
    """x / (bias + alpha * the mean square of `size` neighbouring channels) ** beta"""

    size: int = 1
    alpha: float = 1e-4
    beta: float = 0.75
    bias: float = 1.0

    @widening_halves
    def expand(self, apply: Apply, x: Any) -> Any:
        flat = apply(Reshape((*x.shape[:2], math.prod(x.shape[2:]))), x)
        pixels = apply(Transpose((0, 2, 1)), flat)
        padding = (((self.size - 1) // 2, self.size // 2),)
        window = Pool("average", self.size, 1, padding, divisor="kernel")
        means = apply(window, apply(chain("square"), pixels))
        y = apply(
            chain(step("power", -self.beta, self.alpha, self.bias), "multiply"), means, pixels
        )
        return typed_like(apply, apply(Reshape(x.shape), apply(Transpose((0, 2, 1)), y)), x)


def _with_negative_epsilon(apply: Apply, x: Any, axes: Shape, epsilon: float) -> tuple[Any, ...]:
    """A layer norm of the last axes, with an epsilon that files may hold but operations refuse."""
    y, mean, variance = apply(LayerNormKernel(axes, 0.0), x)
    ratio = apply(chain(step("linear", 1.0, epsilon), "divide", "sqrt"), variance, variance)
    ratio = apply(Reshape(ratio.shape + (1,) * len(axes)), ratio)
    return apply(chain("divide"), y, ratio), mean, variance
