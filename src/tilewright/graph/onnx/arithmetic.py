"""Converters for activations, broadcasting arithmetic and reductions."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial, reduce
from typing import Any

import numpy as np

from tilewright.errors import FormatError
from tilewright.graph.importing import Late
from tilewright.graph.layers.arithmetic import (
    Activation,
    Arithmetic,
    BitCast,
    Cast,
    CastLike,
    Clip,
    Elementwise,
    Sum,
    step,
)
from tilewright.graph.layers.reduction import Reduce, RunningSum
from tilewright.graph.onnx.call import Call, Converter
from tilewright.graph.onnx.tensors import element_type

# The post-op, and the attributes that give its numbers, with their defaults.
_ACTIVATIONS: Mapping[str, tuple[str, Mapping[str, float]]] = {
    "Abs": ("abs", {}),
    "Elu": ("elu", {"alpha": 1.0}),
    "Erf": ("erf", {}),
    "Exp": ("exp", {}),
    "HardSigmoid": ("hard_sigmoid", {"alpha": 0.2, "beta": 0.5}),
    "HardSwish": ("hard_swish", {}),
    "LeakyRelu": ("leaky_relu", {"alpha": 0.01}),
    "Log": ("log", {}),
    "Mish": ("mish", {}),
    "PRelu": ("prelu", {}),
    "Reciprocal": ("reciprocal", {}),
    "Relu": ("relu", {}),
    "Sigmoid": ("sigmoid", {}),
    "Softplus": ("softplus", {}),
    "Softsign": ("softsign", {}),
    "Sqrt": ("sqrt", {}),
    "Tanh": ("tanh", {}),
}
_FUNCTIONS = {
    **{name: name.lower() for name in ("Add", "Ceil", "Cos", "Equal", "Floor", "Greater", "IsNaN")},
    **{name: name.lower() for name in ("Less", "Sign", "Sin", "Tan", "Where")},
    **{name: name.lower() for name in ("Sinh", "Cosh", "Expm1", "Log1p")},
    **{name: f"logical_{name.lower()}" for name in ("And", "Or", "Xor", "Not")},
    **{f"Bitwise{name}": f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor", "Not")},
    **{f"A{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "Sub": "subtract",
    "Mul": "multiply",
    "Div": "divide",
    "Pow": "power",
    "Neg": "negative",
    "Round": "rint",
    "GreaterOrEqual": "greater_equal",
    "LessOrEqual": "less_equal",
}
_INFINITIES = {"detect_negative": -math.inf, "detect_positive": math.inf}
_REDUCTIONS = {
    **{name: name.lower() for name in ("Sum", "Mean", "Min", "Max", "L1", "L2")},
    "Prod": "product",
    "SumSquare": "sum_square",
    "LogSum": "log_sum",
    "LogSumExp": "log_sum_exp",
}


def _activation(kind: str, defaults: Mapping[str, float], call: Call) -> Any:
    numbers = [call.attribute(name, default) for name, default in defaults.items()]
    return call.emit(Activation, *call.given, kind=kind, numbers=numbers)


def scaled(call: Call, x: str, factor: float) -> Any:
    return x if factor == 1 else call.emit(Activation, x, kind="linear", numbers=(factor,))


def _selu(call: Call) -> Any:
    y = _activation("elu", {"alpha": 1.6732632423543772}, call)
    return scaled(call, y, call.attribute("gamma", 1.0507009873554805))


def _stretched(kind: str, call: Call, factor: float) -> Any:
    """f(factor * x) / factor, as one layer, so that nothing between is held in 16 bits."""
    if factor == 1:
        return call.emit(Activation, call[0], kind=kind)
    steps = (step("linear", factor), step(kind), step("linear", 1 / factor))
    return call.emit(Elementwise, call[0], post_ops=steps)


def _celu(call: Call) -> Any:
    if (alpha := call.attribute("alpha", 1.0)) == 0:
        raise FormatError("it divides by alpha, which is 0")
    y = _stretched("elu", call, 1 / abs(alpha))
    if alpha > 0:
        return y
    # Celu for a negative alpha is Celu for its magnitude, times exp(min(x, 0) / alpha).
    steps = (step("clip", -math.inf, 0), step("linear", 1 / alpha), step("exp"), step("multiply"))
    return call.emit(Elementwise, call[0], y, post_ops=steps)


def _swish(call: Call) -> Any:
    alpha = call.attribute("alpha", 1.0)
    return _stretched("silu", call, alpha) if alpha else scaled(call, call[0], 0.5)


def _gelu(call: Call) -> Any:
    return _activation(call.word("approximate", {"none": "gelu", "tanh": "gelu_tanh"}), {}, call)


def _thresholded_relu(call: Call) -> Any:
    numbers = (call.constant(np.float32(n)) for n in (call.attribute("alpha", 1.0), 0))
    threshold, zero = (call.emit(CastLike, number, call[0]) for number in numbers)
    passes = call.emit(Arithmetic, call[0], threshold, kind="greater")
    return call.emit(Arithmetic, passes, call[0], zero, kind="where")


def _clip(call: Call) -> Any:
    return call.emit(Clip, call[0], low=call.parameter("min", 1), high=call.parameter("max", 2))


def _function(kind: str, call: Call) -> Any:
    return call.emit(Arithmetic, *call.given, kind=kind)


def _is_infinite(call: Call) -> Any:
    signs = [sign for name, sign in _INFINITIES.items() if call.flag(name, True)]
    if len(signs) == 2:
        return _function("isinf", call)
    wanted = call.constant(np.float32(signs[0] if signs else math.nan))  # nothing equals NaN
    return call.emit(Arithmetic, call[0], wanted, kind="equal")


def _shift(call: Call) -> Any:
    if "direction" not in call.unread:
        raise FormatError("attribute direction is missing")
    return _function(call.word("direction", {"LEFT": "left_shift", "RIGHT": "right_shift"}), call)


def _combined(kind: str, call: Call) -> Any:
    return reduce(partial(call.emit, Arithmetic, kind=kind), call.given)


def _sum(call: Call) -> Any:
    """Convert Sum. Two terms have no partial sum to keep wide, so they can fuse in any type."""
    return _combined("add", call) if len(call.given) <= 2 else call.emit(Sum, *call.given)


def _cast(call: Call) -> Any:
    call.ignore("saturate", "round_mode")  # they bear on 8-bit real numbers only
    if "to" not in call.unread:
        return call.emit(CastLike, call[0], call[1])
    return call.emit(Cast, call[0], dtype=element_type(call.attribute("to")).name)


def _bit_cast(call: Call) -> Any:
    return call.emit(BitCast, call[0], dtype=element_type(call.attribute("to")).name)


def _reduce(kind: str, call: Call) -> Any:
    means_all = not call.flag("noop_with_empty_axes")
    axis, keepdims = (
        call.parameter("axes", 1, None if means_all else ()),
        call.flag("keepdims", True),
    )
    fields = {"axis": axis, "keepdims": keepdims, "empty_axis_means_all": means_all}
    return call.emit(Reduce, call[0], kind=kind, **fields)


def _position(kind: str, call: Call) -> Any:
    kind = f"last_{kind}" if call.flag("select_last_index") else kind
    axis, keepdims = call.attribute("axis", 0), call.flag("keepdims", True)
    return call.emit(Reduce, call[0], kind=kind, axis=axis, keepdims=keepdims)


def _running_sum(product: bool, call: Call) -> Any:
    fields = {"exclusive": call.flag("exclusive"), "reverse": call.flag("reverse")}
    return call.emit(RunningSum, call[0], axis=Late(call[1]), product=product, **fields)


OPERATORS: Mapping[str, Converter] = {
    **{name: partial(_activation, *entry) for name, entry in _ACTIVATIONS.items()},
    **{name: partial(_function, kind) for name, kind in _FUNCTIONS.items()},
    **{f"Reduce{name}": partial(_reduce, kind) for name, kind in _REDUCTIONS.items()},
    "ArgMax": partial(_position, "argmax"),
    "ArgMin": partial(_position, "argmin"),
    "CumSum": partial(_running_sum, False),
    "CumProd": partial(_running_sum, True),
    "IsInf": _is_infinite,
    "BitShift": _shift,
    "Celu": _celu,
    "Swish": _swish,
    "Selu": _selu,
    "Gelu": _gelu,
    "ThresholdedRelu": _thresholded_relu,
    "Clip": _clip,
    "Mod": lambda call: _function("fmod" if call.flag("fmod") else "remainder", call),
    "Sum": _sum,
    "Min": partial(_combined, "minimum"),
    "Max": partial(_combined, "maximum"),
    "Mean": lambda call: call.emit(Sum, *call.given, mean=True),
    "Cast": _cast,
    "CastLike": _cast,
    "BitCast": _bit_cast,
}
