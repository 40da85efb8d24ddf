"""Converters for activations, arithmetic, reductions and Fourier transforms.

A complex tensor is a real one with a last axis of 2.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from tilewright.graph.layers.arithmetic import Cast, Sum
from tilewright.graph.layers.reduction import Reduce, RunningSum
from tilewright.graph.layers.signals import Fourier
from tilewright.graph.layers.views import Slice, Squeeze, Unsqueeze
from tilewright.graph.tflite.call import Call, Converter

_POST_OPS: Mapping[str, tuple[Any, ...]] = {
    "ABS": ("abs",),
    "ELU": ("elu",),
    "EXP": ("exp",),
    "HARD_SWISH": ("hard_swish",),
    "LOG": ("log",),
    "LOGISTIC": ("sigmoid",),
    "RELU": ("relu",),
    "RELU6": ("clip", 0.0, 6.0),
    "RELU_0_TO_1": ("clip", 0.0, 1.0),
    "RELU_N1_TO_1": ("clip", -1.0, 1.0),
    "SQRT": ("sqrt",),
    "SQUARE": ("square",),
    "TANH": ("tanh",),
}
_ARITHMETIC = {
    "ADD": "add",
    "DIV": "divide",
    "FLOOR_MOD": "remainder",
    "MUL": "multiply",
    "NEG": "negative",
    "POW": "power",
    "ROUND": "rint",
    "SELECT_V2": "where",
    "SUB": "subtract",
    **{
        kind.upper(): kind
        for kind in (
            *("ceil", "cos", "floor", "maximum", "minimum", "sign", "sin"),
            *("equal", "greater", "greater_equal", "less", "less_equal"),
            *("bitwise_xor", "logical_and", "logical_not", "logical_or", "right_shift"),
        )
    },
}
_REDUCTIONS = {
    "MEAN": "mean",
    "REDUCE_ALL": "min",
    "REDUCE_ANY": "max",
    "REDUCE_MAX": "max",
    "REDUCE_MIN": "min",
    "REDUCE_PROD": "product",
    "SUM": "sum",
}


def _post_op(name: str, call: Call) -> str:
    kind, *numbers = _POST_OPS[name]
    return call.apply(kind, call[0], *numbers)


def _arithmetic(kind: str, call: Call) -> str:
    return call.activated(call.compute(kind, *(call[i] for i in range(len(call)))))


def _floor_div(call: Call) -> str:
    if call.is_real(0):
        return call.compute("floor", call.compute("divide", call[0], call[1]))
    multiple = call.compute("subtract", call[0], call.compute("remainder", call[0], call[1]))
    return call.compute("divide", multiple, call[1])


def _select(call: Call) -> str:
    """A condition of one axis chooses along the first."""
    condition, rank = call[0], len(call.declared(1).shape)
    if len(call.declared(0).shape) == 1:
        condition = call.emit(Unsqueeze, condition, axes=range(1, rank))
    return call.compute("where", condition, call[1], call[2])


def _reduce(kind: str, call: Call) -> Any:
    axes: Any = call.late(1)
    if axes.tensor in call.graph.constants:  # then it may name an axis twice
        rank = len(call.declared(0).shape)
        axes = sorted({a + rank if a < 0 else a for a in np.ravel(call.known(1)).tolist()})
    return call.emit(Reduce, call[0], kind=kind, axis=axes, keepdims=call.option("keep_dims"))


def _position(kind: str, call: Call) -> str:
    return call.typed(call.emit(Reduce, call.stored(0), kind=kind, axis=call.late(1)))


def _cumsum(call: Call) -> Any:
    flags = {name: call.option(name) for name in ("exclusive", "reverse")}
    return call.emit(RunningSum, call[0], axis=call.late(1), **flags)


def _dequantize(call: Call) -> Any:
    return call.emit(Cast, call[0], dtype="float32")


def _rfft(call: Call) -> Any:
    rows, columns = call.known(1)
    y = call.emit(Fourier, call.emit(Unsqueeze, call[0], axes=(-1,)), length=columns, onesided=True)
    is_one_row = rows == 1 and call.declared(0).open_shape[-2] == 1
    return y if is_one_row else call.emit(Fourier, y, axis=-3, length=rows)


def complex_part(position: int, call: Call) -> Any:
    """The real or the imaginary part of the first input."""
    part = call.emit(Slice, call[0], starts=(position,), ends=(position + 1,), axes=(-1,))
    return call.emit(Squeeze, part, axes=(-1,))


OPERATORS: Mapping[str, Converter] = {
    **{name: partial(_post_op, name) for name in _POST_OPS},
    **{name: partial(_arithmetic, kind) for name, kind in _ARITHMETIC.items()},
    **{name: partial(_reduce, kind) for name, kind in _REDUCTIONS.items()},
    "ADD_N": lambda call: call.emit(Sum, *(call[i] for i in range(len(call)))),
    "ARG_MAX": partial(_position, "argmax"),
    "ARG_MIN": partial(_position, "argmin"),
    "COMPLEX_ABS": lambda call: call.emit(Reduce, call[0], kind="l2", axis=-1),
    "CUMSUM": _cumsum,
    "DEQUANTIZE": _dequantize,
    "FLOOR_DIV": _floor_div,
    "GELU": lambda call: call.apply("gelu_tanh" if call.option("approximate") else "gelu", call[0]),
    "IMAG": partial(complex_part, 1),
    "LEAKY_RELU": lambda call: call.apply("leaky_relu", call[0], call.option("alpha")),
    "NOT_EQUAL": lambda call: call.compute("logical_not", _arithmetic("equal", call)),
    "QUANTIZE": lambda call: call[0],
    "REAL": partial(complex_part, 0),
    "RFFT2D": _rfft,
    "RSQRT": lambda call: call.apply("reciprocal", call.apply("sqrt", call[0])),
    "SELECT": _select,
    "SQUARED_DIFFERENCE": lambda call: call.apply("square", _arithmetic("subtract", call)),
}
