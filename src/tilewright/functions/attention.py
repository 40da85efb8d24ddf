"""Attention and its gradient."""

from __future__ import annotations

from typing import Any

from numpy.typing import ArrayLike

from tilewright.functions.dispatch import call
from tilewright.functions.shortcut import shortcut
from tilewright.operations.attention import Attention, AttentionBackward
from tilewright.operations.operation import Results
from tilewright.operations.quantization import Tensor
from tilewright.planning.lookup import EngineLike


@shortcut(Attention)
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: ArrayLike | None = None,
    causal: bool = False,
    scale: float | None = None,
    out: Any = None,
    engine: EngineLike = None,
) -> Any:
    """softmax(q @ k.T * scale + mask) @ v for each head, as the named (y, log_sum).

    The scores are never held whole, so memory grows with the length and not with its square. What
    lies at a masked position moves nothing, even NaN. A query that attends to nothing gives zeros.

    Args:
        q: The queries, (..., heads, queries, size). They decide the type and memory order of y.
        k: The keys, (..., heads, keys, size). With fewer heads, each serves adjacent heads of q.
        v: The values, (..., heads, keys, value size), with the heads of k. Batches broadcast.
        mask: An array that broadcasts to (..., heads, queries, keys). Booleans keep what is true.
            Floats are added to the scores, and -inf masks a position.
        causal: Whether query i attends only to keys 0 to i, besides what the mask says.
        scale: The factor of the scores. By default, 1 / sqrt(size).
        out: A tuple with an array or None for each result.
        engine: Only "cpu" has this operation.

    Returns:
        y, (..., heads, queries, value size), and for each query log(sum(exp(scores))), which
        `attention_backward` needs.
    """
    return call(Attention, locals())


@shortcut(AttentionBackward)
def attention_backward(
    dy: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    y: Tensor,
    log_sum: ArrayLike,
    mask: ArrayLike | None = None,
    causal: bool = False,
    scale: float | None = None,
    results: Results = ("dq", "dk", "dv"),
    out: Any = None,
    engine: EngineLike = None,
) -> Any:
    """The gradients of `attention`, as the named (dq, dk, dv).

    Each has the shape and the memory order of its array. The other arguments are those of the
    forward call.

    Args:
        dy: The gradient for y. It decides the type of the results.
        y: The y that the forward call returned.
        log_sum: The log_sum that the forward call returned.
        results: The names of the gradients to compute, in order. The others are None.
        out: A tuple with an array or None for each result that is asked for.
    """
    return call(AttentionBackward, locals())
