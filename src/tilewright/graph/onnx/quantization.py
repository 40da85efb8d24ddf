"""Converters for quantised operators: ONNX's, and those that ONNX Runtime's quantiser adds.

Each is written as the real operator between `Dequantize` and `Quantize`, which a rewrite fuses.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright.errors import FormatError
from tilewright.graph.layers.arithmetic import Arithmetic, Cast, CastLike
from tilewright.graph.layers.quantization import Dequantize, DynamicQuantize, Quantize, Spread
from tilewright.graph.layers.reduction import Softmax
from tilewright.graph.layers.views import MatrixTranspose, Reshape
from tilewright.graph.onnx import arithmetic, movement, neural
from tilewright.graph.onnx.call import Call, Converter
from tilewright.graph.onnx.fused import added
from tilewright.graph.onnx.tensors import element_type

_REAL = {**arithmetic.OPERATORS, **movement.OPERATORS, **neural.OPERATORS}
# The axis of each factor along which its scales may vary.
_SCALE_AXES = {"Conv": (1, 0), "MatMul": (-2, -1)}


def _spread(call: Call, numbers: str, x: str, axis: int, block: int = 0) -> str:
    if (known := call.graph.specs.get(numbers)) and not known.ndim:
        return numbers
    return str(call.emit(Spread, numbers, x, axis=axis, block=block))


def _typed(call: Call, number: int, model: str) -> str:
    return str(call.emit(CastLike, call.constant(np.int64(number)), model))


def dequantized(call: Call, q: str, scale: str, zero_point: str | None, *where: int) -> str:
    numbers = (scale, zero_point or _typed(call, 0, q))
    return str(call.emit(Dequantize, q, *(_spread(call, n, q, *where) for n in numbers)))


def _quantized(call: Call, x: str, scale: str, zero_point: str, *where: int) -> str:
    return str(call.emit(Quantize, x, *(_spread(call, n, x, *where) for n in (scale, zero_point))))


def _in_named_type(call: Call, tensor: str, attribute: str) -> str:
    code = call.attribute(attribute, 0)
    return call.emit(Cast, tensor, dtype=element_type(code).name) if code else tensor


def _single(call: Call, scale: str) -> str:
    """A scale in float32, so that the real numbers which it gives are not held in 16 bits."""
    return str(call.emit(Cast, scale, dtype="float32"))


def _placement(call: Call) -> tuple[int, int]:
    return call.attribute("axis", 1), call.attribute("block_size", 0)


def _quantize_linear(call: Call) -> Any:
    call.ignore("saturate")  # it bears on 8-bit real numbers only
    zero_point = _in_named_type(
        call, call.optional(2) or call.constant(np.uint8(0)), "output_dtype"
    )
    scale = _in_named_type(call, call[1], "precision")
    return _quantized(call, call[0], scale, zero_point, *_placement(call))


def _dequantize_linear(call: Call) -> Any:
    scale = _single(call, call[1]) if call.peek("output_dtype", 0) else call[1]
    y = dequantized(call, call[0], scale, call.optional(2), *_placement(call))
    return _in_named_type(call, y, "output_dtype")


def _dynamic_quantize_linear(call: Call) -> Any:
    return call.emit(DynamicQuantize, call[0], results=3)


def _operand(call: Call, position: int, axis: int = 1) -> str:
    """The real tensor for the integers, the scale and the zero point from this input on."""
    scale = _single(call, call[position + 1])
    return dequantized(call, call[position], scale, call.optional(position + 2), axis)


def _result(call: Call, y: str, position: int, model: int = 0) -> str:
    """y quantised by the scale and zero point at `position`, or to the type of input `model`."""
    zero_point = call.optional(position + 1) or _typed(call, 0, call[model])
    return _quantized(call, y, _single(call, call[position]), zero_point, -1)


def _bias(call: Call, position: int, axis: int, factor: float = 1) -> str | None:
    """The dequantised bias, whose scale is the product of the two factors' scales."""
    if (bias := call.optional(position)) is None:
        return None
    scale = arithmetic.scaled(
        call, call.emit(Arithmetic, call[1], call[4], kind="multiply"), factor
    )
    return dequantized(call, bias, scale, None, axis)


def _real(operator: str, call: Call, *inputs: str | None) -> str:
    return str(_REAL[operator](call.on(inputs)))


def _linear_product(operator: str, call: Call) -> Any:
    x_axis, w_axis = _SCALE_AXES[operator]
    factors = _operand(call, 0, x_axis), _operand(call, 3, w_axis)
    return _result(call, _real(operator, call, *factors, _bias(call, 8, 0)), 6)


def _gemm(call: Call) -> Any:
    is_transposed, alpha = call.peek("transB", 0), call.peek("alpha", 1)
    factors = _operand(call, 0), _operand(call, 3, 0 if is_transposed else 1)
    y = _real("Gemm", call, *factors, _bias(call, 6, -1, alpha))
    return _result(call, y, 7) if call.optional(7) else y


def _integer_product(operator: str, call: Call) -> Any:
    """Convert a product of integers by way of float64, whose sums are exact even if not fused."""
    one, zero = call.constant(np.float64(1)), call.constant(np.int32(0))
    factors = (
        dequantized(call, call[position], one, call.optional(position + 2), axis)
        for position, axis in enumerate(_SCALE_AXES[operator])
    )
    return call.emit(Quantize, _real(operator, call, *factors), one, zero)


def scaled_product(call: Call) -> Any:
    """Convert MatMulIntegerToFloat, as the operators that it is fused from."""
    sums = _integer_product("MatMul", call.on((call[0], call[1], *map(call.optional, (4, 5)))))
    scales = call.emit(Arithmetic, *(_single(call, call[i]) for i in (2, 3)), kind="multiply")
    y = call.emit(Arithmetic, call.emit(Cast, sums, dtype="float32"), scales, kind="multiply")
    return added(call, call.emit(CastLike, y, call[3]), call.optional(6))


def _dynamic_product(call: Call) -> Any:
    q, scale, zero_point = _dynamic_quantize_linear(call)
    others = call.optional(3), call.optional(4)
    return scaled_product(call.on((q, call[1], scale, call[2], zero_point, *others)))


def _dynamic_lstm(call: Call) -> Any:
    """Convert DynamicQuantizeLSTM to an LSTM of the real numbers that its bytes stand for."""

    def weights(position: int, first: int) -> Any:
        numbers = (
            call.emit(Reshape, call[i], shape=(0, 1, -1), zero_copies=True)
            for i in (first, first + 1)
        )
        return call.emit(MatrixTranspose, call.emit(Dequantize, call[position], *numbers))

    x = call.emit(Dequantize, *_dynamic_quantize_linear(call))
    inputs = x, weights(1, 8), weights(2, 10), *call.inputs[3:8]
    return neural.recurrent("lstm", call.on(inputs), quantizes_state=True)


def _operands(call: Call, first: int, end: int) -> Sequence[str]:
    if not (positions := range(first, end, 3)):
        raise FormatError("it has no quantised input")
    return [_operand(call, position) for position in positions]


def _linear(operator: str, count: int, call: Call) -> Any:
    call.require("channels_last", 0)
    return _result(call, _real(operator, call, *_operands(call, 0, 3 * count)), 3 * count)


def _linear_softmax(call: Call) -> Any:
    """Convert QLinearSoftmax: the Softmax of the opset that it names, by default on axis -1."""
    fields = {
        "axis": call.attribute("axis", -1),
        "trailing": call.attribute("opset", call.opset) < 13,
    }
    return _result(call, call.emit(Softmax, _operand(call, 0), **fields), 3)


def _linear_concat(call: Call) -> Any:
    return _result(call, _real("Concat", call, *_operands(call, 2, len(call.inputs))), 0, model=2)


def _linear_where(call: Call) -> Any:
    return _result(call, _real("Where", call, call[0], *_operands(call, 1, 7)), 7, model=1)


OPERATORS: Mapping[str, Converter] = {
    "QuantizeLinear": _quantize_linear,
    "DequantizeLinear": _dequantize_linear,
    "DynamicQuantizeLinear": _dynamic_quantize_linear,
    **{f"QLinear{name}": partial(_linear_product, name) for name in _SCALE_AXES},
    **{f"{name}Integer": partial(_integer_product, name) for name in _SCALE_AXES},
}
_UNARY = ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid")
# In the domain com.microsoft.
RUNTIME_OPERATORS: Mapping[str, Converter] = {
    "QuantizeLinear": _quantize_linear,
    "DequantizeLinear": _dequantize_linear,
    "DynamicQuantizeLSTM": _dynamic_lstm,
    "DynamicQuantizeMatMul": _dynamic_product,
    "MatMulIntegerToFloat": scaled_product,
    "QGemm": _gemm,
    "QLinearConcat": _linear_concat,
    "QLinearSoftmax": _linear_softmax,
    "QLinearWhere": _linear_where,
    **{f"QLinear{name}": partial(_linear, name, 1) for name in _UNARY},
    **{f"QLinear{name}": partial(_linear, name, 2) for name in ("Add", "Mul")},
}
