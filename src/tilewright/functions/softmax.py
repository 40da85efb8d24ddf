"""Softmax and its gradient."""

from __future__ import annotations

from typing import Any

from tilewright.functions.dispatch import call
from tilewright.functions.shortcut import shortcut
from tilewright.operations.quantization import Quantize, Tensor
from tilewright.operations.reduction import Axes
from tilewright.operations.softmax import Softmax, SoftmaxBackward
from tilewright.planning.lookup import EngineLike


@shortcut(Softmax)
def softmax(
    x: Tensor,
    axis: Axes = -1,
    *,
    log: bool = False,
    quantize: Quantize = None,
    rounding: str | None = None,
    out: Any = None,
    engine: EngineLike = None,
) -> Any:
    """exp(x) over its sum along an axis, without overflow.

    An element of -inf gives exactly 0. A row that has only those, or has NaN or +inf, gives NaN.

    Args:
        x: An array of any rank. It decides the type and the memory order of the result.
        axis: One axis, several, or None for all.
        log: Whether to give the logarithm, which stays accurate where the softmax rounds to 0 or 1.
        quantize: (scale, zero_point, dtype), perhaps with an axis, for a `Quantized` result.
        rounding: How an integer result is rounded: "half_even" (the default), "armnn" or "down".
        out: An array for the result. It may be x itself.
            An array of integers gets the result rounded and saturated.
        engine: "cpu" or "cuda". By default, where the inputs lie.
    """
    return call(Softmax, locals())


@shortcut(SoftmaxBackward)
def softmax_backward(
    dy: Tensor,
    y: Tensor,
    axis: Axes = -1,
    *,
    log: bool = False,
    out: Any = None,
    engine: EngineLike = None,
) -> Any:
    """The gradient of `softmax` for x. `axis` and `log` are those of the forward call.

    Args:
        dy: The gradient for y. It decides the type and the memory order of the result.
        y: The forward call's result.
        out: An array for the result. It may be dy or y itself.
    """
    return call(SoftmaxBackward, locals())
