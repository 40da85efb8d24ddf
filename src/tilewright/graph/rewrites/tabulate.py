"""Turns elementwise work on one tensor of bytes into a table of its 256 results.

The layers' own kernels fill the table, so no result changes. A chain such as x * sigmoid(x) is one
table, with the rounding between its steps.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tilewright.graph.algorithms import DIRECT
from tilewright.graph.layers.arithmetic import Elementwise
from tilewright.graph.layers.quantization import Lookup, OnIntegers
from tilewright.graph.structure import Graph, Node
from tilewright.operations.intake import Array
from tilewright.operations.lookup import ENTRIES
from tilewright.symbolic.traces import is_symbolic


class _Function(NamedTuple):
    """A tensor as a function of another."""

    source: str
    table: Array


def tabulate(graph: Graph) -> Graph:
    if not any(isinstance(node.layer, OnIntegers) for node in graph.nodes):
        return graph
    graph, nodes, functions = graph._pruned(), [], dict[str, _Function]()
    for node in graph.nodes:
        if function := _function_of(graph, node, functions):
            functions[node.outputs[0]] = function
            inputs = (function.source, graph._adopt(node.name, function.table))
            node = Node(node.name, Lookup(), inputs, node.outputs)
        nodes.append(node)
    return graph._with_nodes(nodes)


def _function_of(graph: Graph, node: Node, known: dict[str, _Function]) -> _Function | None:
    layer, specs = node.layer, graph.specs
    if not (isinstance(layer, OnIntegers) and isinstance(layer.kernel, Elementwise)):
        return None
    quantizations = (*layer.reads, layer.writes and layer.writes.quantization)
    if any(each and each.axis is not None for each in quantizations):
        return None
    streamed = [name for name in node.inputs if graph._scalar(name) is None]
    sources = {known[name].source if name in known else name for name in streamed}
    are_bytes = all(specs[t].dtype.name in ("int8", "uint8") for t in (*streamed, *node.outputs))
    if len(sources) != 1 or not are_bytes or node.inputs[0] not in streamed or is_symbolic(layer):
        return None
    (source,) = sources
    every_byte = np.arange(ENTRIES, dtype=np.uint8).view(specs[source].dtype)
    columns = {name: known[name].table if name in known else every_byte for name in streamed}
    arrays = (columns[t] if t in columns else graph.constants[t].reshape(()) for t in node.inputs)
    return _Function(source, layer.evaluate(DIRECT, *arrays)[0])
