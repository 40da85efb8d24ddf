"""From Arm NN's layers to our graph."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tilewright.compat.armnn.errors import as_armnn_errors
from tilewright.compat.armnn.expansions import EXPANSIONS
from tilewright.compat.armnn.infos import TensorInfo
from tilewright.compat.armnn.steps import LayerType, Step
from tilewright.errors import UnsupportedError
from tilewright.graph import Graph, layers
from tilewright.graph.layers.base import Apply
from tilewright.operations.specs import Shape


class _Value(NamedTuple):
    tensor: str
    shape: Shape
    dtype: np.dtype[Any]


def translate(steps: Sequence[Step], kept: Sequence[str] = ()) -> Graph:
    """A graph of valid steps, each after those that it reads.

    It takes whatever they read from elsewhere, and gives their outputs and the results in `kept`.
    """
    graph = Graph()
    graph.reserve(key for step in steps for key in (step.key, *step.sources))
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
                inputs += [graph.adopt(graph.fresh("constant"), array) for array in step.constants]
                tensors[step.key] = _add(graph, step, inputs)
    for key in kept:
        graph.output(tensors[key], key)
    return graph


def _add(graph: Graph, step: Step, inputs: Sequence[str]) -> str:
    def value_of(tensor: str) -> _Value:
        return _Value(tensor, graph.specs[tensor].shape, graph.specs[tensor].dtype)

    def apply(layer: layers.Layer, *values: _Value) -> _Value:
        name = step.name or step.type.name
        tensor = graph.add(layer, *(value.tensor for value in values), name=name)
        return value_of(tensor)

    pairs = zip(inputs, step.inputs, strict=True)
    reals = [_decoded(apply, value_of(tensor), info) for tensor, info in pairs]
    y: _Value = _encoded(apply, EXPANSIONS[step.type](apply, step.descriptor, *reals), step.output)
    return y.tensor


def _decoded(apply: Apply, x: _Value, info: TensorInfo) -> Any:
    if info._dtype.kind != "f":
        raise UnsupportedError(f"tensors of type {info.GetDataType().name} cannot be computed on")
    return x


def _encoded(apply: Apply, y: _Value, info: TensorInfo) -> Any:
    if info._dtype.kind != "f":
        raise UnsupportedError(f"tensors of type {info.GetDataType().name} cannot be computed on")
    return y if y.dtype == info._dtype else apply(layers.Cast(info._dtype.name), y)
