"""Runs a graph on inputs of any sizes, in stages that each end where a size depends on values.

A stage is rewritten once, under a trace in which each open size is a symbol. Other sizes use the
same result if they pass the trace's guards. A size of 0 or 1 changes how tensors lie and
broadcast, so it is compiled apart.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tilewright.errors import ArgumentError
from tilewright.graph import inputs, rewrites
from tilewright.graph.control import Body, ControlFlow, Subgraph
from tilewright.graph.executable import Allocate, Executable, Sized, Watch
from tilewright.graph.layers.indexing import Numbers
from tilewright.graph.limits import require_memory
from tilewright.graph.memory import Weights, Workspace, Workspaces
from tilewright.graph.remainder import Pattern, Remainder, remainder_of, steering
from tilewright.graph.rewrites.fold_sizes import MOST_NUMBERS
from tilewright.graph.structure import Graph, Input, Node
from tilewright.language.bounded import BoundedCache
from tilewright.language.collector import collector_paused
from tilewright.language.llvm import lock
from tilewright.operations.elements import DType
from tilewright.operations.intake import Array
from tilewright.operations.specs import Shape, TensorSpec
from tilewright.planning.lookup import CPU
from tilewright.planning.settings import get_threads
from tilewright.runtime.arrays import new_array
from tilewright.runtime.engine import Engine
from tilewright.symbolic.sizes import Symbols
from tilewright.symbolic.traces import Formula, TooSpecific, Trace, pinned

_MOST_VARIANTS = 16
_MOST_SIZED = 16


@dataclass(frozen=True)
class Shared:
    """What all the stages of a model have in common."""

    engine: Engine
    weights: Weights
    body: Callable[[Subgraph], Body]
    workspaces: Workspaces = field(default_factory=Workspaces)
    # The memory order of each output that is not in C order. None leaves it to the rewrites.
    orders: Mapping[str, Shape | None] = field(default_factory=dict)


class _Form(NamedTuple):
    """What a variant takes for granted of an input."""

    dtype: DType
    order: Shape
    shape: Shape | None = None  # if the symbols are its elements, and not its sizes


class Variant(NamedTuple):
    """A stage compiled for all the sizes that pass some guards."""

    forms: Hashable
    guards: Formula
    executable: Executable
    outputs: Sequence[str]  # those that are its first results
    passed: Sequence[str]  # the tensors that are its other results
    remainder: Remainder
    following: Stage | None


class Visit(NamedTuple):
    """A stage made ready for some arrays."""

    variant: Variant
    sized: Sized
    conversions: Mapping[str, tuple[DType, Shape]]  # for the inputs that need a copy


class Stage:
    """A graph that runs on arrays for its inputs. Any number of threads may run it at once.

    `elements` describes the values of some small inputs, as a declared shape describes sizes.
    """

    def __init__(
        self, graph: Graph, shared: Shared, elements: Mapping[str, Pattern] | None = None
    ) -> None:
        self._graph, self._shared, self._elements = graph, shared, elements or {}
        self._steering = steering(graph).union(self._elements).intersection(graph.inputs)
        self._variants: list[Variant] = []  # the newest first
        self._visits: BoundedCache[Hashable, Visit] = BoundedCache(_MOST_SIZED)

    def run(
        self,
        arrays: Mapping[str, Array],
        watch: Watch | None = None,
        allocate: Allocate = new_array,
    ) -> tuple[dict[str, Array], list[Visit]]:
        """The outputs, and each stage that it took to compute them."""
        outputs, visits = dict[str, Array](), list[Visit]()
        workspace = self._shared.workspaces.borrow()
        stage: Stage | None = self
        with np.errstate(all="ignore"):
            while stage is not None:
                visits.append(visit := stage.visit(arrays, is_watched=watch is not None))
                arrays = stage._run(visit, arrays, outputs, workspace, watch, allocate)
                stage = visit.variant.following
        self._shared.workspaces.give_back(workspace)
        return {name: outputs[name] for name in self._graph.outputs}, visits

    def visit(self, arrays: Mapping[str, Array], *, is_watched: bool = False) -> Visit:
        """Compile whatever these arrays need that earlier ones did not."""
        given = [arrays[name] for name in self._graph.inputs]
        read = [arrays[name].tobytes() for name in self._steering if self._is_read(name, arrays)]
        key = (get_threads(), is_watched, *read, *[(a.shape, a.strides, a.dtype) for a in given])
        if (visit := self._visits.get(key)) is None:
            with collector_paused():
                self._visits.put(key, visit := self._visit(arrays, is_watched))
        return visit

    def _run(
        self,
        visit: Visit,
        given: Mapping[str, Array],
        outputs: dict[str, Array],
        workspace: Workspace,
        watch: Watch | None,
        allocate: Allocate,
    ) -> dict[str, Array]:
        """Add to the outputs, and return the arrays that the next stage may read."""
        variant, arrays = visit.variant, dict(given)
        for name, form in visit.conversions.items():
            arrays[name] = inputs.converted(name, arrays[name], *form)
        graph = variant.executable.graph
        ready = [arrays[name] for name in graph.inputs]
        results = visit.sized.run(ready, workspace, watch, allocate)
        outputs.update(zip(variant.outputs, results, strict=False))
        arrays.update(zip(variant.passed, results[len(variant.outputs) :], strict=True))
        for node in variant.remainder.evaluated:
            known = {name: arrays.get(name, graph.constants.get(name)) for name in node.reads}
            arrays.update(zip(node.outputs, self._evaluate(node, known), strict=False))
            if watch:
                watch(node)
        for name, tensor in variant.remainder.outputs.items():
            require_memory(f"output {name!r}", arrays[tensor].nbytes)  # it may be a broadcast view
            outputs[name] = np.array(arrays[tensor], order="C")
        return arrays

    def _evaluate(self, node: Node, arrays: Mapping[str, Any]) -> Sequence[Array]:
        with node.blamed():
            layer, given = node.settled(arrays).layer, [arrays[name] for name in node.inputs]
            if isinstance(layer, ControlFlow):
                results = layer.run(self._shared.body(layer.body), *given)
            else:
                results = layer.evaluate(self._shared.engine, *given)
            if len(results) < len(node.outputs):
                raise ArgumentError(f"it has {len(results)} results, not {len(node.outputs)}")
        return results

    def _is_read(self, name: str, arrays: Mapping[str, Array]) -> bool:
        """Whether the elements of an input that steers layers become symbols."""
        array, declared = arrays[name], self._graph.inputs[name]
        is_small = array.size <= (MOST_NUMBERS if declared.is_fixed else 1)
        return is_small and (declared.dtype or array.dtype).kind in "biu"

    def _visit(self, arrays: Mapping[str, Array], is_watched: bool) -> Visit:
        forms, values, conversions = {}, list[int](), {}
        for name, declared in self._graph.inputs.items():
            array = arrays[name]
            dtype, order = inputs.planned_form(name, array, declared)
            if not inputs.lies_ready(array, dtype, order):
                conversions[name] = dtype, order
            if name in self._steering and self._is_read(name, arrays):
                forms[name] = _Form(dtype, order, array.shape)
                values += map(int, inputs.converted(name, array, dtype, order).flat)
            else:
                forms[name] = _Form(dtype, order)
                values += array.shape
        variant = self._variant(forms, values)
        return Visit(variant, variant.executable.sized(values, is_watched), conversions)

    def _variant(self, forms: Mapping[str, _Form], values: Sequence[int]) -> Variant:
        key = (get_threads(), *forms.values())
        for variant in self._variants:
            if variant.forms == key and variant.guards(values) is not None:
                return variant
        with lock, Trace(Symbols(len(values)), values, most_pinned=0) as trace:
            try:
                variant = self._compile(key, forms, trace)
            except TooSpecific:  # then it serves fewer sizes
                trace.most_pinned = math.inf
                variant = self._compile(key, forms, trace)
            self._variants = [variant, *self._variants[: _MOST_VARIANTS - 1]]
        return variant

    def _compile(self, key: Hashable, forms: Mapping[str, _Form], trace: Trace) -> Variant:
        graph, specs = self._with_symbols(forms, trace)
        graph, shared = rewrites.optimize(graph, specs), self._shared
        rest = remainder_of(graph)
        outputs = {name: t for name, t in graph.outputs.items() if t in graph.specs}
        passed = [name for name in rest.reads if name not in forms]
        results = [(t, shared.orders.get(name, "C")) for name, t in outputs.items()]
        results += [(t, None) for t in passed]
        executable = Executable(graph, results, trace, shared.engine, shared.weights)
        following = Stage(rest.graph, shared, rest.elements) if rest.graph else None
        return Variant(key, trace.formula(), executable, list(outputs), passed, rest, following)

    def _with_symbols(
        self, forms: Mapping[str, _Form], trace: Trace
    ) -> tuple[Graph, dict[str, TensorSpec]]:
        """The graph with symbols for its open sizes, and the specs of its inputs."""
        symbols, named = iter(trace.symbols.free), dict[str, Any]()
        if self._shared.engine.name != CPU.name:  # only the CPU's programs take sizes as data
            trace.most_pinned = math.inf
            symbols = map(pinned, symbols)

        def numbers(pattern: Pattern, is_shape: bool) -> Iterator[Any]:
            for entry, symbol in zip(pattern, symbols, strict=False):
                if isinstance(entry, int):
                    yield entry
                elif is_shape and symbol < 2:
                    yield 1 if symbol == 1 else 0
                elif entry is not None and symbol == (first := named.setdefault(entry, symbol)):
                    yield first
                else:
                    yield symbol

        graph, specs, first_nodes = copy(self._graph), {}, []
        for name, (dtype, order, shape) in forms.items():
            if shape is None:
                pattern = graph.inputs[name].shape or (None,) * len(order)
                specs[name] = TensorSpec(tuple(numbers(pattern, True)), dtype, order)
            else:
                pattern = self._elements.get(name) or (None,) * math.prod(shape)
                layer = Numbers(tuple(numbers(pattern, False)), shape, dtype.name)
                first_nodes.append(Node(name, layer, (), (name,)))
        graph.inputs = {name: Input(spec.shape, spec.dtype) for name, spec in specs.items()}
        graph.nodes = [*first_nodes, *graph.nodes]
        return graph, specs
