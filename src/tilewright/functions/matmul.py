"""The matrix product and its gradient."""

from __future__ import annotations

from typing import Any

from tilewright.functions.dispatch import call
from tilewright.functions.shortcut import shortcut
from tilewright.operations.matmul import Matmul, MatmulBackward
from tilewright.operations.operation import Results
from tilewright.operations.post_ops import PostOps
from tilewright.operations.quantization import Quantize, Tensor
from tilewright.planning.lookup import EngineLike


@shortcut(Matmul)
def matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    *,
    post_ops: PostOps = (),
    quantize: Quantize = None,
    rounding: str | None = None,
    algorithm: str = "auto",
    out: Any = None,
    engine: EngineLike = None,
) -> Any:
    """The product of two matrices or batches of them, with the shapes of `numpy.matmul`.

    To multiply by a transpose, pass a view such as `w.T`. It is read where it lies.

    Args:
        a: An array (..., M, K), or a vector of K. It decides the type of the result.
        b: An array (..., K, N), or a vector of K. The batches of a and b broadcast.
        bias: One number for each column, or any array that broadcasts to the result.
        post_ops: Steps from `tw.post`, or their names, applied in order after the bias.
        quantize: (scale, zero_point, dtype), perhaps with an axis, for a `Quantized` result.
        rounding: How an integer result is rounded: "half_even" (the default), "armnn" or "down".
        algorithm: "auto", "direct", "paired" or "reference".
        out: An array for the result. It may overlap an input.
            An array of integers gets the result rounded and saturated.
        engine: "cpu" or "cuda". By default, where the inputs lie.

    Returns:
        An array (..., M, N) in C order, without the M or the N of a vector.
    """
    return call(Matmul, locals())


@shortcut(MatmulBackward)
def matmul_backward(
    dy: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    results: Results = ("da", "db"),
    algorithm: str = "auto",
    out: Any = None,
    engine: EngineLike = None,
) -> Any:
    """The gradients of `matmul`, as the named (da, db).

    Each has the shape and the memory order of its factor, and is summed over the axes along which
    that was broadcast. The gradient for a bias is a `tw.reduce` of dy.

    Args:
        dy: The gradient for the product, before any post-ops. It decides the type of the results.
        a: The forward call's left factor.
        b: The forward call's right factor.
        results: "da" or "db", to compute only that. The other is then None.
        out: An array, or a pair of them, for the results that are asked for.
    """
    return call(MatmulBackward, locals())
