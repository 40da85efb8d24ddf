"""Post-ops and arithmetic, in TOSA's elementwise operators."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright.errors import UnsupportedError
from tilewright.graph.layers.arithmetic import Arithmetic, SaturatingCast
from tilewright.graph.layers.base import Step
from tilewright.graph.layers.quantization import Dequantize, Quantize
from tilewright.graph.tosa import mlir
from tilewright.graph.tosa.tensors import (
    Operand,
    Tensor,
    cast,
    elementwise,
    narrowed,
    where,
    widened,
)
from tilewright.operations.post_ops import WITH_OPERAND

_abs, _erf, _exp = (partial(elementwise, name) for name in ("abs", "erf", "exp"))
_log, _sigmoid, _tanh = (partial(elementwise, name) for name in ("log", "sigmoid", "tanh"))
_equal, _reciprocal = partial(elementwise, "equal"), partial(elementwise, "reciprocal")
_minimum = partial(elementwise, "minimum", nan_mode=mlir.nan_mode())
_maximum = partial(elementwise, "maximum", nan_mode=mlir.nan_mode())


def sqrt(x: Tensor) -> Tensor:
    return _reciprocal(elementwise("rsqrt", x))


def _divide(x: Tensor, divisor: Tensor) -> Tensor:
    return x * _reciprocal(divisor) if x.dtype.kind == "f" else elementwise("intdiv", x, divisor)


def _quotient(x: Tensor, divisor: Tensor) -> Tensor:
    """x / divisor, exact where that is whole: a floor or a cast would magnify its last bit."""
    rough = _divide(x, divisor)
    if x.dtype.kind != "f":
        return rough
    whole = elementwise("floor", rough + 0.5)
    return where(_equal(whole * divisor, x), whole, rough)


def _linear(x: Tensor, scale: float, shift: float = 0) -> Tensor:
    scaled = x if scale == 1 else x * scale
    return scaled + shift if shift else scaled


def _clip(x: Tensor, low: float, high: float = math.inf) -> Tensor:
    limits = {"min_val": mlir.real(min(low, high), x.dtype), "max_val": mlir.real(high, x.dtype)}
    return elementwise("clamp", x, dtype=None, nan_mode=mlir.nan_mode(), **limits)


def _leaky_relu(x: Tensor, slope: Operand) -> Tensor:
    return where(x >= 0, x, x * slope)


def log1p(x: Tensor) -> Tensor:
    """log(1 + x). The second factor undoes the rounding of 1 + x."""
    rounded = x + 1 - 1
    return where(_equal(rounded, 0), x, _log(x + 1) * _divide(x, rounded))


def _softplus(x: Tensor) -> Tensor:
    return _clip(x, 0) + log1p(_exp(-_abs(x)))


def _power(x: Tensor, exponent: Operand) -> Tensor:
    """x ** exponent. TOSA's pow takes no negative base, nor 0 unless the exponent is positive."""
    exponent = x.like(exponent)
    known = exponent.array
    if x.dtype.kind != "f":
        raise UnsupportedError("TOSA has no power of integers")
    if known is None or known.size != 1 or known.item() % 1:
        return _any_power(x, exponent)
    if (whole := known.item()) == 0:
        return where(_equal(x, x), x.like(np.ones(known.shape)), 1)
    magnitude = elementwise("pow", _abs(x), np.abs(known))
    signed = where(x < 0, -magnitude, magnitude) if whole % 2 else magnitude
    return signed if whole > 0 else _reciprocal(signed)


def _any_power(x: Tensor, exponent: Tensor) -> Tensor:
    def is_whole(number: Tensor) -> Tensor:
        return _equal(elementwise("floor", number), number)

    one, is_zero = x.like(1), _equal(exponent, 0)
    size = elementwise("pow", _abs(x), where(is_zero, one, _abs(exponent)))
    size = where(is_zero, one, where(exponent < 0, _reciprocal(size), size))
    signed = where(is_whole(exponent * 0.5), size, -size)
    return where(x < 0, where(is_whole(exponent), signed, math.nan), size)


_POST_OPS: Mapping[str, Callable[..., Tensor]] = {
    "add": lambda x, other, scale: x - other if scale == -1 else x + _linear(other, scale),
    "multiply": Tensor.__mul__,
    "divide": _quotient,
    "minimum": _minimum,
    "maximum": _maximum,
    "linear": _linear,
    "relu": lambda x: _clip(x, 0),
    "leaky_relu": _leaky_relu,
    "prelu": _leaky_relu,
    "bounded_relu": lambda x, limit, slope: _minimum(_leaky_relu(x, slope), limit),
    "clip": _clip,
    "elu": lambda x, alpha: where(x >= 0, x, _linear(_exp(x), alpha, -alpha)),
    "sigmoid": _sigmoid,
    "hard_sigmoid": lambda x, scale, shift: _clip(_linear(x, scale, shift), 0, 1),
    "tanh": lambda x, outer, inner: _linear(_tanh(_linear(x, inner)), outer),
    "softplus": lambda x, outer, inner: _linear(_softplus(_linear(x, inner)), outer),
    "softsign": lambda x: _divide(x, _abs(x) + 1),
    "silu": lambda x: x * _sigmoid(x),
    "hard_swish": lambda x: x * _clip(_linear(x, 1 / 6, 0.5), 0, 1),
    "mish": lambda x: x * _tanh(_softplus(x)),
    "gelu": lambda x: x * _linear(_erf(x * math.sqrt(0.5)), 0.5, 0.5),
    "gelu_tanh": lambda x: x * _sigmoid(x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi)),
    "erf": _erf,
    "abs": _abs,
    "square": lambda x: x * x,
    "sqrt": sqrt,
    "rectified_sqrt": lambda x: sqrt(_clip(x, 0)),
    "reciprocal": _reciprocal,
    "exp": _exp,
    "log": _log,
    "power": lambda x, exponent, *line: _power(_linear(x, *line), exponent),
    "exponential": lambda x, base, *line: _power(x.like(base), _linear(x, *line)),
    "logarithm": lambda x, base, *line: _log(_linear(x, *line)) * (1 / np.log(base)),
}
_ON_NUMBERS: Mapping[str, Callable[..., Tensor]] = {
    "add": Tensor.__add__,
    "subtract": Tensor.__sub__,
    "multiply": Tensor.__mul__,
    "divide": _quotient,
    "power": _power,
    "minimum": _minimum,
    "maximum": _maximum,
    "negative": Tensor.__neg__,
    "absolute": _abs,
    "sign": lambda x: where(x > 0, x.like(1), where(x < 0, x.like(-1), x)),
    "isnan": lambda x: elementwise("logical_not", _equal(x, x)),
    "equal": _equal,
    "less": Tensor.__lt__,
    "less_equal": Tensor.__le__,
    "greater": Tensor.__gt__,
    "greater_equal": Tensor.__ge__,
}
_ON_REALS: Mapping[str, Callable[..., Tensor]] = {
    **{name: partial(elementwise, name) for name in ("floor", "ceil", "sin", "cos")},
    "log1p": log1p,
}


def apply_post_ops(
    x: Tensor, steps: Sequence[Step], operands: Sequence[Tensor], dtype: np.dtype[Any]
) -> Tensor:
    """Apply post-ops for a result of `dtype`. As in a kernel, float16 is computed in float32."""
    y = cast(x, np.float32 if steps and dtype == np.float16 else dtype)
    remaining = iter([cast(operand, y.dtype) for operand in operands])
    for kind, numbers in steps:
        operand = [next(remaining)] if kind in WITH_OPERAND else []
        y = _POST_OPS[kind](y, *operand, *numbers)
    return y


def lower_arithmetic(layer: Arithmetic, *inputs: Tensor) -> Tensor:
    kind = layer.kind
    if kind.startswith("logical_"):
        return elementwise(kind, *(cast(x, bool) for x in inputs))
    values = inputs[1:] if kind == "where" else inputs
    common = values[0].dtype if kind == "power" else np.result_type(*(x.dtype for x in values))
    if common == np.float16 and kind in ("divide", "power"):  # a reciprocal could overflow
        common = np.dtype(np.float32)
    operands = [cast(x, common) for x in values]
    if kind == "where":
        return where(cast(inputs[0], bool), *operands)
    if kind in _ON_NUMBERS:
        return _ON_NUMBERS[kind](*map(widened, operands))
    if kind in _ON_REALS and common.kind == "f":
        return _ON_REALS[kind](*operands)
    raise UnsupportedError(f"TOSA has no {kind} of {common}")


def lower_saturating_cast(layer: SaturatingCast, x: Tensor) -> Tensor:
    """TOSA's cast rounds to the nearest and saturates, but takes no reals to booleans."""
    if layer.dtype == "bool":
        return x > 0.5
    return elementwise("cast", x, dtype=narrowed(layer.dtype))


def lower_quantize(layer: Quantize, x: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    """TOSA's cast rounds to the nearest and saturates."""
    steps = _divide(cast(x, np.float32), cast(scale, np.float32))
    if layer.rounding == "armnn":
        almost_half = float(np.nextafter(np.float32(0.5), np.float32(0)))
        whole = elementwise("floor", _abs(steps) + almost_half)
        steps = where(steps < 0, -whole, whole)
    rounded = cast(elementwise("cast", steps, dtype=np.int32), np.float32)
    return elementwise("cast", rounded + cast(zero_point, np.float32), dtype=zero_point.dtype)


def lower_dequantize(layer: Dequantize, q: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    return (cast(q, np.float32) - cast(zero_point, np.float32)) * cast(scale, np.float32)
