"""Batch normalization, its gradient, and the statistics that it keeps for inference."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from tilewright.errors import ArgumentError, ShapeError
from tilewright.functions.dispatch import call
from tilewright.functions.shortcut import shortcut
from tilewright.operations.intake import Array, as_array
from tilewright.operations.normalization import BatchNorm, BatchNormBackward
from tilewright.operations.parameters import integer, real
from tilewright.operations.post_ops import PostOps
from tilewright.operations.quantization import Quantize, Tensor
from tilewright.operations.specs import TensorSpec, spec_of
from tilewright.planning.lookup import EngineLike


@shortcut(BatchNorm)
def batch_norm(
    x: Tensor,
    *,
    scale: ArrayLike | None = None,
    shift: ArrayLike | None = None,
    mean: ArrayLike | None = None,
    variance: ArrayLike | None = None,
    epsilon: float = 1e-5,
    axis: int = 1,
    post_ops: PostOps = (),
    quantize: Quantize = None,
    rounding: str | None = None,
    out: Any = None,
    engine: EngineLike = None,
) -> Any:
    """(x - mean) / sqrt(variance + epsilon) * scale + shift, as the named (y, mean, variance).

    Args:
        x: An array of any rank. It decides the type and the memory order of y.
        scale: One number for each channel; 1 if left out.
        shift: One number for each channel; 0 if left out.
        mean: One number for each channel. If it and `variance` are left out, they are measured
            over all the other axes of x. The variance returned is then the biased one.
        variance: One number for each channel.
        epsilon: Added to the variance.
        axis: The axis of the channels.
        post_ops: Steps from `tw.post`, or their names, applied to y in order.
        quantize: (scale, zero_point, dtype), perhaps with an axis, for a `Quantized` result.
        rounding: How an integer result is rounded: "half_even" (the default), "armnn" or "down".
        out: A tuple with an array or None for each result. y may be x itself.
            An array of integers gets y rounded and saturated.
        engine: "cpu" or "cuda". By default, where the inputs lie.
    """
    return call(BatchNorm, locals())


@shortcut(BatchNormBackward)
def batch_norm_backward(
    dy: Tensor,
    x: Tensor,
    *,
    mean: ArrayLike,
    variance: ArrayLike,
    training: bool,
    scale: ArrayLike | None = None,
    shift: ArrayLike | None = None,
    epsilon: float = 1e-5,
    axis: int = 1,
    post_ops: PostOps = (),
    out: Any = None,
    engine: EngineLike = None,
) -> Any:
    """The gradients of `batch_norm`, as the named (dx, dscale, dshift).

    The other keywords are those of the forward call: the gradient passes back through its
    `post_ops`, and `shift` matters only to them.

    Args:
        dy: The gradient for y. It decides the type and the memory order of dx.
        x: The forward call's input.
        mean: The mean that the forward call returned.
        variance: The variance that the forward call returned.
        training: Whether the forward call measured its statistics on x. If not, they are constants.
        out: A tuple with an array or None for each result.
    """
    return call(BatchNormBackward, locals())


class RunningStatistics:
    """Moving averages of each channel's `mean` and `variance`, which start at 0 and 1.

    Args:
        channels: The number of channels.
        momentum: The weight of each new batch, or None to weigh all batches alike.
        ddof: 1 to keep the unbiased variance, as PyTorch does, or 0 for the biased one.
    """

    def __init__(self, channels: int, momentum: float | None = 0.1, ddof: int = 1) -> None:
        shape = TensorSpec([integer("RunningStatistics: channels", channels, least=0)]).shape
        self.momentum = None if momentum is None else real("RunningStatistics: momentum", momentum)
        if self.momentum is not None and not 0 <= self.momentum <= 1:
            raise ArgumentError(f"RunningStatistics: momentum must be from 0 to 1, got {momentum}")
        self.ddof = integer("RunningStatistics: ddof", ddof, least=0)
        self.mean: Array = np.zeros(shape)
        self.variance: Array = np.ones(shape)
        self.batches = 0

    def update(self, mean: ArrayLike, variance: ArrayLike, count: int) -> None:
        """Take in the statistics that `batch_norm` measured on `count` values of each channel."""
        new_mean, new_variance = self._checked("mean", mean), self._checked("variance", variance)
        count = integer(f"RunningStatistics: with ddof={self.ddof}, count", count, self.ddof + 1)
        self.batches += 1
        weight = 1 / self.batches if self.momentum is None else self.momentum
        correction = count / (count - self.ddof)
        self.mean = (1 - weight) * self.mean + weight * new_mean
        self.variance = (1 - weight) * self.variance + weight * correction * new_variance

    def _checked(self, name: str, value: ArrayLike) -> Array:
        label = f"RunningStatistics: {name}"
        array = as_array(label, value)
        if spec_of(label, array).shape != self.mean.shape:
            raise ShapeError(f"{label} has shape {array.shape}, but must have {self.mean.shape}")
        return array.astype(np.float64)

    def __repr__(self) -> str:
        return f"RunningStatistics({len(self.mean)}, momentum={self.momentum}, ddof={self.ddof})"
