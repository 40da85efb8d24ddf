"""Post-ops on their own, and their gradient."""

from __future__ import annotations

from typing import Any

from numpy.typing import ArrayLike

from tilewright.engines.lookup import EngineLike
from tilewright.functions.dispatch import call
from tilewright.functions.shortcut import shortcut
from tilewright.operations.elementwise import Elementwise, ElementwiseBackward
from tilewright.operations.post_ops import PostOps


@shortcut(Elementwise)
def elementwise(
    x: ArrayLike, post_ops: PostOps = (), *, out: Any = None, engine: EngineLike = None
) -> Any:
    """Apply a chain of post-ops to `x`, in one pass over memory.

    Args:
        x: Data of any rank. It decides the type and the memory order of the result.
        post_ops: Steps from `tw.post`, or their names, applied in order.
        out: An array for the result, which may be `x` itself. With no post-ops and another memory
            order than that of `x`, the call is a fast reorder.
        engine: Where to compute.
    """
    return call(Elementwise, locals())


@shortcut(ElementwiseBackward)
def elementwise_backward(
    dy: ArrayLike,
    x: ArrayLike,
    post_ops: PostOps = (),
    *,
    out: Any = None,
    engine: EngineLike = None,
) -> Any:
    """The gradient of `elementwise` for its input `x`, given `dy`, that for its result."""
    return call(ElementwiseBackward, locals())
