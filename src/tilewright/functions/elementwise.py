"""Post-ops on their own, and their gradient."""

from __future__ import annotations

from typing import Any

from numpy.typing import DTypeLike

from tilewright.functions.dispatch import call
from tilewright.functions.shortcut import shortcut
from tilewright.operations.elementwise import Elementwise, ElementwiseBackward
from tilewright.operations.post_ops import PostOps
from tilewright.operations.quantization import Quantize, Tensor
from tilewright.planning.lookup import EngineLike


@shortcut(Elementwise)
def elementwise(
    x: Tensor,
    post_ops: PostOps = (),
    *,
    dtype: DTypeLike | None = None,
    quantize: Quantize = None,
    rounding: str | None = None,
    out: Any = None,
    engine: EngineLike = None,
) -> Any:
    """Apply a chain of post-ops to `x`, in one pass over memory.

    Args:
        x: Data of any rank. It decides the type and the memory order of the result.
        post_ops: Steps from `tw.post`, or their names, applied in order.
        dtype: A type for the result, in place of the one that `x` decides. Integers are rounded,
            and saturate.
        quantize: (scale, zero_point, dtype), perhaps with an axis, for a `Quantized` result.
        rounding: How an integer result is rounded: "half_even" (the default), "armnn" or "down".
        out: An array for the result, which may be `x` itself. With no post-ops and another memory
            order than that of `x`, the call is a fast reorder.
            An array of integers gets the result rounded and saturated.
        engine: "cpu" or "cuda". By default, where the inputs lie.
    """
    return call(Elementwise, locals())


@shortcut(ElementwiseBackward)
def elementwise_backward(
    dy: Tensor,
    x: Tensor,
    post_ops: PostOps = (),
    *,
    out: Any = None,
    engine: EngineLike = None,
) -> Any:
    """The gradient of `elementwise` for its input `x`, given the gradient `dy` for its result.

    `x` and `post_ops` are those of the forward call. A step's own array gets no gradient.
    """
    return call(ElementwiseBackward, locals())
