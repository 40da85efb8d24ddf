"""Has kernels write straight into the concatenation that reads them, so that it costs nothing.

Each piece takes the strides of the whole. One that cannot be written there is copied.
"""

from __future__ import annotations

from dataclasses import replace

from tilewright.graph.layers.base import Kernel, View
from tilewright.graph.layers.copying import Copy, Joined
from tilewright.graph.layers.movement import Concat
from tilewright.graph.structure import Graph, Node
from tilewright.operations.specs import TensorSpec


def join_in_place(graph: Graph) -> Graph:
    """Takes a graph whose memory orders are settled."""
    graph = graph._pruned()
    # A view's strides were worked out from those that its input has now.
    viewed = {node.inputs[0] for node in graph.nodes if isinstance(node.layer, View)}
    movable = {
        node.outputs[0]
        for node in graph.nodes
        if isinstance(node.layer, Kernel | Concat) and len(node.outputs) == 1
    } - viewed
    nodes: list[Node] = []
    for node in reversed(graph.nodes):  # a whole may itself be a piece of a later one
        whole = graph.specs.get(node.outputs[0])
        if isinstance(node.layer, Concat) and whole is not None and whole.size:
            nodes += reversed(_joined(graph, node, Joined(node.layer.axis), movable))
        else:
            nodes.append(node)
    return graph._with_nodes(nodes[::-1])


def _joined(graph: Graph, node: Node, layer: Joined, movable: set[str]) -> list[Node]:
    specs, copies, pieces = graph.specs, [], []
    whole = specs[node.outputs[0]]
    for name in (name for name in node.inputs if specs[name].size):
        piece, spec = name, specs[name]
        if name in movable and spec == TensorSpec(spec.shape, spec.dtype, whole.order):
            movable.remove(name)
        else:
            piece = graph._fresh(node.name)
            copies.append(Node(node.name, Copy(), (name,), (piece,)))
        specs[piece] = TensorSpec(spec.shape, spec.dtype, strides=whole.steps)
        pieces.append(piece)
    return [*copies, replace(node, layer=layer, inputs=tuple(pieces))]
