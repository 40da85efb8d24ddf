"""Has kernels read and write quantised integers themselves, where the scales are constant.

A convolution of bytes then sums in int32. Whatever no kernel can take stays as it is written.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from tilewright.errors import Error
from tilewright.graph.algorithms import TRANSFORMS
from tilewright.graph.layers.arithmetic import Elementwise
from tilewright.graph.layers.base import Fusable, Kernel
from tilewright.graph.layers.convolution import Convolution
from tilewright.graph.layers.matmul import Dense
from tilewright.graph.layers.movement import PadKernel
from tilewright.graph.layers.normalization import BatchNorm, GroupNormKernel, LayerNormKernel
from tilewright.graph.layers.pooling import Pool
from tilewright.graph.layers.quantization import Dequantize, OnIntegers, Quantize
from tilewright.graph.layers.reduction import ReduceKernel, Softmax
from tilewright.graph.layers.resize import ResizeKernel
from tilewright.graph.rewrites.fold_constants import Folder
from tilewright.graph.rewrites.quantizations import quantization_of
from tilewright.graph.structure import Graph, Node
from tilewright.operations.elements import range_of
from tilewright.operations.operation import Operation
from tilewright.operations.products import SumOfProducts
from tilewright.operations.promotion import Element
from tilewright.operations.quantization import Quantization

_PRODUCTS = (Convolution, Dense)
_NORMS = (BatchNorm, LayerNormKernel, GroupNormKernel, Softmax)
_SWEEPS = (*_NORMS, Elementwise, Pool, ReduceKernel, PadKernel, ResizeKernel)
_DATA, _WEIGHTS, _BIAS = range(3)
_SLACK = 0.25  # in steps: well short of the half at which rounding turns


class _Integers(NamedTuple):
    """The tensor that stands for a real one."""

    name: str
    quantization: Quantization
    rounding: str = "half_even"  # of the layer that makes it

    @property
    def has_one_scale(self) -> bool:
        return self.quantization.axis is None


def fuse_quantization(graph: Graph) -> Graph:
    if not any(isinstance(node.layer, Quantize | Dequantize) for node in graph.nodes):
        return graph
    sources, targets = _conversions(graph)
    folder, absorbed = Folder(graph._restarted()), set[str]()
    for node in graph.nodes:
        if node.outputs[0] in absorbed:
            continue
        if _undoes(graph, node, sources):
            folder.alias(node.outputs[0], sources[node.inputs[0]].name)
            continue
        options = _options(graph, node, sources, targets) if node.outputs[0] in graph.specs else ()
        fused = next((option for option in options if _is_faithful(graph, option)), node)
        absorbed.update(fused.outputs)
        folder.append(fused)
    return folder.finish()


def _conversions(graph: Graph) -> tuple[dict[str, _Integers], dict[str, _Integers]]:
    """By real tensor: the integers that it is made from, and those that are its only use."""
    sources, targets, reads = {}, {}, graph._reads()
    for node in graph.nodes:
        if quantization := quantization_of(graph, node):
            if isinstance(node.layer, Dequantize):
                sources[node.outputs[0]] = _Integers(node.inputs[0], quantization)
            elif isinstance(node.layer, Quantize) and reads[node.inputs[0]] == 1:
                targets[node.inputs[0]] = _Integers(
                    node.outputs[0], quantization, node.layer.rounding
                )
    return sources, targets


def _undoes(graph: Graph, node: Node, sources: Mapping[str, _Integers]) -> bool:
    """Whether it quantises back to the very integers that its input was made from."""
    if not isinstance(node.layer, Quantize) or not (source := sources.get(node.inputs[0])):
        return False
    spec = graph.specs[source.name]
    is_alike = (
        quantization_of(graph, node) == source.quantization and graph.specs[node.outputs[0]] == spec
    )
    return is_alike and spec.dtype.itemsize <= 2


def _options(
    graph: Graph, node: Node, sources: Mapping[str, _Integers], targets: Mapping[str, _Integers]
) -> Iterator[Node]:
    """Nodes that might take this one's place, the best first."""
    found = {i: sources[name] for i, name in enumerate(node.inputs) if name in sources}
    streamed = {
        position: source
        for position, source in found.items()
        if source.name not in graph.constants
        and source.has_one_scale
        and graph.specs[source.name].dtype.itemsize <= 2
    }
    target = targets.get(node.outputs[0])
    target = target if target and target.has_one_scale else None
    if isinstance(node.layer, _PRODUCTS):
        yield from _product_options(graph, node, found, streamed, target)
    elif isinstance(node.layer, _SWEEPS):
        yield from [_on_integers(graph, node, streamed, target)] if target else []
        yield from [_on_integers(graph, node, streamed)] if streamed else []
    elif quantization := quantization_of(graph, node):
        alone = replace(node, layer=Elementwise(), inputs=node.inputs[:1])
        if isinstance(node.layer, Quantize):
            target = _Integers(node.outputs[0], quantization, node.layer.rounding)
            yield _on_integers(graph, alone, streamed, target)
        elif node.inputs[0] not in graph.constants:
            yield _on_integers(graph, alone, {_DATA: _Integers(node.inputs[0], quantization)})


def _product_options(
    graph: Graph,
    node: Node,
    found: Mapping[int, _Integers],
    streamed: Mapping[int, _Integers],
    target: _Integers | None,
) -> Iterator[Node]:
    if _WEIGHTS not in found:
        return
    weights = {_WEIGHTS: found[_WEIGHTS]}
    is_transformed = isinstance(node.layer, Convolution) and node.layer.algorithm in TRANSFORMS
    if _DATA in found and not is_transformed:
        factors = {**streamed, _DATA: found[_DATA], **weights}
        operation = _operation(graph, _on_integers(graph, node, factors))
        if isinstance(operation, SumOfProducts) and operation.sums:
            if "bias" in operation.inputs and (bias := found.get(_BIAS)):
                spec = graph.specs[bias.name]._changed(quantization=bias.quantization)
                if operation.sums.takes(operation.sums.as_bias(node.name, spec)):
                    factors[_BIAS] = bias
            yield _on_integers(graph, node, factors, target)
            return
    if found[_WEIGHTS].name in graph.constants:  # their float copy then serves every shape
        yield _on_integers(graph, node, weights)


def _on_integers(
    graph: Graph, node: Node, sources: Mapping[int, _Integers], target: _Integers | None = None
) -> Node:
    assert isinstance(node.layer, Kernel)
    inputs = tuple(sources[i].name if i in sources else t for i, t in enumerate(node.inputs))
    reads = tuple(sources[i].quantization if i in sources else None for i in range(len(inputs)))
    if target is None:
        return replace(node, layer=OnIntegers(node.layer, reads), inputs=inputs)
    element = Element(graph.specs[target.name].dtype, target.quantization)
    layer = OnIntegers(_without_idle_bounds(node.layer, element), reads, element, target.rounding)
    return Node(node.name, layer, inputs, (target.name, *node.outputs[1:]))


def _without_idle_bounds(layer: Kernel, result: Element) -> Kernel:
    """A layer less a last ReLU or clip whose bounds round to the ends of the result's range.

    Converters choose the steps after a ReLU so.
    """
    if not isinstance(layer, Fusable) or not layer.post_ops or result.quantization is None:
        return layer
    (kind, numbers), steps = layer.post_ops[-1], result.quantization
    if kind not in ("relu", "clip") or steps.axis is not None:
        return layer
    low, high = (n / steps.scales[0] + steps.zero_points[0] for n in numbers or (0, math.inf))
    least, most = range_of(result.dtype)
    is_idle = low <= least + _SLACK and high >= most - _SLACK and result.dtype.itemsize <= 2
    return replace(layer, post_ops=layer.post_ops[:-1]) if is_idle else layer


def _operation(graph: Graph, node: Node) -> Operation | None:
    """None if the kernel refuses these types, or their sums could overflow."""
    assert isinstance(node.layer, OnIntegers)
    with suppress(Error):
        return node.layer.operation(*(graph.specs[name] for name in node.inputs))
    return None


def _is_faithful(graph: Graph, node: Node) -> bool:
    """Whether it gives the types that the graph has, and rounds as `Quantize` does."""
    assert isinstance(node.layer, OnIntegers)
    if (operation := _operation(graph, node)) is None or operation.rounding != node.layer.rounding:
        return False
    pairs = zip(operation.outputs.values(), node.outputs, strict=True)
    return all(spec.dtype == graph.specs[name].dtype for spec, name in pairs)
