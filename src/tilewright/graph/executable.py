"""A rewritten graph as sequences of steps, and those with the sizes of one run."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from tilewright.cpu.threading.program import loading_together
from tilewright.graph.binding import Binder, Work
from tilewright.graph.layers.base import View
from tilewright.graph.layers.copying import Copy, Joined
from tilewright.graph.layers.views import Split
from tilewright.graph.limits import require_memory
from tilewright.graph.memory import Weights, Workspace
from tilewright.graph.structure import Graph, Node
from tilewright.language.bounded import BoundedCache
from tilewright.language.llvm import lock
from tilewright.operations.elements import DType
from tilewright.operations.intake import Array
from tilewright.operations.specs import Order, Shape, TensorSpec, dense
from tilewright.runtime import sequence, steps
from tilewright.runtime.arrays import copy_as, lies_as, new_array
from tilewright.runtime.engine import Engine
from tilewright.runtime.steps import Constant, Step, Temporary, Tensor
from tilewright.symbolic.sizes import is_same
from tilewright.symbolic.traces import Formula, Trace
from tilewright.symbolic.trees import mapped, structure

# It is called with None before the first node, and with each node at its end.
Watch: TypeAlias = Callable[[Node | None], None]
# It makes an uninitialised dense array, from a shape, a type and strides in bytes.
Allocate: TypeAlias = Callable[[Shape, DType, Shape], Array]

_MOST_SEQUENCES = 16


class Executable:
    """The nodes of known shape in a graph that `rewrites.optimize` gave under a trace.

    A run gives new arrays for the `results`: tensors, each in the memory order given with it,
    or else in its own.
    """

    def __init__(
        self,
        graph: Graph,
        results: Sequence[tuple[str, Order | None]],
        trace: Trace,
        engine: Engine,
        weights: Weights,
    ) -> None:
        self.graph, self._trace, self._weights = graph, trace, weights
        self._specs, specs = dict(graph.specs), graph.specs
        self._nodes = [node for node in graph.nodes if node.outputs[0] in specs]
        self._results = [
            dense(specs[name]) if order is None else specs[name]._changed(order=order)
            for name, order in results
        ]
        self._tensors, self._arguments, self._exports = self._place([name for name, _ in results])

        binders: dict[Hashable, Binder] = {}
        self._binder_of: dict[str, Binder] = {}  # by the node's first result
        for node in (*self._nodes, *self._exports):
            if not isinstance(node.layer, View | Joined):
                sides = (
                    [self._specs[t] for t in node.inputs],
                    [self._specs[t] for t in node.outputs],
                )
                constant = [i for i, name in enumerate(node.inputs) if name in graph.constants]
                if (key := structure((node.layer, sides, constant))) not in binders:
                    binders[key] = Binder(node, sides, constant, engine, trace)
                self._binder_of[node.outputs[0]] = binders[key]
        self._binders = list(binders.values())
        self._copies: dict[Hashable, Array] = {}
        self._sequences: BoundedCache[Hashable, tuple[sequence.Sequence, Formula]]
        self._sequences = BoundedCache(_MOST_SEQUENCES)

    def sized(self, values: Sequence[int], is_watched: bool = False) -> Sized:
        """What runs for values of the symbols that pass the trace's guards."""
        with loading_together():
            found = [binder.at(values) for binder in self._binders]
        works = dict(zip(self._binders, [work for work, _ in found], strict=True))
        key = (is_watched, *[work.form for work, _ in found])
        if (known := self._sequences.get(key)) is None:
            self._sequences.put(key, known := self._sequence(works, values, is_watched))
        order, formula = known
        numbers = formula(values)
        assert numbers is not None
        layout, results, other_bytes = numbers
        require_memory("a run", layout[0] + other_bytes)
        pairs = zip(self._binders, found, strict=True)
        arguments = [work.argument(own) for binder, (work, own) in pairs if binder.argument]
        return Sized(self, values, works, order, sequence.Layout(*layout), results, arguments)

    def _place(self, results: Sequence[str]) -> tuple[dict[str, Tensor], list[Tensor], list[Node]]:
        """Each tensor of the sequence, its arguments, and the copies that fill some results.

        A result that is all of a temporary takes that one's place, and needs no copy.
        """
        graph, specs, places = self.graph, self._specs, _places(self._specs, self._nodes)
        tensors = {name: Tensor() for name in graph.inputs}
        arguments, exports = list(tensors.values()), []
        tensors |= {name: Constant(array) for name, array in graph.constants.items()}
        for name, spec in zip(results, self._results, strict=True):
            root, offset = places.get(name, (name, 0))
            is_whole = is_same(offset, 0) and is_same(spec.size, specs[root].size)
            arguments.append(result := Tensor())
            if root not in tensors and is_whole and structure(spec) == structure(specs[name]):
                tensors[root] = result if root == name else steps.View(result, 0, specs[root])
            else:
                exports.append(Node(name, Copy(), (name,), (copy := graph._fresh(name),)))
                tensors[copy], specs[copy] = result, spec
        for name in (name for node in self._nodes for name in node.outputs if name not in places):
            tensors.setdefault(name, Temporary(specs[name]))
        for name, (root, offset) in places.items():
            tensors[name] = steps.View(tensors[root], offset, specs[name])
        return tensors, arguments, exports

    def _sequence(
        self, works: Mapping[Binder, Work], values: Sequence[int], is_watched: bool
    ) -> tuple[sequence.Sequence, Formula]:
        """The sequence for works of these forms, and the formula of its sizes."""
        watch = Tensor()
        listed = list(self._steps(works, watch if is_watched else None))
        arguments = [*self._arguments, *(b.argument for b in self._binders if b.argument), watch]
        with lock, Trace(self._trace.symbols, values, self._trace) as trace:
            order = sequence.Sequence(listed, arguments)
            results = tuple(
                (spec.shape, spec.dtype, tuple(n * spec.dtype.itemsize for n in spec.steps))
                for spec in self._results
            )
            given = (self._specs[name] for name in self.graph.inputs)  # they may need copies
            other_bytes = sum(spec.nbytes for spec in (*given, *self._results))
            return order, trace.formula([tuple(order.layout), results, other_bytes])

    def _steps(self, works: Mapping[Binder, Work], watch: Tensor | None) -> Iterator[Step]:
        """The steps of a run. Calls of `watch` between the nodes keep those from being linked."""
        for node in (None, *self._nodes):
            if node and (binder := self._binder_of.get(node.outputs[0])):
                yield from self._steps_of(node, binder, works[binder])
            if watch:
                yield Step(operator.methodcaller("__call__", node), [watch])
        for node in self._exports:
            binder = self._binder_of[node.outputs[0]]
            yield from self._steps_of(node, binder, works[binder])

    def _steps_of(self, node: Node, binder: Binder, work: Work) -> Iterator[Step]:
        inputs, outputs = ([self._tensors[t] for t in side] for side in (node.inputs, node.outputs))
        for i, name in enumerate(node.inputs):
            if name in self.graph.constants:
                with node.blamed():
                    array = self._laid_out(name, work.bound.inputs[i])
                is_prepared = i in work.bound.prepared
                value = self._weights.prepared(array) if is_prepared else array
                inputs[i] = Constant(value, is_prepared=is_prepared)
        return work.steps(node, binder.argument, inputs, outputs)

    def _laid_out(self, name: str, spec: TensorSpec) -> Array:
        """A constant, or the copy of it that lies as the spec says."""
        if lies_as(array := self.graph.constants[name], spec):
            return array
        if (name, spec) not in self._copies:
            self._copies[name, spec] = copy_as("a constant", array, spec)
        return self._copies[name, spec]


class Sized(NamedTuple):
    """An executable with the numbers of some sizes. Any number of threads may run it at once."""

    executable: Executable
    values: Sequence[int]
    works: Mapping[Binder, Work]  # they keep the programs' code alive
    sequence: sequence.Sequence
    layout: sequence.Layout
    results: Sequence[tuple[Any, ...]]  # the shape, the type and the strides in bytes of each
    arguments: Sequence[object]  # of the works

    def run(
        self,
        inputs: list[Array],
        workspace: Workspace,
        watch: Watch | None,
        allocate: Allocate = new_array,
    ) -> list[Array]:
        """The results, from inputs that lie as their specs say."""
        results = [allocate(*result) for result in self.results]
        placed = workspace.placed(self.sequence, self.layout)
        self.sequence.run_on(placed, self.layout, [*inputs, *results, *self.arguments, watch])
        return results

    def where(self, node: Node) -> str:
        """What runs a node of known shape: the name of its plan, "NumPy" or "view"."""
        binder = self.executable._binder_of.get(node.outputs[0])
        return "view" if binder is None else self.works[binder].bound.where

    def with_values(self, tree: Any) -> Any:
        """Some specs or layers of the graph, with a number for each symbolic size."""
        return mapped(tree, Trace(self.executable._trace.symbols, self.values).value)


def _places(specs: Mapping[str, TensorSpec], nodes: Sequence[Node]) -> dict[str, tuple[str, int]]:
    """For each tensor that lies in another: that one, and the offset there in bytes."""
    places: dict[str, tuple[str, int]] = {}

    def derive(source: str, layer: View, names: Sequence[str]) -> None:
        (root, start), spec = places.get(source, (source, 0)), specs[source]
        for name, place in zip(names, layer.places(spec), strict=True):
            places[name] = root, start + place.offset * spec.dtype.itemsize * (0 not in place.shape)

    for node in reversed(nodes):  # a concatenation comes before the pieces that lie in it
        if isinstance(node.layer, Joined):
            sizes = [specs[name].shape[node.layer.axis] for name in node.inputs]
            derive(node.outputs[0], Split(node.layer.axis, sizes), node.inputs)
    for node in nodes:
        if isinstance(node.layer, View):
            derive(node.inputs[0], node.layer, node.outputs)
    return places
