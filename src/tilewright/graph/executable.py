"""A graph compiled for one set of input shapes."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from tilewright.errors import ArgumentError, DTypeError
from tilewright.graph.layers.base import Bound, View
from tilewright.graph.layers.copying import Copy, Joined
from tilewright.graph.limits import require_memory
from tilewright.graph.memory import plan_memory
from tilewright.graph.structure import Graph, Node
from tilewright.operations.elements import is_float
from tilewright.operations.intake import Array
from tilewright.operations.specs import TensorSpec
from tilewright.planning.lookup import CPU
from tilewright.runtime.arrays import aligned_bytes, allocator, copy_as, lies_as, view_as
from tilewright.runtime.engine import Engine
from tilewright.runtime.routine import Prepared

_Call: TypeAlias = Callable[[], object]

_MOST_SPARE_WORKSPACES = 8


class Weights:
    """A model's prepared constants, which the executables for all its input shapes share."""

    def __init__(self) -> None:
        self._prepared: WeakValueDictionary[Hashable, Prepared] = WeakValueDictionary()

    def prepared(self, array: Array) -> Prepared:
        """Constants never change, so the array itself is the snapshot."""
        # Each executable makes its own views of a constant, so go by where the elements lie.
        key = (array.ctypes.data, array.shape, array.strides, array.dtype)
        return self._prepared.setdefault(key, Prepared(array))


class Workspace(NamedTuple):
    """The memory of one run, with every call's arguments worked out ahead."""

    arrays: dict[str, Array]
    scratch: Array  # for each kernel in turn
    calls: list[_Call | None]  # for each planned node


class Executable:
    """Takes a graph that `rewrites.optimize` gave. Any number of threads may run it at once.

    Nodes whose shapes depend on values are planned as they run, after all the others.
    """

    def __init__(self, graph: Graph, engine: Engine, weights: Weights) -> None:
        self.graph, self._engine, specs = graph, engine, graph.specs
        self._planned = [node for node in graph.nodes if node.outputs[0] in specs]
        self._unplanned = [node for node in graph.nodes if node.outputs[0] not in specs]
        self._bound: dict[str, Bound] = {}  # by the node's first result, like the next
        self._constants: dict[str, dict[int, Any]] = {}
        for node in self._planned:
            if not isinstance(node.layer, View | Joined):
                with node.blamed():
                    self._bind(node, weights)
        kept = [*graph.outputs.values(), *(t for node in self._unplanned for t in node.reads)]
        in_place = {name: bound.in_place for name, bound in self._bound.items()}
        self.memory = plan_memory(self._planned, specs, graph.inputs, kept, in_place)
        require_memory("a run", self.memory.size)
        self._input_readers = _readers(self._planned, graph.inputs)
        self._exports = {t: _export(specs.get(t)) for t in graph.outputs.values()}
        self._spare: list[Workspace] = []

    def where(self, node: Node) -> str:
        """What runs a node: the name of its plan, "NumPy", "view" or "planned per run"."""
        if node.outputs[0] in self._bound:
            return self._bound[node.outputs[0]].where
        return "view" if isinstance(node.layer, View | Joined) else "planned per run"

    def run(
        self, inputs: Mapping[str, Array], watch: Callable[[Node | None], None] | None = None
    ) -> dict[str, Array]:
        """`watch` is called with None before the first node, and with each node once it has run."""
        with self._workspace() as workspace, np.errstate(all="ignore"):
            arrays, calls = dict(workspace.arrays), list(workspace.calls)
            for name, array in inputs.items():
                if lies_as(array, self.graph.specs[name]):
                    arrays[name] = array
                else:
                    _copy_in(name, array, arrays[name])
            for position in self._input_readers:
                calls[position] = self._wire(self._planned[position], arrays, workspace.scratch)
            if watch:
                watch(None)
            for node, call in zip(self._planned, calls, strict=True):
                if call:
                    try:
                        call()
                    except (IndexError, ValueError):
                        with node.blamed():
                            raise
                if watch:
                    watch(node)
            for node in self._unplanned:
                self._evaluate(node, arrays)
                if watch:
                    watch(node)
            return {name: self._exports[t](arrays[t]) for name, t in self.graph.outputs.items()}

    def _bind(self, node: Node, weights: Weights) -> None:
        specs, constants = self.graph.specs, self.graph.constants
        arrays = {i: constants[name] for i, name in enumerate(node.inputs) if name in constants}
        inputs, outputs = [specs[t] for t in node.inputs], [specs[t] for t in node.outputs]
        bound = self._bound[node.outputs[0]] = node.layer.bind(
            self._engine, inputs, outputs, arrays
        )
        fitted = {i: _fitted(array, bound.inputs[i]) for i, array in arrays.items()}
        prepared = {i: weights.prepared(fitted[i]) for i in bound.prepared}
        self._constants[node.outputs[0]] = {**fitted, **prepared}

    def _evaluate(self, node: Node, arrays: dict[str, Array]) -> None:
        with node.blamed():
            layer = node.settled(arrays).layer
            results = layer.evaluate(self._engine, *(arrays[name] for name in node.inputs))
            if len(results) < len(node.outputs):
                raise ArgumentError(f"it has {len(results)} results, not {len(node.outputs)}")
        arrays.update(zip(node.outputs, results, strict=False))

    @contextmanager
    def _workspace(self) -> Iterator[Workspace]:
        try:
            workspace = self._spare.pop()
        except IndexError:
            workspace = self._new_workspace()
        yield workspace
        if len(self._spare) < _MOST_SPARE_WORKSPACES:
            self._spare.append(workspace)

    def _new_workspace(self) -> Workspace:
        block, specs = aligned_bytes(self.memory.size), self.graph.specs
        placed = self.memory.offsets.items()
        arrays = self.graph.constants | {t: view_as(specs[t], block[at:]) for t, at in placed}
        routines = filter(None, (bound.routine for bound in self._bound.values()))
        scratch = aligned_bytes(max((routine.scratch_bytes for routine in routines), default=0))
        calls = [self._wire(node, arrays, scratch) for node in self._planned]
        return Workspace(arrays, scratch, calls)

    def _wire(self, node: Node, arrays: dict[str, Array], scratch: Array) -> _Call | None:
        """The node's call on these arrays, if it has work to do. A view adds to them."""
        if isinstance(node.layer, View):
            arrays.update(zip(node.outputs, node.layer.view(arrays[node.inputs[0]]), strict=True))
        if (result := node.outputs[0]) not in self._bound:
            return None
        constants, tensors = self._constants[result], (*node.inputs, *node.outputs)
        arguments = (constants.get(i, arrays[name]) for i, name in enumerate(tensors))
        if routine := self._bound[result].routine:
            return routine.bind(scratch, *arguments)
        return partial(self._bound[result].run, *arguments)


def _readers(nodes: Sequence[Node], tensors: Iterable[str]) -> list[int]:
    """The positions of the nodes that read these tensors, or views of them."""
    reached, positions = set(tensors), []
    for position, node in enumerate(nodes):
        if not reached.isdisjoint(node.inputs):
            positions.append(position)
            reached.update(node.outputs if isinstance(node.layer, View) else ())
    return positions


def _export(spec: TensorSpec | None) -> Callable[[Array], Array]:
    """Makes the caller's own C-order copy of an output."""
    if spec is None:
        return partial(np.array, order="C")
    plain = TensorSpec(spec.shape, spec.dtype)
    allocate, copy = allocator(plain), Copy().bind(CPU, [spec], [plain], ()).run

    def export(array: Array) -> Array:
        copy(array, result := allocate())
        return result

    return export


def _copy_in(name: str, array: Array, target: Array) -> None:
    target[...] = array
    if np.can_cast(array.dtype, target.dtype):
        return
    lost = array[np.isinf(target) if is_float(target.dtype) else array != target]
    if (lost := lost[np.isfinite(lost)]).size:
        raise DTypeError(
            f"input {name!r} has values that the model's {target.dtype} cannot hold, "
            f"such as {lost[0]}"
        )


def _fitted(array: Array, spec: TensorSpec) -> Array:
    return array if lies_as(array, spec) else copy_as("a constant", array, spec)
