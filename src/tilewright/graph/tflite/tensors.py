"""The tensors of a TFLite subgraph, as those of a graph.

A quantised tensor stays its integers. Operators read it through `Dequantize` and write it through
`Quantize`, and the rewrites hand both to the kernels.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilewright.errors import FormatError, UnsupportedError
from tilewright.graph.importing import add_layer
from tilewright.graph.layers.quantization import Dequantize, Quantize
from tilewright.graph.structure import Graph
from tilewright.graph.tflite.parsing import Tensor
from tilewright.operations.intake import Array
from tilewright.operations.quantization import QUANTIZED_TYPES


class Tensors:
    """The graph's names for a subgraph's tensors, by index. Constants join it when first read."""

    def __init__(self, graph: Graph, declared: Sequence[Tensor]) -> None:
        self.graph, self.declared = graph, declared
        self._stored: dict[int, str] = {}
        self._real: dict[int, str] = {}

    def define(self, index: int, name: str) -> None:
        if index in self._stored:
            raise FormatError(f"tensor {self.declared[index].name!r} is defined twice")
        self._stored[index] = name

    def stored(self, index: int) -> str:
        """A tensor in the type that the file declares."""
        if index not in self._stored:
            tensor = self.declared[index]
            if tensor.data is None and 0 not in tensor.shape:
                if tensor.is_variable:
                    raise UnsupportedError("state that lasts from run to run")
                raise FormatError(f"nothing defines tensor {tensor.name!r} before it is read")
            self._stored[index] = self.graph._adopt(tensor.name or "constant", tensor.array())
        return self._stored[index]

    def real(self, index: int) -> str:
        """The real numbers that a quantised tensor stands for, or any other tensor as it is."""
        tensor, stored = self.declared[index], self.stored(index)
        if tensor.quantization and index not in self._real:
            self._real[index] = self.dequantized(stored, *scale_and_zero_point(tensor))
        return self._real.get(index, stored)

    def dequantized(self, q: str, scale: Array, zero_point: Array) -> str:
        numbers = (self.graph._adopt(q, array) for array in (scale, zero_point))
        return str(add_layer(self.graph, f"{q}.real", Dequantize, [q, *numbers], {}, 1))

    def quantized(self, x: str, tensor: Tensor) -> str:
        """Real numbers as a tensor stores them."""
        if not tensor.quantization:
            return x
        label = tensor.name or x
        numbers = (self.graph._adopt(label, array) for array in scale_and_zero_point(tensor))
        return str(add_layer(self.graph, label, Quantize, [x, *numbers], {}, 1))


def scale_and_zero_point(tensor: Tensor) -> tuple[Array, Array]:
    """The quantisation of a tensor, as two arrays that broadcast against it."""
    assert tensor.quantization
    (scales, zero_points, axis), dtype = tensor.quantization, tensor.dtype
    if dtype not in QUANTIZED_TYPES:
        raise UnsupportedError(f"quantised {dtype}")
    # A channel of zeros may have a scale of 0.
    if not (is_valid := np.isfinite(scales) & (scales >= 0)).all():
        raise FormatError(f"tensor {tensor.name!r} has a scale of {scales[~is_valid][0]}")
    if zero_points.size not in (1, scales.size) or (zero_points != zero_points.astype(dtype)).any():
        raise FormatError(
            f"the zero points of tensor {tensor.name!r}, {zero_points[:8].tolist()}, do not fit "
            f"its type {dtype} and its {scales.size} scales"
        )
    shape: tuple[int, ...] = ()
    if scales.size > 1:
        if axis < 0 or tensor.shape[axis : axis + 1] != (scales.size,):
            raise FormatError(
                f"tensor {tensor.name!r} of shape {tensor.shape} cannot have {scales.size} scales "
                f"along axis {axis}"
            )
        shape = (scales.size, *[1] * (len(tensor.shape) - 1 - axis))
    zero_points = np.broadcast_to(zero_points, scales.shape)
    return scales.astype(np.float32).reshape(shape), zero_points.astype(dtype).reshape(shape)
