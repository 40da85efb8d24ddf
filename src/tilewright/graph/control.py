"""Control flow: layers that hold graphs, and the conditional among them."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterable, Sequence
from copy import copy
from dataclasses import replace
from typing import Any, ClassVar, TypeAlias

import numpy as np

from tilewright.errors import ArgumentError
from tilewright.graph.layers.base import Layer, Specs, as_scalar
from tilewright.graph.structure import Graph, Node
from tilewright.operations.intake import Array
from tilewright.operations.parameters import show
from tilewright.operations.specs import TensorSpec

# Runs a subgraph: from its inputs to new arrays for its outputs, both in order.
Body: TypeAlias = Callable[[Sequence[Array]], Sequence[Array]]


class Subgraph(Graph):
    """A graph that a layer holds. Its inputs take the shapes and types of whatever it is given.

    Nothing in it is inferred as it is built, since a branch that is never taken need not be valid.
    """

    def taking(self, dtypes: Iterable[np.dtype[Any]]) -> Subgraph:
        """The same graph for inputs of these types, for a rewrite to start from."""
        graph, pairs = copy(self), zip(self.inputs.items(), dtypes, strict=True)
        graph.inputs = {name: given._replace(dtype=dtype) for (name, given), dtype in pairs}
        return graph

    def _append(self, node: Node) -> None:
        with node.blamed():
            for tensor in node.reads:
                self._require(tensor, "it reads")
            for name in node.outputs:
                self._define(name, None)
        self.nodes.append(node)


class ControlFlow(Layer, is_saved=False):
    """A layer that runs a subgraph. The tensors that this reads from outside are its last inputs.

    An executor compiles `body` once, and passes it to `run`.
    """

    is_data_dependent = True
    is_foldable = False  # a loop need not end
    holds: ClassVar[tuple[str, ...]]  # the fields that are subgraphs

    def __post_init__(self) -> None:
        graphs = {name: vars(self).pop(name) for name in self.holds}
        if not all(isinstance(graph, Subgraph) for graph in graphs.values()):
            raise ArgumentError(f"{type(self).__name__} needs subgraphs, got {show(graphs)}")
        super().__post_init__()
        vars(self).update(graphs)

    @property
    def subgraphs(self) -> dict[str, Subgraph]:
        return {name: getattr(self, name) for name in self.holds}

    @property
    @abstractmethod
    def body(self) -> Subgraph:
        """The subgraph that runs, once the late fields are settled."""

    @abstractmethod
    def run(self, body: Body, *arrays: Array) -> Sequence[Array]:
        """The results for the layer's inputs. They may be some of those inputs."""

    def infer(self, *inputs: TensorSpec) -> Specs:
        raise NotImplementedError

    def __str__(self) -> str:
        sizes = (f"{name}={len(graph.nodes)} layers" for name, graph in self.subgraphs.items())
        return f"{type(self).__name__}({', '.join(sizes)})"


class If(ControlFlow):
    """The outputs of one of two subgraphs. Each takes all of the layer's inputs."""

    holds = ("then", "otherwise")

    then: Subgraph
    otherwise: Subgraph
    condition: bool = True

    @property
    def body(self) -> Subgraph:
        return self.then if as_scalar("the condition", self.condition) else self.otherwise

    def run(self, body: Body, *arrays: Array) -> Sequence[Array]:
        return body(arrays)


def inlined(node: Node, branch: Subgraph, graph: Graph) -> Graph:
    """A branch under new names of `graph`, which gets its constants. It reads the node's inputs."""
    if len(branch.inputs) != len(node.inputs) or len(branch.outputs) < len(node.outputs):
        raise ArgumentError("its inputs or results are not those of its branch")
    names, part = dict(zip(branch.inputs, node.inputs, strict=True)), Graph()
    names |= {name: graph._adopt(name, array) for name, array in branch.constants.items()}
    for inner in branch.nodes:
        names |= {name: graph._fresh(name) for name in inner.outputs}
        outputs = tuple(names[name] for name in inner.outputs)
        part.nodes.append(replace(inner.renamed(names), outputs=outputs))
    results = (names[tensor] for tensor in branch.outputs.values())
    part.outputs = dict(zip(node.outputs, results, strict=False))
    return part
