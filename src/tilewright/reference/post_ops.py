"""The post-ops."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tilewright.operations.intake import Array
from tilewright.operations.post_ops import PostOp, operand_name

_FORMULAS: Mapping[str, Callable[..., Array]] = {
    "add": lambda x, other, scale: x + scale * other,
    "multiply": lambda x, other: x * other,
    "relu": lambda x: np.maximum(x, 0),
    "leaky_relu": lambda x, slope: np.where(x >= 0, x, slope * x),
    "clip": np.clip,
}


def apply_post_ops(x: Array, post_ops: Sequence[PostOp], inputs: Mapping[str, Array]) -> Array:
    for position, step in enumerate(post_ops):
        operand = [] if step.operand is None else [inputs[operand_name(position)]]
        x = _FORMULAS[step.kind](x, *operand, *step.numbers)
    return x
