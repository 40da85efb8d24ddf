"""Computes ahead whatever follows from constants and shapes, and drops layers that do nothing."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np

from tilewright.graph.algorithms import preferring
from tilewright.graph.control import If, inlined
from tilewright.graph.layers.arithmetic import Cast
from tilewright.graph.layers.base import View, stand_in
from tilewright.graph.layers.movement import Concat, Pad
from tilewright.graph.layers.quantization import Dequantize
from tilewright.graph.layers.views import Expand, Identity, Reshape
from tilewright.graph.rewrites.quantizations import product_inputs, quantization_of
from tilewright.graph.structure import Graph, Node, compact
from tilewright.operations.intake import Array
from tilewright.planning.lookup import CPU

# What folding may add to a model's constants. Anything more is computed in each run.
_MOST_GROWTH_BYTES = 256 << 20
# Folded results are saved, so they must suit whatever algorithm the model is loaded with.
_DIRECT = preferring(CPU, "direct")


class Folder:
    """Appends nodes to a graph, unless they need not run.

    Quantised weights among the tensors in `kept` stay integers, for a kernel to take.
    """

    def __init__(self, graph: Graph, kept: Collection[str] = ()) -> None:
        self.graph, self._kept = graph, set(kept)
        self._aliases: dict[str, str] = {}
        self._room = _MOST_GROWTH_BYTES + sum(map(_stored_bytes, graph.constants.values()))

    def append(self, node: Node) -> Node:
        """Returns the node as it was appended, with all its results named."""
        self.graph._append(node.renamed(self._aliases))
        node = self.graph.nodes[-1]
        if isinstance(node.layer, If) and not node.late:
            self._inline(node, node.layer)
        elif self._does_nothing(node):
            self.alias(node.outputs[0], node.inputs[0])
        elif self._can_fold(node):
            self._fold(node)
        return node

    def alias(self, name: str, tensor: str) -> None:
        self._aliases[name] = self._aliases.get(tensor, tensor)

    def finish(self) -> Graph:
        graph = self.graph
        graph.outputs = {name: self._aliases.get(t, t) for name, t in graph.outputs.items()}
        return graph._pruned()

    def _inline(self, node: Node, layer: If) -> None:
        """Put the chosen branch in the place of a conditional."""
        self.graph.nodes.pop()
        with node.blamed():
            branch = inlined(node, layer.body, self.graph)
        self._kept |= product_inputs(branch)
        for inner in branch.nodes:
            self.append(inner)
        for name, tensor in branch.outputs.items():
            self.alias(name, tensor)

    def _does_nothing(self, node: Node) -> bool:
        if len(node.inputs) != 1 or len(node.outputs) != 1:
            return False
        before, after = (self.graph.specs.get(name) for name in (*node.inputs, *node.outputs))
        is_unchanged = after is not None and before == after
        is_plain = isinstance(node.layer, Cast | Reshape | Expand | Concat) or (
            isinstance(node.layer, Pad) and not np.any(node.layer.widths)
        )
        return isinstance(node.layer, Identity) or (is_plain and is_unchanged)

    def _can_fold(self, node: Node) -> bool:
        unread, graph = node.layer.ignores_values_of, self.graph
        if not node.layer.is_foldable:
            return False
        if node.late or not all(
            name in (graph.specs if position in unread else graph.constants)
            for position, name in enumerate(node.inputs)
        ):
            return False
        if isinstance(node.layer, Dequantize) and node.outputs[0] in self._kept:
            return quantization_of(graph, node) is None
        if node.layer.is_data_dependent:
            return sum(graph.specs[name].nbytes for name in node.inputs) * 64 <= self._room
        size = sum(graph.specs[name].nbytes for name in node.outputs)
        return isinstance(node.layer, View) or size <= self._room

    def _fold(self, node: Node) -> None:
        constants, specs = self.graph.constants, self.graph.specs
        arrays = [constants[t] if t in constants else stand_in(specs[t]) for t in node.inputs]
        with node.blamed(), np.errstate(all="ignore"):
            results = node.layer.evaluate(_DIRECT, *arrays)
            for name, result in zip(node.outputs, results, strict=True):
                self.graph._fix(name, result)
                if not any(np.may_share_memory(result, array) for array in arrays):
                    self._room -= _stored_bytes(result)
        self.graph.nodes.pop()


def fold_constants(graph: Graph, shapes: Mapping[str, Sequence[int]] | None = None) -> Graph:
    """`shapes` fixes those of inputs, so that arithmetic on them can be folded too."""
    folder = Folder(graph._restarted(shapes), product_inputs(graph))
    for node in graph._pruned().nodes:
        folder.append(node)
    return folder.finish()


def _stored_bytes(array: Array) -> int:
    return compact(array).nbytes
