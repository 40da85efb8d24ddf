"""The post-ops and their gradients.

At an infinite x each takes its limit. At a kink the gradient is that of the flat side, or else of
the left one, and a flat part stops even an infinite or NaN gradient.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tilewright.operations.intake import Array
from tilewright.operations.post_ops import GRADIENTS, PostOp, operand_name

_erf = np.vectorize(math.erf, otypes=[np.float64])
_erfc = np.vectorize(math.erfc, otypes=[np.float64])


class _Definition(NamedTuple):
    """A post-op's formulas, as functions of x, its array if it has one, and its numbers."""

    value: Callable[..., Any]
    slope: Callable[..., Any]
    is_flat: Callable[..., Any] = lambda *_: False


def _leaky_relu(x: Array, slope: Any) -> Array:
    return np.where(x >= 0, x, slope * x)


def _leaky_slope(x: Array, slope: Any) -> Array:
    return np.where(x > 0, 1, slope)


def _is_clipped(x: Array, low: float, high: float) -> Any:
    return (x <= low) | (x >= high)


def _sigmoid(x: Array) -> Any:
    return np.where(x < 0, np.exp(x) / (1 + np.exp(x)), 1 / (1 + np.exp(-x)))


def _sigmoid_slope(x: Array) -> Any:
    return _sigmoid(x) * _sigmoid(-x)


def _tanh_slope(x: Array) -> Any:
    return 4 * _sigmoid_slope(2 * x)


def _softplus(x: Array) -> Any:
    return np.logaddexp(0, x)


def _gelu_tanh_argument(x: Array) -> Any:
    return math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)


def _vanishing_product(large: Array, small: Array) -> Array:
    """A product that is 0 wherever `small` is, since that falls faster than `large` grows."""
    return np.where(small == 0, 0, large * small)


def _gated(gate: Callable[[Array], Any], slope: Callable[[Array], Any]) -> _Definition:
    return _Definition(
        lambda x: _vanishing_product(x, gate(x)),
        lambda x: gate(x) + _vanishing_product(x, slope(x)),
    )


_DEFINITIONS: dict[str, _Definition] = {
    "add": _Definition(lambda x, other, scale: x + scale * other, lambda *_: 1),
    "multiply": _Definition(np.multiply, lambda x, other: other),
    "divide": _Definition(np.divide, lambda x, other: 1 / other),
    "minimum": _Definition(np.minimum, lambda *_: 1, np.greater_equal),
    "maximum": _Definition(np.maximum, lambda *_: 1, np.less_equal),
    "prelu": _Definition(_leaky_relu, _leaky_slope),
    "linear": _Definition(lambda x, a, b: a * x + b, lambda x, a, b: a),
    "relu": _Definition(lambda x: np.maximum(x, 0), lambda x: 1, lambda x: x <= 0),
    "leaky_relu": _Definition(_leaky_relu, _leaky_slope),
    "bounded_relu": _Definition(
        lambda x, limit, slope: np.minimum(_leaky_relu(x, slope), limit),
        lambda x, limit, slope: _leaky_slope(x, slope),
        lambda x, limit, slope: _leaky_relu(x, slope) >= limit,
    ),
    "clip": _Definition(np.clip, lambda *_: 1, _is_clipped),
    "hard_sigmoid": _Definition(
        lambda x, a, b: np.clip(a * x + b, 0, 1),
        lambda x, a, b: a,
        lambda x, a, b: _is_clipped(a * x + b, 0, 1),
    ),
    "hard_swish": _Definition(
        lambda x: _vanishing_product(x, np.clip(x + 3, 0, 6) / 6),
        lambda x: np.where(x >= 3, 1, (2 * x + 3) / 6),
        lambda x: x <= -3,
    ),
    "abs": _Definition(np.abs, lambda x: np.where(x < 0, -1, 1), lambda x: x == 0),
    "square": _Definition(np.square, lambda x: 2 * x),
    "sqrt": _Definition(np.sqrt, lambda x: 0.5 / np.sqrt(x)),
    "rectified_sqrt": _Definition(
        lambda x: np.sqrt(np.maximum(x, 0)), lambda x: 0.5 / np.sqrt(x), lambda x: x <= 0
    ),
    "reciprocal": _Definition(np.reciprocal, lambda x: -((1 / x) ** 2)),
    "softsign": _Definition(
        lambda x: np.where(np.isinf(x), np.sign(x), x / (1 + abs(x))),
        lambda x: (1 + abs(x)) ** -2,
    ),
    "sigmoid": _Definition(_sigmoid, _sigmoid_slope),
    "tanh": _Definition(
        lambda x, a, b: a * np.tanh(b * x), lambda x, a, b: a * b * _tanh_slope(b * x)
    ),
    "softplus": _Definition(
        lambda x, a, b: a * _softplus(b * x), lambda x, a, b: a * b * _sigmoid(b * x)
    ),
    "elu": _Definition(
        lambda x, alpha: np.where(x >= 0, x, alpha * np.expm1(x)),
        lambda x, alpha: np.where(x > 0, 1, alpha * np.exp(x)),
    ),
    "silu": _gated(_sigmoid, _sigmoid_slope),
    "mish": _gated(
        lambda x: np.tanh(_softplus(x)), lambda x: _tanh_slope(_softplus(x)) * _sigmoid(x)
    ),
    "gelu": _gated(
        lambda x: _erfc(-x / math.sqrt(2)) / 2,
        lambda x: np.exp(-x * x / 2) / math.sqrt(2 * math.pi),
    ),
    "gelu_tanh": _gated(
        lambda x: _sigmoid(2 * _gelu_tanh_argument(x)),  # which is (1 + tanh) / 2
        lambda x: _vanishing_product(
            math.sqrt(2 / math.pi) * (1 + 3 * 0.044715 * x * x),
            _tanh_slope(_gelu_tanh_argument(x)) / 2,
        ),
    ),
    "erf": _Definition(_erf, lambda x: 2 / math.sqrt(math.pi) * np.exp(-x * x)),
    "exp": _Definition(np.exp, np.exp),
    "log": _Definition(np.log, np.reciprocal),
    "power": _Definition(
        lambda x, c, a, b: np.float_power(a * x + b, c),
        lambda x, c, a, b: a * c * np.float_power(a * x + b, c - 1),
        lambda x, c, a, b: c == 0,
    ),
    "exponential": _Definition(
        lambda x, c, a, b: np.float_power(c, a * x + b),
        lambda x, c, a, b: a * np.log(c) * np.float_power(c, a * x + b),
    ),
    "logarithm": _Definition(
        lambda x, c, a, b: np.log(a * x + b) / np.log(c),
        lambda x, c, a, b: a / np.log(c) / (a * x + b),
    ),
}


def _passed_back(definition: _Definition, dy: Array, *arguments: Any) -> Array:
    return np.where(definition.is_flat(*arguments), 0, dy * definition.slope(*arguments))


def _backward(forward: _Definition) -> _Definition:
    """The post-op that takes a gradient back through another, whose input is its array."""
    return _Definition(
        partial(_passed_back, forward),
        lambda _, *arguments: forward.slope(*arguments),
        lambda _, *arguments: forward.is_flat(*arguments),
    )


_DEFINITIONS |= {gradient: _backward(_DEFINITIONS[kind]) for kind, gradient in GRADIENTS.items()}


def apply_post_ops(x: Array, post_ops: Sequence[PostOp], inputs: Mapping[str, Array]) -> Array:
    for definition, parameters in _chain(post_ops, inputs):
        x = definition.value(x, *parameters)
    return x


def post_ops_gradient(
    dy: Array, x: Array, post_ops: Sequence[PostOp], inputs: Mapping[str, Array]
) -> Array:
    """The gradient for `x`, the first post-op's input, given `dy` for the last one's result."""
    visited = []
    for definition, parameters in _chain(post_ops, inputs):
        visited.append((definition, (x, *parameters)))
        x = definition.value(x, *parameters)
    for definition, arguments in reversed(visited):
        dy = _passed_back(definition, dy, *arguments)
    return dy


def _chain(
    post_ops: Sequence[PostOp], inputs: Mapping[str, Array]
) -> list[tuple[_Definition, tuple[Any, ...]]]:
    chain = []
    for position, step in enumerate(post_ops):
        operand = [] if step.operand is None else [inputs[operand_name(position)]]
        chain.append((_DEFINITIONS[step.kind], (*operand, *step.numbers)))
    return chain
