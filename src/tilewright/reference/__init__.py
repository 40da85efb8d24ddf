"""Each operation in plain float64 NumPy: its definition, and the tests' oracle. Private.

Nothing here is shared with the kernels, and nothing here has a fast path.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tilewright.operations.intake import Array
from tilewright.operations.operation import Operation
from tilewright.reference import (
    attention,
    convolution,
    dynamic_quantization,
    elementwise,
    lookup,
    matmul,
    normalization,
    pad,
    pooling,
    reduction,
    resize,
    softmax,
)
from tilewright.reference.elements import decode, encode

__all__: list[str] = []

# By an operation's name. Each takes it and its inputs by name, and gives its outputs in order.
_DEFINITIONS: Mapping[str, Callable[[Any, Mapping[str, Array]], list[Array]]] = {
    "attention": attention.forward,
    "attention_backward": attention.backward,
    "conv": convolution.forward,
    "conv_backward": convolution.backward,
    "conv_backward_data": convolution.backward_data,
    "conv_backward_weights": convolution.backward_weights,
    "conv_transpose": convolution.backward_data,
    "conv_transpose_backward": convolution.transpose_backward,
    "batch_norm": normalization.forward,
    "batch_norm_backward": normalization.backward,
    "dynamic_quantize": dynamic_quantization.forward,
    "elementwise": elementwise.forward,
    "elementwise_backward": elementwise.backward,
    "group_norm": normalization.samples_forward,
    "group_norm_backward": normalization.samples_backward,
    "layer_norm": normalization.samples_forward,
    "layer_norm_backward": normalization.samples_backward,
    "lookup": lookup.forward,
    "matmul": matmul.forward,
    "matmul_backward": matmul.backward,
    "pad": pad.forward,
    "pad_backward": pad.backward,
    "moments": reduction.moments,
    "pool": pooling.forward,
    "pool_backward": pooling.backward,
    "reduce": reduction.forward,
    "reduce_backward": reduction.backward,
    "resize": resize.forward,
    "resize_backward": resize.backward,
    "softmax": softmax.forward,
    "softmax_backward": softmax.backward,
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
        return _DEFINITIONS[operation.name](operation, inputs)


def evaluate_stored(operation: Operation, *arrays: Array) -> list[Array]:
    """The results of `evaluate`, rounded to the types of the operation's outputs."""
    pairs = zip(evaluate(operation, *arrays), operation.outputs.values(), strict=True)
    return [encode(result, spec, operation.rounding) for result, spec in pairs]
