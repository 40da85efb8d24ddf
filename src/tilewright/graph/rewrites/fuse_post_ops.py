"""Fuses activations, residual sums and other elementwise steps into the kernel before them."""

from __future__ import annotations

from dataclasses import replace

from tilewright.graph.layers.arithmetic import Elementwise
from tilewright.graph.layers.base import Fusable
from tilewright.graph.structure import Graph, Node
from tilewright.operations.elements import is_float
from tilewright.operations.post_ops import MOST_POST_OPS


def fuse_post_ops(graph: Graph) -> Graph:
    """A fused node takes the later one's place, where all its inputs have been computed."""
    absorbable = graph._sole_producers()
    nodes: dict[str, Node] = {}  # by first result
    for node in graph.nodes:
        source = node.inputs[0] if node.inputs and node.outputs[0] in graph.specs else None
        if source in absorbable and (fused := _fused(graph, nodes[source], node)):
            del nodes[source]
            node = fused
        nodes[node.outputs[0]] = node
    return graph._with_nodes(list(nodes.values()))


def _fused(graph: Graph, before: Node, node: Node) -> Node | None:
    if not isinstance(before.layer, Fusable) or not isinstance(node.layer, Elementwise):
        return None
    post_ops = before.layer.post_ops + node.layer.post_ops
    if len(post_ops) > MOST_POST_OPS or not is_float(graph.specs[node.inputs[0]].dtype):
        return None
    return replace(
        before,
        layer=replace(before.layer, post_ops=post_ops),
        inputs=(*before.inputs, *node.inputs[1:]),
        outputs=(*node.outputs, *before.outputs[1:]),
    )
