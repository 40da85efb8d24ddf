"""The post-ops, on scalars and vectors."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from tilewright.language.values import Number, Value, fma, maximum, minimum, select

_FORMULAS: Mapping[str, Callable[..., Value]] = {
    "add": lambda x, other, scale: fma(other, scale, x),
    "multiply": lambda x, other: x * other,
    "relu": lambda x: maximum(x, 0),
    "leaky_relu": lambda x, slope: select(x < 0, x * slope, x),
    "clip": lambda x, low, high: minimum(maximum(x, low), high),
}

# Those that take a few instructions, and so may be repeated for each register of a tile.
CHEAP = frozenset(_FORMULAS)


def apply_post_op(kind: str, x: Value, *parameters: Number) -> Value:
    """The parameters are the post-op's array, if it has one, then its numbers."""
    return _FORMULAS[kind](x, *parameters)
