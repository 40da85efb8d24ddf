"""Post-ops: elementwise steps that a kernel applies to its result before storing it.

One that needs no arguments may also be given by its name, as in `post_ops="relu"`. Arrays
broadcast to the shape of the result.
"""

from __future__ import annotations

import math
from typing import Any

from tilewright.operations.parameters import choice, flag, real
from tilewright.operations.post_ops import PostOp

__all__ = [
    "abs",
    "add",
    "bounded_relu",
    "clip",
    "divide",
    "elu",
    "erf",
    "exp",
    "gelu",
    "hard_sigmoid",
    "hard_swish",
    "leaky_relu",
    "linear",
    "log",
    "maximum",
    "minimum",
    "mish",
    "multiply",
    "power",
    "prelu",
    "reciprocal",
    "relu",
    "sigmoid",
    "silu",
    "softplus",
    "softsign",
    "sqrt",
    "square",
    "tanh",
]


def add(array: Any, scale: float = 1.0) -> PostOp:
    """x + scale * array. Pass the call's own `out` to accumulate."""
    return PostOp("add", (scale,), array)


def multiply(array: Any) -> PostOp:
    """x * array."""
    return PostOp("multiply", (), array)


def divide(array: Any) -> PostOp:
    """x / array."""
    return PostOp("divide", (), array)


def minimum(array: Any) -> PostOp:
    """The lesser of x and the array, or NaN if either is."""
    return PostOp("minimum", (), array)


def maximum(array: Any) -> PostOp:
    """The greater of x and the array, or NaN if either is."""
    return PostOp("maximum", (), array)


def linear(scale: float = 1.0, shift: float = 0.0) -> PostOp:
    """scale * x + shift."""
    return PostOp("linear", (scale, shift))


def relu(slope: float = 0.0) -> PostOp:
    """x where x >= 0, else slope * x."""
    return leaky_relu(slope) if real("relu: slope", slope) else PostOp("relu")


def leaky_relu(slope: float = 0.01) -> PostOp:
    """x where x >= 0, else slope * x."""
    return PostOp("leaky_relu", (slope,))


def prelu(slopes: Any) -> PostOp:
    """x where x >= 0, else slopes * x, for an array of slopes."""
    return PostOp("prelu", (), slopes)


def bounded_relu(limit: float, slope: float = 0.0) -> PostOp:
    """The lesser of `relu(slope)` and the limit."""
    if real("bounded_relu: slope", slope):
        return PostOp("bounded_relu", (limit, slope))
    return clip(0, real("bounded_relu: limit", limit))


def clip(low: float, high: float) -> PostOp:
    """x limited to [low, high]."""
    return PostOp("clip", (low, high))


def elu(alpha: float = 1.0) -> PostOp:
    """x where x >= 0, else alpha * (e**x - 1)."""
    return PostOp("elu", (alpha,))


def sigmoid() -> PostOp:
    """1 / (1 + e**-x), the logistic function."""
    return PostOp("sigmoid")


def hard_sigmoid(scale: float = 1 / 6, shift: float = 0.5) -> PostOp:
    """scale * x + shift, limited to [0, 1]. The defaults are PyTorch's; ONNX has a scale of 0.2."""
    return PostOp("hard_sigmoid", (scale, shift))


def tanh(outer: float = 1.0, inner: float = 1.0) -> PostOp:
    """outer * tanh(inner * x)."""
    return PostOp("tanh", (outer, inner))


def softplus(outer: float = 1.0, inner: float = 1.0) -> PostOp:
    """outer * log(1 + e**(inner * x))."""
    return PostOp("softplus", (outer, inner))


def softsign() -> PostOp:
    """x / (1 + |x|)."""
    return PostOp("softsign")


def silu() -> PostOp:
    """x * sigmoid(x), also known as swish."""
    return PostOp("silu")


def hard_swish() -> PostOp:
    """x * clip(x + 3, 0, 6) / 6."""
    return PostOp("hard_swish")


def mish() -> PostOp:
    """x * tanh(softplus(x))."""
    return PostOp("mish")


def gelu(approximate: str = "none") -> PostOp:
    """x * (1 + erf(x / sqrt(2))) / 2.

    With approximate="tanh", tanh(sqrt(2 / pi) * (x + 0.044715 * x**3)) stands in for the erf.
    """
    is_exact = choice("gelu: approximate", approximate, ("none", "tanh")) == "none"
    return PostOp("gelu" if is_exact else "gelu_tanh")


def erf() -> PostOp:
    """The error function."""
    return PostOp("erf")


def abs() -> PostOp:
    """|x|."""
    return PostOp("abs")


def square() -> PostOp:
    """x * x."""
    return PostOp("square")


def sqrt(rectified: bool = False) -> PostOp:
    """The square root. For x < 0 it is NaN or, if `rectified`, 0."""
    return PostOp("rectified_sqrt" if flag("sqrt: rectified", rectified) else "sqrt")


def reciprocal() -> PostOp:
    """1 / x."""
    return PostOp("reciprocal")


def power(exponent: float, scale: float = 1.0, shift: float = 0.0) -> PostOp:
    """(scale * x + shift) ** exponent."""
    step = PostOp("power", (exponent, scale, shift))
    return _SIMPLER.get(step, step)


def exp(base: float = math.e, scale: float = 1.0, shift: float = 0.0) -> PostOp:
    """base ** (scale * x + shift)."""
    step = PostOp("exponential", (base, scale, shift))
    return _SIMPLER.get(step, step)


def log(base: float = math.e, scale: float = 1.0, shift: float = 0.0) -> PostOp:
    """The logarithm of scale * x + shift."""
    step = PostOp("logarithm", (base, scale, shift))
    return _SIMPLER.get(step, step)


_SIMPLER = {
    PostOp("power", (2, 1, 0)): square(),
    PostOp("power", (-1, 1, 0)): reciprocal(),
    PostOp("exponential", (math.e, 1, 0)): PostOp("exp"),
    PostOp("logarithm", (math.e, 1, 0)): PostOp("log"),
}
