"""From Arm NN's layers to our graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tilewright.compat.armnn.descriptors import PadDescriptor
from tilewright.compat.armnn.errors import as_armnn_errors
from tilewright.compat.armnn.infos import TensorInfo
from tilewright.compat.armnn.kinds import Reads
from tilewright.compat.armnn.quantization import quantize
from tilewright.compat.armnn.steps import Step
from tilewright.graph import Graph, layers
from tilewright.graph.layers.base import View, bundled
from tilewright.operations.elements import DType
from tilewright.operations.intake import Array
from tilewright.operations.quantization import Quantization
from tilewright.operations.specs import Shape

_BIAS = 2  # its place among the inputs of a layer with weights


class _Value(NamedTuple):
    tensor: str
    shape: Shape
    dtype: DType
    quantization: Quantization | None = None


def translate(steps: Sequence[Step], kept: Sequence[str] = ()) -> Graph:
    """A graph of valid steps, each after those that it reads.

    It takes whatever they read from elsewhere, and gives their outputs and the results in `kept`.
    """
    graph = Graph()
    graph._reserve(key for step in steps for key in (*step.keys, *step.sources))
    tensors: dict[str, str] = {}  # by the steps' keys
    for step in steps:
        with as_armnn_errors(str(step)):
            taken = zip(step.sources, step.inputs, strict=False)
            for key, info in [(step.key, step.output)] if step.type == "Input" else taken:
                if key not in tensors:
                    tensors[key] = graph.input(key, info._sizes, info._dtype)
            inputs = [tensors[key] for key in step.sources]
            if step.type == "Output":
                graph.output(inputs[0], step.key)
            elif step.graph:
                tensors.update(zip(step.keys, inline(graph, step.graph, inputs), strict=True))
            elif step.computes:
                inputs += [graph._adopt("constant", array) for array in step.constants]
                tensors.update(zip(step.keys, _Builder(graph, step).results(inputs), strict=True))
    for key in kept:
        graph.output(tensors[key], key)
    return graph


def inline(graph: Graph, part: Graph, inputs: Sequence[str]) -> list[str]:
    """Add the layers of another graph on these inputs, and return the tensors of its outputs."""
    names = dict(zip(part.inputs, inputs, strict=True))
    names |= {name: graph._adopt(name, array) for name, array in part.constants.items()}
    for node in part.nodes:
        names |= {name: graph._fresh(name) for name in node.outputs}
        graph._append(
            replace(node.renamed(names), outputs=tuple(map(names.__getitem__, node.outputs)))
        )
    return [names[tensor] for tensor in part.outputs.values()]


class _Builder:
    """Adds one step, with the conversions between its quantised tensors and real numbers."""

    def __init__(self, graph: Graph, step: Step) -> None:
        self._graph, self._step = graph, step

    def results(self, inputs: Sequence[str]) -> list[str]:
        step, reads = self._step, self._step.kind.reads
        values = [
            self._value(tensor, _quantization_of(info, step.kind.has_weights and i == _BIAS))
            for i, (tensor, info) in enumerate(zip(inputs, step.inputs, strict=True))
        ]
        if reads == Reads.REALS:
            pairs = zip(step.expand(self._apply, *values), step.outputs, strict=True)
            return [self._stored(y, info).tensor for y, info in pairs]
        if reads == Reads.RESULTS:  # plain integers, such as indices, stay as they are
            values = [x if x.dtype == np.int32 else self._stored(x, step.output) for x in values]
        if isinstance(step.descriptor, PadDescriptor) and step.output.IsQuantized():
            stored = quantize(step.descriptor.m_PadValue, 1, 0, step.output._dtype.name)
            step = replace(step, descriptor=replace(step.descriptor, m_PadValue=stored))
        return [y.tensor for y in step.expand(self._add, *values)]

    def _apply(self, layer: layers.Layer, *inputs: _Value | Array, results: int = 1) -> Any:
        values = [x if isinstance(x, _Value) else self._constant(x) for x in inputs]
        if isinstance(layer, View):
            return self._add(layer, *values)._replace(quantization=values[0].quantization)
        return self._add(layer, *map(self._real, values), results=results)

    def _real(self, x: _Value) -> _Value:
        if x.quantization is None:
            return x
        y: _Value = self._add(layers.Dequantize(), x, *self._parameters(x.dtype, x.quantization))
        return y

    def _stored(self, y: _Value, info: TensorInfo) -> _Value:
        """A tensor converted to the type and the scale of an output."""
        dtype, quantization = info._dtype, _quantization_of(info)
        if (y.dtype, y.quantization) == (dtype, quantization):
            return y
        y = self._real(y)
        if quantization is not None:
            y = self._add(layers.Quantize("armnn"), y, *self._parameters(dtype, quantization))
        return y if y.dtype == dtype else self._add(layers.Cast(dtype.name), y)

    def _parameters(self, dtype: DType, quantization: Quantization) -> list[_Value]:
        (scale,), (offset,) = quantization.scales, quantization.zero_points
        return [
            self._constant(np.array(scale, np.float32)),
            self._constant(np.array(offset, dtype)),
        ]

    def _constant(self, array: Array) -> _Value:
        return self._value(self._graph._adopt("constant", array))

    def _add(self, layer: layers.Layer, *values: _Value, results: int = 1) -> Any:
        name, inputs = self._step.name or self._step.type, (value.tensor for value in values)
        tensors = self._graph.add_several(layer, *inputs, results=results, name=name)
        return bundled(list(map(self._value, tensors)))

    def _value(self, tensor: str, quantization: Quantization | None = None) -> _Value:
        spec = self._graph.specs[tensor]
        return _Value(tensor, spec.shape, spec.dtype, quantization)


def _quantization_of(info: TensorInfo, is_bias: bool = False) -> Quantization | None:
    """A tensor's quantisation. Plain integers have one only as a bias."""
    if not (info.IsQuantized() or (is_bias and info._dtype.kind == "i")):
        return None
    scale, offset = info.GetQuantizationScale(), info.GetQuantizationOffset()
    return Quantization.of("a tensor", scale, offset).fitted("a tensor", (), info._dtype)
