"""Post-ops: elementwise steps that a kernel applies to its result before storing it."""

from __future__ import annotations

from typing import Any

from tilewright.operations.parameters import real
from tilewright.operations.post_ops import PostOp

__all__ = ["add", "clip", "multiply", "relu"]


def add(array: Any, scale: float = 1.0) -> PostOp:
    """x + scale * array. The array broadcasts; pass the call's own `out` to accumulate."""
    return PostOp("add", (scale,), array)


def multiply(array: Any) -> PostOp:
    """x * array. The array broadcasts."""
    return PostOp("multiply", (), array)


def relu(slope: float = 0.0) -> PostOp:
    """x where x >= 0, else slope * x."""
    return PostOp("leaky_relu", (slope,)) if real("relu: slope", slope) else PostOp("relu")


def clip(low: float, high: float) -> PostOp:
    """x limited to [low, high]."""
    return PostOp("clip", (low, high))
