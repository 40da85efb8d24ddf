"""Padding and its adjoint."""

from __future__ import annotations

from typing import Any

from tilewright.functions.dispatch import call
from tilewright.functions.shortcut import shortcut
from tilewright.operations.pad import Pad, PadBackward
from tilewright.operations.quantization import Tensor
from tilewright.operations.windows import Widths
from tilewright.planning.lookup import EngineLike


@shortcut(Pad)
def pad(
    x: Tensor,
    widths: Widths,
    *,
    mode: str = "zeros",
    value: float = 0,
    out: Any = None,
    engine: EngineLike = None,
) -> Any:
    """Extend or crop `x` along any of its axes.

    Args:
        x: Data of any rank. It decides the type and the memory order of the result.
        widths: One amount, one per axis, or a (before, after) pair per axis. A negative amount
            crops, after the other end has been padded.
        mode: "zeros" for a constant, or NumPy's "edge", "reflect", "symmetric" or "wrap".
        value: The constant of mode "zeros". Integers of 64 bits keep their type if it fits them.
        out: An array for the result. It may overlap `x`.
        engine: "cpu" or "cuda". By default, where the inputs lie.
    """
    return call(Pad, locals())


@shortcut(PadBackward)
def pad_backward(
    dy: Tensor,
    widths: Widths,
    *,
    mode: str = "zeros",
    out: Any = None,
    engine: EngineLike = None,
) -> Any:
    """The gradient of `pad` for x, given the gradient `dy` for its result: the exact adjoint.

    `widths` and `mode` are those of the forward call. Each element of x collects the gradients of
    all its copies, and one that was cropped gets 0.
    """
    return call(PadBackward, locals())
