"""Layer and group normalization, and their gradients."""

from __future__ import annotations

from typing import Any

from numpy.typing import ArrayLike

from tilewright.functions.dispatch import call
from tilewright.functions.shortcut import shortcut
from tilewright.operations.operation import Results
from tilewright.operations.post_ops import PostOps
from tilewright.operations.quantization import Quantize, Tensor
from tilewright.operations.reduction import Axes
from tilewright.operations.sample_norms import (
    GroupNorm,
    GroupNormBackward,
    LayerNorm,
    LayerNormBackward,
)
from tilewright.planning.lookup import EngineLike


@shortcut(LayerNorm)
def layer_norm(
    x: Tensor,
    *,
    scale: ArrayLike | None = None,
    shift: ArrayLike | None = None,
    axis: Axes = -1,
    epsilon: float = 1e-5,
    center: bool = True,
    post_ops: PostOps = (),
    quantize: Quantize = None,
    rounding: str | None = None,
    out: Any = None,
    engine: EngineLike = None,
) -> Any:
    """(x - mean) / sqrt(variance + epsilon) * scale + shift, as the named (y, mean, variance).

    The mean and the biased variance are measured along `axis`, and have the other axes of x.

    Args:
        x: An array of any rank. It decides the type and the memory order of y.
        scale: An array with the shape that x has along `axis`; 1 if left out.
        shift: An array of that shape too; 0 if left out.
        axis: One axis, several, or None for all. A single axis does not include those after it.
        epsilon: Added to the variance.
        center: If False, this is RMS norm: the mean is 0, and the variance is the mean square.
        post_ops: Steps from `tw.post`, or their names, applied to y in order.
        quantize: (scale, zero_point, dtype), perhaps with an axis, for a `Quantized` result.
        rounding: How an integer result is rounded: "half_even" (the default), "armnn" or "down".
        out: A tuple with an array or None for each result. y may be x itself.
            An array of integers gets y rounded and saturated.
        engine: "cpu" or "cuda". By default, where the inputs lie.
    """
    return call(LayerNorm, locals())


@shortcut(LayerNormBackward)
def layer_norm_backward(
    dy: Tensor,
    x: Tensor,
    *,
    mean: ArrayLike | None,
    variance: ArrayLike,
    scale: ArrayLike | None = None,
    shift: ArrayLike | None = None,
    axis: Axes = -1,
    epsilon: float = 1e-5,
    center: bool = True,
    post_ops: PostOps = (),
    results: Results = ("dx", "dscale", "dshift"),
    out: Any = None,
    engine: EngineLike = None,
) -> Any:
    """The gradients of `layer_norm`, as the named (dx, dscale, dshift).

    The other keywords are those of the forward call: the gradient passes back through its
    `post_ops`, and `shift` matters only to them.

    Args:
        dy: The gradient for y. It decides the type and the memory order of dx.
        x: The forward call's input.
        mean: The mean that the forward call returned. It is not read if `center` is False.
        variance: The variance that the forward call returned.
        results: The names of the gradients to compute, in order. The others are None.
        out: A tuple with an array or None for each result that is asked for.
    """
    return call(LayerNormBackward, locals())


@shortcut(GroupNorm)
def group_norm(
    x: Tensor,
    groups: int,
    *,
    scale: ArrayLike | None = None,
    shift: ArrayLike | None = None,
    axis: int = 1,
    epsilon: float = 1e-5,
    post_ops: PostOps = (),
    quantize: Quantize = None,
    rounding: str | None = None,
    out: Any = None,
    engine: EngineLike = None,
) -> Any:
    """`layer_norm`'s formula for each group of channels, as the named (y, mean, variance).

    The statistics have the shape (batch, groups). The other keywords are those of `layer_norm`.

    Args:
        x: An array whose first axis is the batch. If `axis` is 0, it has no batch.
        groups: How many groups of adjacent channels there are. One for each is instance norm.
        scale: One number for each channel; 1 if left out.
        shift: One number for each channel; 0 if left out.
        axis: The axis of the channels.
    """
    return call(GroupNorm, locals())


@shortcut(GroupNormBackward)
def group_norm_backward(
    dy: Tensor,
    x: Tensor,
    groups: int,
    *,
    mean: ArrayLike,
    variance: ArrayLike,
    scale: ArrayLike | None = None,
    shift: ArrayLike | None = None,
    axis: int = 1,
    epsilon: float = 1e-5,
    post_ops: PostOps = (),
    results: Results = ("dx", "dscale", "dshift"),
    out: Any = None,
    engine: EngineLike = None,
) -> Any:
    """The gradients of `group_norm`, as the named (dx, dscale, dshift).

    The arguments are those of `group_norm` and `layer_norm_backward`.
    """
    return call(GroupNormBackward, locals())
