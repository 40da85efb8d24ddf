"""The shapes and the types that a layer must have, on any backend."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Any

from tilewright.compat.armnn.enums import DataType
from tilewright.compat.armnn.errors import as_armnn_errors
from tilewright.compat.armnn.infos import TensorInfo
from tilewright.compat.armnn.kinds import BYTES, FLOATS, Reads, Types
from tilewright.compat.armnn.steps import Step
from tilewright.errors import ArgumentError, DTypeError, ShapeError
from tilewright.graph.layers import Layer
from tilewright.graph.layers.base import bundled
from tilewright.operations.specs import Shape, TensorSpec

_PLAIN = (DataType.Signed32, DataType.Boolean)


def inferred_shapes(step: Step, shapes: Sequence[Shape]) -> list[Shape]:
    """The shapes of the step's results, for inputs and constants of these shapes."""

    def apply(layer: Layer, *inputs: Any, results: int = 1) -> Any:
        return bundled(layer.infer(*(TensorSpec(x.shape, x.dtype) for x in inputs))[:results])

    with as_armnn_errors(str(step)):
        if not all(shapes):
            raise ShapeError("the shape of an input has not been set")
        specs = [
            TensorSpec(shape, "int32" if _taken(step, i) == (DataType.Signed32,) else "float32")
            for i, shape in enumerate(shapes)
        ]
        return [y.shape for y in step.expand(apply, *specs)]


def validate(step: Step, *, mixes_floats: bool = False) -> None:
    """Raise unless a step is valid. With `mixes_floats`, its result may be Float16 for Float32."""
    if step.graph:  # its parser has checked it
        return
    shapes = [info._sizes for info in step.inputs or step.outputs]
    shapes = inferred_shapes(step, shapes) if step.computes else shapes
    with as_armnn_errors(str(step)):
        for slot, (info, shape) in enumerate(zip(step.outputs, shapes, strict=True)):
            _check_shape(f"output slot {slot}", info, shape)
        if step.computes:
            _check_types(step, mixes_floats)
        for position, info in enumerate(step.inputs):
            _check_scale(f"input {position}", info)
        for info in step.outputs:
            _check_scale("the output", info)


def _check_shape(slot: str, info: TensorInfo, shape: Shape) -> None:
    if not info._sizes:
        wanted = f"; its shape would be {shape}" if shape else ""
        raise ShapeError(f"no TensorInfo has been set on its {slot}{wanted}")
    if info._sizes != shape:
        raise ShapeError(
            f"the shape {info._sizes} that is set on its {slot} does not match "
            f"the inferred shape {shape}"
        )


def _taken(step: Step, position: int) -> Types:
    return step.kind.takes[min(position, len(step.kind.takes) - 1)]


def _check_types(step: Step, mixes_floats: bool) -> None:
    x, *others = step.inputs
    own = (x.GetDataType(),)
    _require_type("the input", x, _taken(step, 0))
    may_change = mixes_floats and own[0] in FLOATS and step.kind.reads != Reads.BITS
    for info in step.outputs:
        _require_type("the output", info, step.kind.gives or (FLOATS if may_change else own))
    if step.kind.has_weights:
        weights, *biases = others
        _require_type("the weights", weights, BYTES if own[0] in BYTES else own)
        for bias in biases:
            _require_type("the bias", bias, (DataType.Signed32,) if x.IsQuantized() else FLOATS)
            _check_scale("the bias", bias, is_quantized=x.IsQuantized())
        return
    for position, info in enumerate(others, 1):
        types = _taken(step, position)
        if types == _taken(step, 0):  # plain integers and booleans go only with their own type
            types = tuple(t for t in types if t == own[0] or {t, *own}.isdisjoint(_PLAIN))
        _require_type(f"input {position}", info, types)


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
