"""Replaces each composite layer whose shapes are known with the layers that it is written in."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tilewright.graph.layers.base import Composite, Layer, as_results, bundled
from tilewright.graph.rewrites.fold_constants import Folder
from tilewright.graph.rewrites.quantizations import product_inputs
from tilewright.graph.structure import Graph, Node
from tilewright.operations.specs import Shape


@dataclass(frozen=True)
class _Tensor:
    name: str
    shape: Shape
    ndim: int
    dtype: np.dtype[Any]


def expand_composites(graph: Graph) -> Graph:
    folder = Folder(graph._restarted(), product_inputs(graph))
    for node in graph.nodes:
        if isinstance(node.layer, Composite) and node.outputs[0] in graph.specs:
            inputs = [_tensor(graph, name) for name in node.inputs]
            results = as_results(_apply(folder, node.name, node.layer, *inputs))
            for name, result in zip(node.outputs, results, strict=True):
                folder.alias(name, _name(folder.graph, node.name, result))
        else:
            folder.append(node)
    return folder.finish()


def _apply(folder: Folder, label: str, layer: Layer, *values: Any) -> Any:
    if isinstance(layer, Composite):
        return layer.expand(partial(_apply, folder, label), *values)
    graph = folder.graph
    inputs = tuple(_name(graph, label, value) for value in values)
    node = folder.append(Node(label, layer, inputs, (graph._fresh(label),)))
    return bundled([_tensor(graph, name) for name in node.outputs])


def _tensor(graph: Graph, name: str) -> _Tensor:
    spec = graph.specs[name]
    return _Tensor(name, spec.shape, spec.ndim, spec.dtype)


def _name(graph: Graph, label: str, value: Any) -> str:
    return value.name if isinstance(value, _Tensor) else graph._adopt(label, value)
