"""The post-ops and their gradients, on scalars and vectors."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from tilewright.language.maths import (
    clamp,
    erf,
    exp,
    exp_of_negative,
    expm1,
    gaussian,
    log,
    log1p,
    normal_cdf,
    power,
    sqrt,
    tanh,
)
from tilewright.language.values import Number, Value, fma, maximum, minimum, select, unify
from tilewright.operations.post_ops import GRADIENTS

# Beyond this every smooth gate is exactly 0 or 1. Clamping x to it avoids infinity times zero.
_FAR = 1000
# GELU's tanh form is x * sigmoid(x * (_GELU_LINEAR + _GELU_CUBIC * x * x)).
_GELU_LINEAR = math.sqrt(8 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


class _Formula(NamedTuple):
    value: Callable[..., Value]  # a function of x and the parameters
    gradient: Callable[..., Value]  # a function of dy, x and the parameters


def _leaky_relu(x: Value, slope: Value) -> Value:
    return select(x < 0, x * slope, x)


def _leaky_relu_gradient(dy: Value, x: Value, slope: Value) -> Value:
    return select(x > 0, dy, dy * slope)


def _clip_gradient(dy: Value, x: Value, low: Number, high: Number) -> Value:
    return select((x <= low) | (x >= high), 0, dy)


def _sigmoid(x: Value) -> Value:
    small = exp_of_negative(-abs(x))
    return select(x < 0, small, 1) / (small + 1)


def _sigmoid_slope(x: Value) -> Value:
    small = exp_of_negative(-abs(x))
    return small / fma(small, small + 2, 1)


def _softplus(x: Value) -> Value:
    return maximum(x, 0) + log1p(exp_of_negative(-abs(x)))


def _mish_gate(x: Value) -> Value:
    """tanh(softplus(x)), which is rational in e ** x, and rounds to 1 well before x is 40."""
    e = exp(minimum(x, 40))
    return (top := e * (e + 2)) / (top + 2)


def _mish_gate_slope(x: Value) -> Value:
    e = exp(minimum(x, 40))
    bottom = fma(e, e + 2, 2)
    return (4 * e / bottom) * ((e + 1) / bottom)


def _gelu_tanh_argument(x: Value) -> Value:
    return x * fma(x * x, _GELU_CUBIC, _GELU_LINEAR)


def _gated(gate: Callable[[Value], Value], slope: Callable[[Value], Value]) -> _Formula:
    """x * gate(x), for a gate that rises from 0 to 1 with the given slope."""

    def gradient(dy: Value, x: Value) -> Value:
        x = clamp(x, -_FAR, _FAR)
        return dy * fma(x, slope(x), gate(x))

    return _Formula(lambda x: maximum(x, -_FAR) * gate(x), gradient)


def _power_gradient(dy: Value, x: Value, exponent: Value, scale: Value, shift: Value) -> Value:
    slope = power(fma(x, scale, shift), exponent - 1) * (exponent * scale)
    return select(exponent.equals(0), 0, dy * slope)


# The post-ops that take a handful of instructions, and so may be repeated for each accumulator.
_CHEAP: Mapping[str, _Formula] = {
    "add": _Formula(lambda x, other, scale: fma(other, scale, x), lambda dy, x, other, scale: dy),
    "multiply": _Formula(lambda x, other: x * other, lambda dy, x, other: dy * other),
    "divide": _Formula(lambda x, other: x / other, lambda dy, x, other: dy / other),
    "minimum": _Formula(
        lambda x, other: select(other.differs(other), other, minimum(x, other)),
        lambda dy, x, other: select(x >= other, 0, dy),
    ),
    "maximum": _Formula(
        lambda x, other: select(other.differs(other), other, maximum(x, other)),
        lambda dy, x, other: select(x <= other, 0, dy),
    ),
    "prelu": _Formula(_leaky_relu, _leaky_relu_gradient),
    "linear": _Formula(fma, lambda dy, x, scale, shift: dy * scale),
    "relu": _Formula(lambda x: maximum(x, 0), lambda dy, x: select(x <= 0, 0, dy)),
    "leaky_relu": _Formula(_leaky_relu, _leaky_relu_gradient),
    "bounded_relu": _Formula(
        lambda x, limit, slope: minimum(_leaky_relu(x, slope), limit),
        lambda dy, x, limit, slope: select(
            _leaky_relu(x, slope) >= limit, 0, _leaky_relu_gradient(dy, x, slope)
        ),
    ),
    "clip": _Formula(clamp, _clip_gradient),
    "hard_sigmoid": _Formula(  # unfused, so that -3 * (1 / 6) + 0.5 is on the kink
        lambda x, scale, shift: clamp(x * scale + shift, 0, 1),
        lambda dy, x, scale, shift: _clip_gradient(dy * scale, x * scale + shift, 0, 1),
    ),
    "hard_swish": _Formula(
        lambda x: maximum(x, -3) * (clamp(x + 3, 0, 6) * (1 / 6)),
        lambda dy, x: select(x <= -3, 0, select(x >= 3, dy, dy * ((x + 1.5) * (1 / 3)))),
    ),
    "abs": _Formula(abs, lambda dy, x: select(x.equals(0), 0, select(x < 0, -dy, dy))),
    "square": _Formula(lambda x: x * x, lambda dy, x: dy * (x + x)),
    "sqrt": _Formula(sqrt, lambda dy, x: dy * 0.5 / sqrt(x)),
    "rectified_sqrt": _Formula(
        lambda x: sqrt(maximum(x, 0)), lambda dy, x: select(x <= 0, 0, dy * 0.5 / sqrt(x))
    ),
    "reciprocal": _Formula(lambda x: 1 / x, lambda dy, x: -dy / x / x),
    "softsign": _Formula(
        lambda x: (near := clamp(x, -1e30, 1e30)) / (abs(near) + 1),
        lambda dy, x: dy / (abs(x) + 1) / (abs(x) + 1),
    ),
}

_COSTLY: Mapping[str, _Formula] = {
    "sigmoid": _Formula(_sigmoid, lambda dy, x: dy * _sigmoid_slope(x)),
    "tanh": _Formula(
        lambda x, outer, inner: outer * tanh(x * inner),
        lambda dy, x, outer, inner: dy * (4 * outer * inner) * _sigmoid_slope(x * (2 * inner)),
    ),
    "softplus": _Formula(
        lambda x, outer, inner: outer * _softplus(x * inner),
        lambda dy, x, outer, inner: dy * (outer * inner) * _sigmoid(x * inner),
    ),
    "elu": _Formula(
        lambda x, alpha: select(x < 0, alpha * expm1(x), x),
        lambda dy, x, alpha: select(x > 0, dy, dy * alpha * exp(x)),
    ),
    "silu": _gated(_sigmoid, _sigmoid_slope),
    "mish": _gated(_mish_gate, _mish_gate_slope),
    "gelu": _gated(normal_cdf, lambda x: gaussian(x, 0.5) * math.sqrt(0.5 / math.pi)),
    "gelu_tanh": _gated(
        lambda x: _sigmoid(_gelu_tanh_argument(x)),
        lambda x: (
            _sigmoid_slope(_gelu_tanh_argument(x)) * fma(x * x, 3 * _GELU_CUBIC, _GELU_LINEAR)
        ),
    ),
    "erf": _Formula(erf, lambda dy, x: dy * math.sqrt(4 / math.pi) * gaussian(x, 1)),
    "exp": _Formula(exp, lambda dy, x: dy * exp(x)),
    "log": _Formula(log, lambda dy, x: dy / x),
    "power": _Formula(
        lambda x, exponent, scale, shift: power(fma(x, scale, shift), exponent), _power_gradient
    ),
    "exponential": _Formula(
        lambda x, base, scale, shift: power(base, fma(x, scale, shift)),
        lambda dy, x, base, scale, shift: (
            dy * (scale * log(base)) * power(base, fma(x, scale, shift))
        ),
    ),
    "logarithm": _Formula(
        lambda x, base, scale, shift: log(fma(x, scale, shift)) / log(base),
        lambda dy, x, base, scale, shift: dy * (scale / log(base)) / fma(x, scale, shift),
    ),
}


def _with_gradients(formulas: Mapping[str, _Formula]) -> dict[str, _Formula]:
    """Each gradient is a post-op too. It is linear in dy, and so is its own gradient."""

    def backward(gradient: Callable[..., Value]) -> _Formula:
        return _Formula(gradient, lambda ddx, _, *parameters: gradient(ddx, *parameters))

    unary = formulas.keys() & GRADIENTS.keys()
    return {**formulas, **{GRADIENTS[kind]: backward(formulas[kind].gradient) for kind in unary}}


_FORMULAS = _with_gradients({**_CHEAP, **_COSTLY})
CHEAP = frozenset(_with_gradients(_CHEAP))


def apply_post_op(kind: str, x: Value, *parameters: Number) -> Value:
    """A post-op applied to `x`. The parameters are its array, if it has one, then its numbers."""
    return _FORMULAS[kind].value(*unify(x, *parameters))


def post_op_gradient(kind: str, dy: Value, x: Value, *parameters: Number) -> Value:
    """The gradient for the post-op's input `x`, given the gradient `dy` for its result."""
    return _FORMULAS[kind].gradient(*unify(dy, x, *parameters))
