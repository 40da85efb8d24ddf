"""Puts on kernels the integers whose scale or zero point is computed in the run.

A plan holds its zero points, so a product of bytes x and constant weights w is rearranged:

    (x - zero_point) @ w  =  x @ w - zero_point * column_sums(w)

The last term is a bias of int32, which keeps the sums exact. The scales follow as post-ops, so that
layers of one shape share a plan. `fuse_quantization` then hands the bytes to the kernel.
"""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tilewright.graph.algorithms import TRANSFORMS
from tilewright.graph.layers.arithmetic import SUBTRACT, chain
from tilewright.graph.layers.base import Layer
from tilewright.graph.layers.convolution import Conv
from tilewright.graph.layers.matmul import Dense
from tilewright.graph.layers.movement import PadKernel
from tilewright.graph.layers.quantization import Dequantize, DynamicQuantize, OnIntegers, Quantize
from tilewright.graph.rewrites.patterns import Term, Terms
from tilewright.graph.structure import Graph, Node
from tilewright.operations.convolution import Convolution
from tilewright.operations.elements import FLOAT32, INT32
from tilewright.operations.intake import Array
from tilewright.operations.promotion import Element
from tilewright.operations.quantization import Quantization
from tilewright.operations.sums import LARGEST_SUM
from tilewright.operations.windows import Pads

_ONE, _ZERO = np.array(1, np.float32), np.array(0, np.int32)
_REACH = 255  # the greatest distance of a byte from its zero point
_SCALING = chain("multiply", "multiply")
_TIMES = OnIntegers(chain("multiply"), (None, None), Element(INT32, Quantization((1.0,), (0,))))


class _Product(NamedTuple):
    """A product of bytes that have one scale and one zero point, and of constant bytes."""

    layer: Dense | Conv
    x: Term
    x_scale: Term
    x_zero_point: Term
    w: Term
    w_scale: Array  # it broadcasts against the result
    w_zero_point: Array
    column_sums: Array
    pads: Pads  # along each axis of x, or none


def fuse_dynamic_quantization(graph: Graph) -> Graph:
    decoders = (node for node in graph.nodes if isinstance(node.layer, Dequantize))
    if all(graph.constants.keys() >= {*node.inputs[1:]} for node in decoders):
        return graph
    terms, renamed = Terms(graph := graph._pruned()), dict[str, str]()
    nodes, graph.nodes = graph.nodes, []
    for node in nodes:
        is_known = (spec := graph.specs.get(node.outputs[0])) and spec.size
        if is_known and _Writer(graph, node.name, renamed).rewrite(Term(node.outputs[0], terms)):
            node = replace(graph.nodes.pop(), outputs=node.outputs)
        graph.nodes.append(node)
    return graph._pruned()


class _Writer(NamedTuple):
    """Appends the layers that take the place of one."""

    graph: Graph
    label: str
    renamed: dict[str, str]  # scales that a later tensor repeats

    def rewrite(self, y: Term) -> str | None:
        """The tensor that stands for y, which is the last to be appended, or None."""
        is_single = y.spec.dtype == FLOAT32
        match y:
            case Term("Quantize") if product := _whole_product(y):
                return self._add(Quantize(), self._sums(product), _ONE, _ZERO)
            case Term("Cast", [sums]) if is_single and (product := _whole_product(sums)):
                return self._sums(product)
            case Term(
                "multiply",
                [Term("Cast", [sums]) as real, Term("multiply", [Term(shape=()) as scale, scales])],
            ) if is_single and real.spec == y.spec and _whole_product(sums):
                return self._add(_SCALING, real, scales, scale)
            case Term("Dense" | "Conv", [_, _]) if is_single and (product := _product(y)):
                return self._add(_SCALING, self._sums(product), product.w_scale, product.x_scale)
            case Term("Dequantize", [q, scale, zero_point]) if is_single and _is_dynamic(y):
                if q.spec.dtype.itemsize <= 2:
                    return self._add(chain(SUBTRACT, "multiply"), q, zero_point, scale)
        return None

    def _sums(self, product: _Product) -> str:
        layer, x, zero_point = product.layer, product.x.name, product.x_zero_point.name
        if isinstance(layer, Conv) and product.pads:
            # Zeros are in every range, so they change no scale, and become the zero point.
            padded = self._add(PadKernel(product.pads), product.x.inputs[0])
            self._add(DynamicQuantize(), padded)
            x, scale, zero_point = self.graph.nodes[-1].outputs
            self.renamed[product.x.terms.producers[product.x.name].outputs[1]] = scale
            layer = replace(layer, padding=0)
        factors = (
            (x, np.zeros((), product.x.spec.dtype)),
            (product.w, product.w_zero_point),
            (self._add(_TIMES, -product.column_sums, zero_point), _ZERO),
        )
        return self._add(layer, *(self._add(Dequantize(), q, _ONE, zero) for q, zero in factors))

    def _add(self, layer: Layer, *inputs: Term | Array | str) -> str:
        graph, given = self.graph, (x.name if isinstance(x, Term) else x for x in inputs)
        names = tuple(x if isinstance(x, str) else graph._adopt(self.label, x) for x in given)
        result = graph._fresh(self.label)
        graph._append(Node(self.label, layer, names, (result,)).renamed(self.renamed))
        return result


def _is_dynamic(y: Term) -> bool:
    return any(number.array is None for number in y.inputs[1:])


def _whole_product(y: Term) -> _Product | None:
    """The product whose sums y holds as int32, as MatMulInteger and ConvInteger give them."""
    match y:
        case Term("Quantize", [real, Term(number=1), Term(number=0)]) if y.spec.dtype == INT32:
            product = _product(real)
            if product and product.x_scale.number == 1 and np.all(product.w_scale == 1):
                return product
    return None


def _product(y: Term) -> _Product | None:
    match y:
        case Term(
            "Dense" | "Conv",
            [
                Term("Dequantize", [x, Term(shape=()) as scale, Term(shape=()) as zero]) as data,
                Term("Dequantize", [w, *numbers]) as weights,
            ],
        ) if _is_dynamic(data) and not _is_dynamic(weights) and w.array is not None:
            pass
        case _:
            return None
    layer, rank = y.layer, len(w.shape)
    is_conv = isinstance(layer, Conv)
    is_plain = _is_plain(layer) if is_conv else rank == 2
    if layer.post_ops or not is_plain or not x.spec.dtype.itemsize == w.spec.dtype.itemsize == 1:
        return None
    depth_axes = tuple(range(1, rank)) if is_conv else (0,)
    w_scale, w_zero = (np.array(number.array, ndmin=rank) for number in numbers)
    if not w.spec.size or any(n.shape[axis] != 1 for n in (w_scale, w_zero) for axis in depth_axes):
        return None

    totals = w.array.sum(depth_axes, np.int64)
    depth = w.spec.size // len(totals)
    column_sums = totals - depth * w_zero.ravel().astype(np.int64)
    if _REACH * (depth * _REACH + abs(column_sums).max()) > LARGEST_SUM:
        return None
    pads = _pads(layer, data, weights) if is_conv else ()
    if pads and not (_quantizes(x, zero) and min(map(min, pads)) >= 0):
        return None
    w_scale = w_scale.reshape(-1, *[1] * (rank - 2))
    w_zero = np.array(w_zero.flat[0]) if np.all(w_zero == w_zero.flat[0]) else w_zero
    return _Product(layer, x, scale, zero, w, w_scale, w_zero, column_sums.astype(INT32), pads)


def _is_plain(conv: Conv) -> bool:
    """Whether it lies and pads as ONNX's does, and may sum in integers."""
    settings = conv.layout, conv.weights_layout, conv.padding_mode
    return settings == ("channels_first", None, "zeros") and conv.algorithm not in TRANSFORMS


def _pads(conv: Conv, x: Term, w: Term) -> Pads:
    operation = conv.operation(x.spec, w.spec)
    assert isinstance(operation, Convolution)
    pads = tuple((slide.before, slide.after) for slide in operation.geometry.slides)
    return ((0, 0), (0, 0), *pads) if any(map(any, pads)) else ()


def _quantizes(x: Term, zero_point: Term) -> bool:
    """Whether one `DynamicQuantize` gives both."""
    return x.kind == "DynamicQuantize" and x.terms.producers[x.name].outputs[2] == zero_point.name
