"""Float copies around a float kernel, for types that no kernel converts in registers."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from tilewright.cpu.composite import compose
from tilewright.cpu.context import Context
from tilewright.operations.elements import FLOAT64, DType
from tilewright.operations.elementwise import Elementwise
from tilewright.operations.operation import Operation
from tilewright.operations.pooling import Pool
from tilewright.operations.products import SumOfProducts
from tilewright.operations.promotion import first_input
from tilewright.operations.quantization import WHOLE, Quantization
from tilewright.operations.reduction import Reduce
from tilewright.operations.resize import Resize
from tilewright.operations.specs import TensorSpec
from tilewright.operations.sums import IntegerSums
from tilewright.runtime.parts import in_float_copies
from tilewright.runtime.plan import Declined, Proposal

_NAME = "float copies"


def is_only_way(operation: Operation) -> bool:
    """Whether some array is quantised or stored in a way that the kernels do not cover."""
    allowed: tuple[str, ...] = ()
    _, usual_type = first_input(operation.name, next(iter(operation.inputs.values())))
    if isinstance(operation, Elementwise):
        allowed = ("x", "y")
    elif isinstance(operation, Reduce):
        return any(map(_varies, operation._converted.values()))
    elif isinstance(operation, Resize) and operation.outputs["y"].quantization == WHOLE:
        allowed = ("y",)
    elif operation.compute_type != usual_type:
        return True  # something else asks for wider arithmetic than the data does
    elif isinstance(operation, SumOfProducts) and (sums := operation.sums):
        ((result, spec),) = operation.outputs.items()
        weights = list(operation.inputs)[1]
        allowed = (weights, result) if not _varies(spec) else (weights,)
        if "bias" in operation.inputs and sums.takes(operation.inputs["bias"]):
            allowed += ("bias",)
    return any(
        _varies(spec) or (spec.quantization and spec.dtype.itemsize > 2)
        for name, spec in operation._converted.items()
        if name not in allowed
    )


def propose(operation: Operation, context: Context) -> Iterator[Proposal | Declined]:
    inputs, changes = dict(operation.inputs), dict[str, Any]()
    if isinstance(operation, Pool) and operation._imitates_armnn:
        if not operation.geometry.is_extreme:
            yield Declined(_NAME, "they would not be summed in Arm NN's order")
            return
    elif isinstance(operation, SumOfProducts) and operation.sums:
        if operation.algorithm not in ("auto", "direct"):
            yield Declined(_NAME, "integer sums must be exact", operation.algorithm)
            return
        inputs |= _exact_factors(operation, operation.sums)
        changes["algorithm"] = "direct"

    parts, main = in_float_copies(
        operation, _wide_type(operation), inputs, context.constant, **changes
    )
    for answer in compose(operation, context, parts, main):
        if "algorithm" not in changes or answer.algorithm == "direct":
            yield replace(answer, name=f"{answer.name}, on {_NAME}")


def _wide_type(operation: Operation) -> DType:
    """The type of the copies. Quantised sums are exact in float64, so halves round by the rule."""
    if isinstance(operation, SumOfProducts):
        return FLOAT64 if operation.sums else operation.compute_type
    is_quantized = next(iter(operation.inputs.values())).quantization is not None
    return FLOAT64 if is_quantized and not operation._imitates_armnn else operation.compute_type


def _exact_factors(operation: SumOfProducts, sums: IntegerSums) -> dict[str, TensorSpec]:
    """The factors, with the whole scale of the sums on the weights: each product is then exact."""
    (name, data), (weights, w), *_ = operation.inputs.items()
    assert w.quantization is not None
    scales = sums.scales[: len(w.quantization.scales)]
    return {
        name: data._changed(quantization=Quantization((1.0,), (sums.x_zero_point,))),
        weights: w._changed(quantization=replace(w.quantization, scales=scales)),
    }


def _varies(spec: TensorSpec) -> bool:
    return spec.quantization is not None and spec.quantization.axis is not None
