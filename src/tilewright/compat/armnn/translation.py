"""From Arm NN's layers to our graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tilewright.compat.armnn.descriptors import PadDescriptor
from tilewright.compat.armnn.errors import as_armnn_errors
from tilewright.compat.armnn.expansions import EXPANSIONS
from tilewright.compat.armnn.infos import TensorInfo
from tilewright.compat.armnn.quantization import quantize
from tilewright.compat.armnn.steps import LayerType, Step
from tilewright.graph import Graph, layers
from tilewright.graph.layers.base import View
from tilewright.operations.elements import DType
from tilewright.operations.promotion import Element
from tilewright.operations.quantization import Quantization
from tilewright.operations.specs import Shape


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
    graph._reserve(key for step in steps for key in (step.key, *step.sources))
    tensors: dict[str, str] = {}  # by the key of the step
    for step in steps:
        with as_armnn_errors(str(step)):
            taken = zip(step.sources, step.inputs, strict=False)
            for key, info in [(step.key, step.output)] if step.type == LayerType.Input else taken:
                if key not in tensors:
                    tensors[key] = graph.input(key, info._sizes, info._dtype)
            inputs = [tensors[key] for key in step.sources]
            if step.type == LayerType.Output:
                graph.output(inputs[0], step.key)
            elif step.computes:
                inputs += [graph._adopt("constant", array) for array in step.constants]
                tensors[step.key] = _Builder(graph, step).result(inputs)
    for key in kept:
        graph.output(tensors[key], key)
    return graph


class _Builder:
    """Adds one step. Its expansion has at most one layer that computes, and views around that."""

    def __init__(self, graph: Graph, step: Step) -> None:
        self._graph, self._step = graph, step
        self._element = Element(step.output._dtype, _quantization_of(step.output))

    def result(self, inputs: Sequence[str]) -> str:
        step = self._step
        values = list(map(self._value, inputs, map(_quantization_of, step.inputs)))
        if isinstance(step.descriptor, PadDescriptor) and self._element.quantization:
            # Its value is a stored integer, so it pads the result's own.
            stored = quantize(step.descriptor.m_PadValue, 1, 0, self._element.dtype.name)
            descriptor = replace(step.descriptor, m_PadValue=stored)
            padded: _Value = EXPANSIONS[step.type](self._add, descriptor, self._stored(values[0]))
            return padded.tensor
        return self._stored(EXPANSIONS[step.type](self._apply, step.descriptor, *values)).tensor

    def _apply(self, layer: layers.Layer, *values: _Value) -> _Value:
        if isinstance(layer, View):
            return self._add(layer, *values)._replace(quantization=values[0].quantization)
        return self._add(layer, *map(self._real, values))

    def _real(self, x: _Value) -> _Value:
        if x.quantization is None:
            return x
        return self._add(layers.Dequantize(), x, *self._parameters(x.dtype, x.quantization))

    def _stored(self, y: _Value) -> _Value:
        """A tensor converted to the type of the step's output."""
        dtype, quantization = self._element
        if (y.dtype, y.quantization) == self._element:
            return y
        if quantization is None:
            y = self._real(y)
            return y if y.dtype == dtype else self._add(layers.Cast(dtype.name), y)
        parameters = self._parameters(dtype, quantization)
        return self._add(layers.Quantize(rounding="armnn"), self._real(y), *parameters)

    def _parameters(self, dtype: DType, quantization: Quantization) -> list[_Value]:
        (scale,), (offset,) = quantization.scales, quantization.zero_points
        arrays = np.array(scale, np.float32), np.array(offset, dtype)
        return [self._value(self._graph._adopt("constant", a)) for a in arrays]

    def _add(self, layer: layers.Layer, *values: _Value) -> _Value:
        name = self._step.name or self._step.type.name
        return self._value(self._graph.add(layer, *(value.tensor for value in values), name=name))

    def _value(self, tensor: str, quantization: Quantization | None = None) -> _Value:
        spec = self._graph.specs[tensor]
        return _Value(tensor, spec.shape, spec.dtype, quantization)


def _quantization_of(info: TensorInfo) -> Quantization | None:
    """A tensor's quantisation. Plain integers are always a bias, which has a scale too."""
    if info._dtype.kind == "f":
        return None
    scale, offset = info.GetQuantizationScale(), info.GetQuantizationOffset()
    return Quantization.of("a tensor", scale, offset).fitted("a tensor", (), info._dtype)
