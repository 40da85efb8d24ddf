"""Replaces each composite layer whose shapes are known with the layers that it is written in."""

from __future__ import annotations

from tilewright.graph.layers.base import Composite
from tilewright.graph.rewrites.fold_constants import Folder
from tilewright.graph.rewrites.quantizations import product_inputs
from tilewright.graph.structure import Graph, Node


def expand_composites(graph: Graph) -> Graph:
    while any(_is_due(graph, node) for node in graph.nodes):
        folder = Folder(graph._restarted(), product_inputs(graph))
        for node in graph.nodes:
            (folder.expand if _is_due(graph, node) else folder.append)(node)
        graph = folder.finish()
    return graph


def _is_due(graph: Graph, node: Node) -> bool:
    return isinstance(node.layer, Composite) and node.outputs[0] in graph.specs
