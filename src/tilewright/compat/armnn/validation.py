"""The shapes and the types that a layer must have, on any backend."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

from tilewright.compat.armnn.enums import DataType
from tilewright.compat.armnn.errors import as_armnn_errors
from tilewright.compat.armnn.expansions import EXPANSIONS
from tilewright.compat.armnn.infos import QUANTIZED, TensorInfo
from tilewright.compat.armnn.steps import LayerType, Step
from tilewright.errors import ArgumentError, DTypeError, ShapeError
from tilewright.graph.layers import Layer
from tilewright.operations.specs import Shape, TensorSpec

_FLOATS = (DataType.Float32, DataType.Float16)
_BYTES = (DataType.QAsymmU8, DataType.QAsymmS8, DataType.QSymmS8)
_COMPUTED = (*_FLOATS, DataType.QAsymmU8, DataType.QAsymmS8, DataType.QSymmS16)
# The layers that change the type: what they take, and what they give.
_CONVERSIONS = {
    LayerType.ConvertFp16ToFp32: (_FLOATS, _FLOATS),
    LayerType.ConvertFp32ToFp16: (_FLOATS, _FLOATS),
    LayerType.Dequantize: (QUANTIZED, _FLOATS),
    LayerType.Quantize: (_FLOATS + QUANTIZED, QUANTIZED),
}


def inferred_shape(step: Step, shapes: Sequence[Shape]) -> Shape:
    """The shape of the step's result, for inputs and constants of these shapes."""

    def apply(layer: Layer, *inputs: Any) -> TensorSpec:
        return layer.infer(*inputs)[0]

    with as_armnn_errors(str(step)):
        if not all(shapes):
            raise ShapeError("the shape of an input has not been set")
        y: TensorSpec = EXPANSIONS[step.type](apply, step.descriptor, *map(TensorSpec, shapes))
        return y.shape


def validate(step: Step, *, mixes_floats: bool = False) -> None:
    """Raise unless a step is valid. With `mixes_floats`, its result may be Float16 for Float32."""
    shapes = [info._sizes for info in step.inputs or (step.output,)]
    shape = inferred_shape(step, shapes) if step.computes else shapes[0]
    with as_armnn_errors(str(step)):
        if not step.output._sizes:
            wanted = f"; its shape would be {shape}" if shape else ""
            raise ShapeError(f"no TensorInfo has been set on its output slot{wanted}")
        if step.output._sizes != shape:
            raise ShapeError(
                f"the shape {step.output._sizes} that is set on its output slot does not match "
                f"the inferred shape {shape}"
            )
        if step.computes:
            _check_types(step, mixes_floats)
        for position, info in enumerate(step.inputs):
            _check_scale(f"input {position}", info)
        _check_scale("the output", step.output)


def _check_types(step: Step, mixes_floats: bool) -> None:
    x, *others = step.inputs
    own = (x.GetDataType(),)
    usual = _COMPUTED, _FLOATS if mixes_floats and not x.IsQuantized() else own
    taken, given = _CONVERSIONS.get(step.type, usual)
    _require_type("the input", x, taken)
    _require_type("the output", step.output, given)
    if step.type in (LayerType.Convolution2d, LayerType.DepthwiseConvolution2d):
        weights, *biases = others
        _require_type("the weights", weights, _BYTES if x.GetDataType() in _BYTES else own)
        for bias in biases:
            _require_type("the bias", bias, (DataType.Signed32,) if x.IsQuantized() else _FLOATS)
            _check_scale("the bias", bias, is_quantized=x.IsQuantized())
    else:
        for position, info in enumerate(others, 1):
            _require_type(f"input {position}", info, _COMPUTED)


def _require_type(what: str, info: TensorInfo, types: Collection[DataType]) -> None:
    if info.GetDataType() not in types:
        names = " or ".join(allowed.name for allowed in types)
        raise DTypeError(f"{what} has type {info.GetDataType().name}, but must be {names}")


def _check_scale(what: str, info: TensorInfo, is_quantized: bool = False) -> None:
    scale = info.GetQuantizationScale()
    if (is_quantized or info.IsQuantized()) and not 0 < scale < math.inf:
        raise ArgumentError(
            f"{what} has type {info.GetDataType().name}, so its quantisation scale must be "
            f"positive and finite, got {scale}"
        )
