"""Reductions, their gradient, and moments."""

from __future__ import annotations

from typing import Any

from tilewright.functions.dispatch import call
from tilewright.functions.shortcut import shortcut
from tilewright.operations.quantization import Quantize, Tensor
from tilewright.operations.reduction import Axes, Moments, Reduce, ReduceBackward
from tilewright.planning.lookup import EngineLike


@shortcut(Reduce)
def reduce(
    x: Tensor,
    kind: str,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    quantize: Quantize = None,
    rounding: str | None = None,
    out: Any = None,
    engine: EngineLike = None,
) -> Any:
    """Reduce the elements along some axes. NaN and empty input behave as in NumPy.

    Args:
        x: An array of any rank. A view is read in place.
        kind: "sum", "mean", "min", "max", "argmin" or "argmax". The last two give the position
            of the first extreme as an int64, counted in C order over the reduced axes. A sum of
            plain integers is a float64.
        axis: One axis, several, or None for all.
        keepdims: Whether the reduced axes stay in the result, with size 1.
        quantize: (scale, zero_point, dtype), perhaps with an axis, for a `Quantized` result.
        rounding: How an integer result is rounded: "half_even" (the default), "armnn" or "down".
        out: An array for the result. An array of integers gets the result rounded and saturated.
        engine: "cpu" or "cuda". By default, where the inputs lie.
    """
    return call(Reduce, locals())


@shortcut(ReduceBackward)
def reduce_backward(
    dy: Tensor,
    x: Tensor,
    kind: str,
    axis: Axes = None,
    *,
    out: Any = None,
    engine: EngineLike = None,
) -> Any:
    """The gradient of `reduce` for x, given the gradient `dy` for its result.

    `dy` may come with or without keepdims. For "min" and "max", the first extreme takes the whole
    gradient. For "sum" and "mean", x may be just its shape, as a tuple. The result has the memory
    order of x.
    """
    return call(ReduceBackward, locals())


@shortcut(Moments)
def moments(
    x: Tensor,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    ddof: int = 0,
    out: Any = None,
    engine: EngineLike = None,
) -> Any:
    """The named pair (mean, variance) along some axes, from one pass over x.

    The variance stays accurate where the mean is far larger than the spread. The moments of 16-bit
    floats are float32.

    Args:
        x: An array of any rank. A view is read in place.
        axis: One axis, several, or None for all.
        keepdims: Whether the reduced axes stay in the results, with size 1.
        ddof: The variance divides by the count less this: 0 as in NumPy, or 1 for the unbiased one.
        out: A pair with an array or None for each result.
        engine: "cpu" or "cuda". By default, where the inputs lie.
    """
    return call(Moments, locals())
