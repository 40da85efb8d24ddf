"""The factors and the bias of a convolution or a matrix product."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tilewright.operations.intake import Array
from tilewright.operations.products import SumOfProducts


def factors(operation: SumOfProducts, inputs: Mapping[str, Array]) -> list[Array]:
    """The data and the weights. For integer sums they count steps, so that float64 is exact."""
    names = list(operation.inputs)[:2]
    return [_steps(operation, inputs, n) if operation.sums else inputs[n] for n in names]


def scale_and_add_bias(operation: SumOfProducts, sums: Array, inputs: Mapping[str, Array]) -> None:
    """Turn sums of products of `factors` into real numbers, in place. Their channels are last."""
    bias = inputs.get("bias")
    if operation.sums is not None:
        if bias is not None and operation.sums.takes(operation.inputs["bias"]):
            sums += _steps(operation, inputs, "bias")
            bias = None
        sums *= operation.sums.scales
    if bias is not None:
        sums += bias


def _steps(operation: SumOfProducts, inputs: Mapping[str, Array], name: str) -> Array:
    spec = operation.inputs[name]
    assert spec.quantization is not None
    return np.rint(inputs[name] / spec.quantization.broadcast(spec.ndim)[0])
