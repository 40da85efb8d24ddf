"""Each operation in plain float64 NumPy: its definition, and the tests' oracle. Private.

Nothing here is shared with the kernels, and nothing here has a fast path.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tilewright.operations.convolution import (
    Conv,
    ConvBackwardData,
    ConvBackwardWeights,
    ConvTranspose,
)
from tilewright.operations.elementwise import Elementwise, ElementwiseBackward
from tilewright.operations.intake import Array
from tilewright.operations.matmul import Matmul, MatmulBackward
from tilewright.operations.normalization import BatchNorm, BatchNormBackward
from tilewright.operations.operation import Operation
from tilewright.operations.pad import Pad, PadBackward
from tilewright.operations.pooling import Pool, PoolBackward
from tilewright.operations.reduction import Moments, Reduce, ReduceBackward
from tilewright.operations.resample import Resample
from tilewright.reference import (
    convolution,
    elementwise,
    matmul,
    normalization,
    pad,
    pooling,
    reduction,
    resample,
)
from tilewright.reference.elements import decode, encode

__all__: list[str] = []

# Each takes the operation and its inputs by name, and gives its outputs in order.
_DEFINITIONS: Mapping[type[Operation], Callable[[Any, Mapping[str, Array]], list[Array]]] = {
    Conv: convolution.forward,
    ConvBackwardData: convolution.backward_data,
    ConvBackwardWeights: convolution.backward_weights,
    ConvTranspose: convolution.backward_data,
    BatchNorm: normalization.forward,
    BatchNormBackward: normalization.backward,
    Elementwise: elementwise.forward,
    ElementwiseBackward: elementwise.backward,
    Matmul: matmul.forward,
    MatmulBackward: matmul.backward,
    Pad: pad.forward,
    PadBackward: pad.backward,
    Moments: reduction.moments,
    Pool: pooling.forward,
    PoolBackward: pooling.backward,
    Reduce: reduction.forward,
    ReduceBackward: reduction.backward,
    Resample: resample.forward,
}


def evaluate(operation: Operation, *arrays: Array) -> list[Array]:
    """The operation's results as real numbers, with all floating-point arithmetic in float64.

    A quantised input is given as its bare integers.
    """
    exact = [name for name in operation._exact if name not in operation._converted]
    inputs = {
        name: np.asarray(array, spec.dtype)
        if name in exact and spec.dtype.kind != "f"
        else decode(array, spec)
        for (name, spec), array in zip(operation.inputs.items(), arrays, strict=True)
    }
    with np.errstate(all="ignore"):
        return _DEFINITIONS[type(operation)](operation, inputs)


def evaluate_stored(operation: Operation, *arrays: Array) -> list[Array]:
    """The results of `evaluate`, rounded to the types of the operation's outputs."""
    pairs = zip(evaluate(operation, *arrays), operation.outputs.values(), strict=True)
    return [encode(result, spec, operation.rounding) for result, spec in pairs]
