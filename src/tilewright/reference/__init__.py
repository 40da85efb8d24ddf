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
from tilewright.operations.normalization import BatchNorm, BatchNormBackward
from tilewright.operations.operation import Operation
from tilewright.operations.pad import Pad, PadBackward
from tilewright.operations.pooling import Pool, PoolBackward
from tilewright.operations.reduction import Moments, Reduce, ReduceBackward
from tilewright.reference import convolution, elementwise, normalization, pad, pooling, reduction

__all__: list[str] = []

# Each takes the operation and its inputs by name, and gives its outputs in order.
_DEFINITIONS: Mapping[type[Operation], Callable[[Any, Mapping[str, Array]], list[Array]]] = {
    Conv: convolution.forward,
    ConvBackwardData: convolution.backward_data,
    ConvBackwardWeights: convolution.backward_weights,
    ConvTranspose: convolution.transpose,
    BatchNorm: normalization.forward,
    BatchNormBackward: normalization.backward,
    Elementwise: elementwise.forward,
    ElementwiseBackward: elementwise.backward,
    Pad: pad.forward,
    PadBackward: pad.backward,
    Moments: reduction.moments,
    Pool: pooling.forward,
    PoolBackward: pooling.backward,
    Reduce: reduction.forward,
    ReduceBackward: reduction.backward,
}


def evaluate(operation: Operation, *arrays: Array) -> list[Array]:
    """The operation's results, with all floating-point arithmetic in float64."""
    inputs = {
        name: np.asarray(array, np.float64 if spec.dtype.kind == "f" else spec.dtype)
        for (name, spec), array in zip(operation.inputs.items(), arrays, strict=True)
    }
    with np.errstate(all="ignore"):
        return _DEFINITIONS[type(operation)](operation, inputs)
