"""What rewrites need to know of a graph's quantised tensors."""

from __future__ import annotations

from contextlib import suppress

import numpy as np

from tilewright.errors import Error
from tilewright.graph.layers.base import View
from tilewright.graph.layers.convolution import Convolution
from tilewright.graph.layers.matmul import Dense, Gemm, MatMul
from tilewright.graph.layers.quantization import Dequantize, Quantize
from tilewright.graph.structure import Graph, Node
from tilewright.operations.elements import FLOAT32, FLOAT64
from tilewright.operations.quantization import Quantization


def quantization_of(graph: Graph, node: Node) -> Quantization | None:
    """The quantisation of a conversion, if kernels can take its scale and its zero point."""
    if not isinstance(node.layer, Quantize | Dequantize) or node.outputs[0] not in graph.specs:
        return None
    if not graph.constants.keys() >= {*node.inputs[1:]}:
        return None
    scale, zero_point = np.broadcast_arrays(*(graph.constants[name] for name in node.inputs[1:]))
    axes = [axis - scale.ndim for axis, size in enumerate(scale.shape) if size != 1]
    if len(axes) > 1 or scale.dtype not in (FLOAT32, FLOAT64):
        return None
    with suppress(Error):
        quantization = Quantization.of(node.name, scale.ravel(), zero_point.ravel(), *axes)
        if np.array_equal(quantization.scales, scale.ravel()):
            return quantization.fitted(
                node.name, graph.specs[node.inputs[0]].shape, zero_point.dtype
            )
    return None


def product_inputs(graph: Graph) -> set[str]:
    """The tensors that a convolution or a matrix product reads, perhaps through views."""
    found: set[str] = set()
    for node in reversed(graph.nodes):
        leads_there = isinstance(node.layer, View) and not found.isdisjoint(node.outputs)
        if leads_there or isinstance(node.layer, Convolution | Dense | MatMul):
            found.update(node.inputs)
        elif isinstance(node.layer, Gemm):
            found.update(node.inputs[:2])
    return found
