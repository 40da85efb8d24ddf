"""Has the blocks of an encoder share one mask, so that no NumPy step lies between them."""

from __future__ import annotations

from tilewright.graph.layers.encoders import PaddingMask
from tilewright.graph.structure import Graph, Node


def share_masks(graph: Graph) -> Graph:
    latest, names = dict[tuple[str, ...], Node](), dict[str, str]()
    for node in graph.nodes:
        if isinstance(node.layer, PaddingMask):
            if (earlier := latest.get(node.inputs)) and earlier.layer == node.layer:
                names[node.outputs[0]] = earlier.outputs[0]
            else:
                latest[node.inputs] = node
    return graph._with_nodes([node.renamed(names) for node in graph.nodes]) if names else graph
