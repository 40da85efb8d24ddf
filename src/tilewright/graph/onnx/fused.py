"""Converters for ONNX Runtime's products and activations that have a neighbour fused in."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial, reduce
from typing import Any

import numpy as np

from tilewright.errors import FormatError, UnsupportedError
from tilewright.graph.layers.arithmetic import Activation, Arithmetic, CastLike
from tilewright.graph.layers.encoders import BatchFirst
from tilewright.graph.layers.matmul import MatMul
from tilewright.graph.layers.views import MatrixTranspose
from tilewright.graph.onnx import arithmetic, neural
from tilewright.graph.onnx.call import Call, Converter
from tilewright.graph.onnx.messages import proto

# The attributes of each activation that may be fused, in the order of FusedConv's parameters.
_ACTIVATIONS: Mapping[str, tuple[str, ...]] = {
    **dict.fromkeys(("HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "Clip": ("min", "max"),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def added(call: Call, *terms: str | None) -> Any:
    """The sum of the terms that are not left out."""
    return reduce(partial(call.emit, Arithmetic, kind="add"), filter(None, terms))


def _standard(operator: str, call: Call, x: str, **numbers: float) -> Any:
    """A standard activation of x, with these attributes."""
    for name, number in numbers.items():
        call.unread[name] = proto.AttributeProto(name=name, type="FLOAT", f=number)
    return arithmetic.OPERATORS[operator](call.on([x]))


def _activation_name(call: Call) -> str:
    if (name := call.attribute("activation", "")) and name not in _ACTIVATIONS:
        raise UnsupportedError(f"activation={name!r}")
    return str(name)


def _conv(call: Call) -> Any:
    y = added(call, neural.OPERATORS["Conv"](call.on(call.inputs[:3])), call.optional(3))
    name, numbers = _activation_name(call), call.attribute("activation_params", [])
    if not name:
        return y
    if len(numbers) < len(_ACTIVATIONS[name]):
        raise FormatError(f"{name} needs parameters for {_ACTIVATIONS[name]}, got {numbers}")
    return _standard(name, call, y, **dict(zip(_ACTIVATIONS[name], numbers, strict=False)))


def _gemm(call: Call) -> Any:
    y = neural.OPERATORS["Gemm"](call)
    if not (name := _activation_name(call)):
        return y
    numbers = call.fields(**{number: f"activation_{number}" for number in _ACTIVATIONS[name]})
    return _standard(name, call, y, **numbers)


def _matmul(call: Call) -> Any:
    def factor(x: str, letter: str) -> Any:
        x = call.emit(BatchFirst, x) if call.flag(f"transBatch{letter}") else x
        return call.emit(MatrixTranspose, x) if call.flag(f"trans{letter}") else x

    y = call.emit(MatMul, factor(call[0], "A"), factor(call[1], "B"))
    if (alpha := call.attribute("alpha", 1)) == 1:
        return y
    # As a product with a constant, which is how an attention's scale is recognised.
    scale = call.emit(CastLike, call.constant(np.float32(alpha)), y)
    return call.emit(Arithmetic, y, scale, kind="multiply")


def _gelu(kind: str, call: Call) -> Any:
    return call.emit(Activation, added(call, call[0], call.optional(1)), kind=kind)


def _quick_gelu(call: Call) -> Any:
    return _standard("Swish", call, call[0], alpha=call.attribute("alpha", 1.702))


RUNTIME_OPERATORS: Mapping[str, Converter] = {
    "FusedConv": _conv,
    "FusedGemm": _gemm,
    "FusedMatMul": _matmul,
    "Gelu": partial(_gelu, "gelu"),
    "BiasGelu": partial(_gelu, "gelu"),
    "FastGelu": partial(_gelu, "gelu_tanh"),
    "QuickGelu": _quick_gelu,
}
