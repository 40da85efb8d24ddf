"""A graph compiled for one set of input shapes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from tilewright.cpu.threading.program import loading_together
from tilewright.errors import ArgumentError, DTypeError
from tilewright.graph.control import Body, ControlFlow, Subgraph
from tilewright.graph.layers.base import View
from tilewright.graph.layers.copying import Copy, Joined
from tilewright.graph.layers.views import Split
from tilewright.graph.limits import require_memory
from tilewright.graph.structure import Graph, Node
from tilewright.operations.elements import is_float
from tilewright.operations.intake import Array
from tilewright.operations.specs import TensorSpec
from tilewright.planning.lookup import CPU
from tilewright.runtime.arrays import aligned_bytes, allocator, copy_as, lies_as
from tilewright.runtime.engine import Engine
from tilewright.runtime.routine import Prepared
from tilewright.runtime.sequence import Arrays, Sequence
from tilewright.runtime.steps import Constant, Derived, Step, Temporary, Tensor, python_calls

_MOST_SPARE_ARENAS = 8


class Weights:
    """A model's prepared constants, which the executables for all its input shapes share."""

    def __init__(self) -> None:
        self._prepared: WeakValueDictionary[Hashable, Prepared] = WeakValueDictionary()

    def prepared(self, array: Array) -> Prepared:
        """Constants never change, so the array itself is the snapshot."""
        # Each executable makes its own views of a constant, so go by where the elements lie.
        key = (array.ctypes.data, array.shape, array.strides, array.dtype)
        return self._prepared.setdefault(key, Prepared(array))


class _Export(NamedTuple):
    """The copy of an output to a new C-order array, which the caller will own."""

    steps: list[Step]
    result: Tensor
    allocate: Callable[[], Array]


class Executable:
    """The sequence of a graph that `rewrites.optimize` gave. Many threads may run it at once.

    Nodes whose shapes depend on values are planned as they run, after all the others.
    """

    def __init__(
        self, graph: Graph, engine: Engine, weights: Weights, bodies: Callable[[Subgraph], Body]
    ) -> None:
        self._bodies = bodies
        self.graph, self._engine, self._weights, specs = graph, engine, weights, graph.specs
        self._planned = [node for node in graph.nodes if node.outputs[0] in specs]
        self._unplanned = [node for node in graph.nodes if node.outputs[0] not in specs]
        self._where: dict[str, str] = {}  # by the node's first result
        self._tensors = tensors = _tensors(graph, self._planned)
        outputs = [(name, t) for name, t in graph.outputs.items() if t in specs]
        with loading_together():
            self._steps = [self._steps_of(node) for node in self._planned]
            self._exports = {name: _export(tensors[t], specs[t]) for name, t in outputs}
        self._kept = {t: tensors[t] for n in self._unplanned for t in n.reads if t in tensors}
        arguments = [tensors[name] for name in graph.inputs]
        arguments += [export.result for export in self._exports.values()]
        self.sequence = Sequence(self._all_steps(), arguments, self._kept.values())
        input_bytes = sum(specs[name].nbytes for name in graph.inputs)  # they may need copies
        require_memory("a run", input_bytes + self.sequence.arena.size)
        self._allocators = [(name, allocator(specs[name])) for name in graph.inputs]
        self._spare: list[Arrays] = []

    def where(self, node: Node) -> str:
        """What runs a node: the name of its plan, "NumPy", "view" or "planned per run"."""
        otherwise = "view" if isinstance(node.layer, View | Joined) else "planned per run"
        return self._where.get(node.outputs[0], otherwise)

    def run(
        self, inputs: Mapping[str, Array], watch: Callable[[Node | None], None] | None = None
    ) -> dict[str, Array]:
        """The outputs. `watch` is called with None at the start, and with each node at its end."""
        sequence, specs = self.sequence, self.graph.specs
        try:
            placed = self._spare.pop()
        except IndexError:
            placed = sequence.placed_in(aligned_bytes(sequence.arena.size))
        results = {name: export.allocate() for name, export in self._exports.items()}
        with np.errstate(all="ignore"):
            given = [_as_planned(n, inputs[n], specs[n], new) for n, new in self._allocators]
            if watch:  # steps with no tensors leave the arena as it is
                sequence = Sequence(self._all_steps(watch), sequence.arguments, sequence.kept)
            arrays = sequence.run_on(placed, [*given, *results.values()])
            if self._unplanned:
                results = self._finish(arrays, results, watch)
        if len(self._spare) < _MOST_SPARE_ARENAS:
            self._spare.append(placed)
        return results

    def _all_steps(self, watch: Callable[[Node | None], None] | None = None) -> Iterator[Step]:
        """The steps of a run. Calls of `watch` between the nodes keep those from being linked."""
        for node, steps in zip([None, *self._planned], [[], *self._steps], strict=True):
            yield from steps
            if watch:
                yield Step(partial(watch, node))
        for export in self._exports.values():
            yield from export.steps

    def _steps_of(self, node: Node) -> list[Step]:
        if isinstance(node.layer, View | Joined):
            return []
        specs, constants = self.graph.specs, self.graph.constants
        arrays = {i: constants[name] for i, name in enumerate(node.inputs) if name in constants}
        inputs, outputs = ([self._tensors[t] for t in side] for side in (node.inputs, node.outputs))
        with node.blamed():
            bound = node.layer.bind(
                self._engine,
                [specs[t] for t in node.inputs],
                [specs[t] for t in node.outputs],
                arrays,
            )
            for i, array in arrays.items():
                inputs[i] = self._constant(array, bound.inputs[i], is_prepared=i in bound.prepared)
        self._where[node.outputs[0]] = bound.where
        return [_blaming(node, step) for step in bound.as_steps(inputs, outputs)]

    def _constant(self, array: Array, spec: TensorSpec, *, is_prepared: bool) -> Constant:
        array = array if lies_as(array, spec) else copy_as("a constant", array, spec)
        value = self._weights.prepared(array) if is_prepared else array
        return Constant(value, is_prepared=is_prepared)

    def _finish(
        self, arrays: Arrays, results: dict[str, Array], watch: Callable[[Node], None] | None
    ) -> dict[str, Array]:
        """Evaluate the unplanned nodes, and return all the outputs."""
        named = {name: arrays[tensor] for name, tensor in self._kept.items()}
        for node in self._unplanned:
            with node.blamed():
                layer, inputs = node.settled(named).layer, [named[name] for name in node.inputs]
                if isinstance(layer, ControlFlow):
                    found = layer.run(self._bodies(layer.body), *inputs)
                else:
                    found = layer.evaluate(self._engine, *inputs)
                if len(found) < len(node.outputs):
                    raise ArgumentError(f"it has {len(found)} results, not {len(node.outputs)}")
            named.update(zip(node.outputs, found, strict=False))
            if watch:
                watch(node)
        return {
            name: results[name] if name in results else np.array(named[t], order="C")
            for name, t in self.graph.outputs.items()
        }


def _tensors(graph: Graph, nodes: list[Node]) -> dict[str, Tensor]:
    """The sequence's tensor for each input, constant and result of these nodes."""
    tensors = {name: Tensor() for name in graph.inputs}
    tensors |= {name: Constant(array) for name, array in graph.constants.items()}

    def derive(source: str, layer: View, names: Iterable[str]) -> None:
        views = Derived(tensors[source], layer.view)
        tensors.update({name: Derived(views, itemgetter(i)) for i, name in enumerate(names)})

    for node in reversed(nodes):  # a concatenation comes before the pieces that lie in it
        if not isinstance(node.layer, View):
            tensors |= {t: Temporary(graph.specs[t]) for t in node.outputs if t not in tensors}
        if isinstance(node.layer, Joined):
            sizes = [graph.specs[name].shape[node.layer.axis] for name in node.inputs]
            derive(node.outputs[0], Split(node.layer.axis, sizes), node.inputs)
    for node in nodes:
        if isinstance(node.layer, View):
            derive(node.inputs[0], node.layer, node.outputs)
    return tensors


def _export(output: Tensor, spec: TensorSpec) -> _Export:
    plain, result = TensorSpec(spec.shape, spec.dtype), Tensor()
    steps = Copy().bind(CPU, [spec], [plain], ()).as_steps([output], [result])
    return _Export(steps, result, allocator(plain))


def _blaming(node: Node, step: Step) -> Step:
    """The step, made to name its layer if values are at fault. A native step never raises."""

    def run(*arrays: Any) -> None:
        try:
            step.work(*arrays)
        except (IndexError, ValueError):
            with node.blamed():
                raise

    return step._replace(work=run) if step.link is python_calls else step


def _as_planned(name: str, array: Array, spec: TensorSpec, allocate: Callable[[], Array]) -> Array:
    """An input, or a copy of it with the type and the memory order of the spec."""
    if lies_as(array, spec):
        return array
    copy = allocate()
    copy[...] = array
    if not np.can_cast(array.dtype, spec.dtype):
        lost = array[np.isinf(copy) if is_float(spec.dtype) else array != copy]
        if (lost := lost[np.isfinite(lost)]).size:
            raise DTypeError(
                f"input {name!r} has values that the model's {spec.dtype} cannot hold, "
                f"such as {lost[0]}"
            )
    return copy
