"""Graphs: layers, and the named tensors between them."""

from __future__ import annotations

import math
from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from tilewright.errors import ArgumentError, Error, ShapeError
from tilewright.graph.layers.base import Layer
from tilewright.graph.layers.indexing import Numbers
from tilewright.graph.limits import LONGEST_PARAMETER, require_memory
from tilewright.operations.intake import Array, as_array
from tilewright.operations.parameters import is_sequence, show
from tilewright.operations.specs import Shape, TensorSpec, as_shape, spec_of
from tilewright.symbolic.traces import TooSpecific, remembering


class Input(NamedTuple):
    """The shape and type of a graph's input. A size that is a name or None is set by each run."""

    shape: tuple[int | str | None, ...] | None  # None: any number of axes
    dtype: np.dtype[Any]

    @property
    def is_fixed(self) -> bool:
        return self.shape is not None and all(isinstance(size, int) for size in self.shape)

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if n is None else n for n in self.shape]
        return f"{self.dtype}[{', '.join(map(str, sizes))}]"


class Output(NamedTuple):
    """The shape and type of a graph's output, as for an input. Either is None if it is unknown."""

    shape: tuple[int | str | None, ...] | None
    dtype: np.dtype[Any] | None


class Steps(NamedTuple):
    """How integers stand for real numbers: real = (integer - zero_point) * scale."""

    scale: float
    zero_point: int


@dataclass(frozen=True)
class About:
    """What a file says of its network. None of it bears on what is computed."""

    metadata: Mapping[str, str] = field(default_factory=dict)
    origin: Mapping[str, str | int] = field(default_factory=dict)  # its producer, and the like
    outputs: Mapping[str, Output] = field(default_factory=dict)
    quantization: Mapping[str, Steps] = field(default_factory=dict)  # of inputs and outputs

    def __post_init__(self) -> None:
        given = self.metadata
        is_text = isinstance(given, Mapping) and all(
            isinstance(each, str) for pair in given.items() for each in pair
        )
        if not is_text:
            raise ArgumentError(f"metadata must be a dict from text to text, got {show(given)}")
        vars(self)["metadata"] = dict(given)


@dataclass(frozen=True)
class Node:
    """A layer in its place. `late` names the tensors that some of its fields are read from."""

    name: str
    layer: Layer
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    late: Mapping[str, str] = field(default_factory=dict)

    @property
    def reads(self) -> tuple[str, ...]:
        return (*self.inputs, *self.late.values())

    def settled(self, arrays: Mapping[str, Array]) -> Node:
        """The node with each late field filled in whose tensor is among the arrays."""
        known = {name: arrays[tensor] for name, tensor in self.late.items() if tensor in arrays}
        if not known:
            return self
        for name, array in known.items():
            if max((array.size, *array.shape)) > LONGEST_PARAMETER:
                raise ShapeError(f"{name} has shape {array.shape}, too large for a parameter")
        values: dict[str, Any] = known
        late = {name: tensor for name, tensor in self.late.items() if name not in known}
        return replace(self, layer=replace(self.layer, **values), late=late)

    def renamed(self, names: Mapping[str, str]) -> Node:
        """A copy of the node that reads `names[tensor]` in place of each tensor there."""
        inputs = tuple(names.get(tensor, tensor) for tensor in self.inputs)
        late = {name: names.get(tensor, tensor) for name, tensor in self.late.items()}
        return replace(self, inputs=inputs, late=late)

    @contextmanager
    def blamed(self, layer: Layer | None = None) -> Iterator[None]:
        """Makes an error name this node. NumPy's complaints about parameters become ours."""
        layer = layer or self.layer
        try:
            yield
        except Error as error:
            raise type(error)(f"layer {self.name!r}, {layer}: {error}") from None
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:
            raise ArgumentError(f"layer {self.name!r}, {layer}: {error}") from error


class Graph:
    """A network under construction. Each method that makes a tensor returns its name.

    `specs` holds the shape and type of every tensor for which they are known so far.
    `metadata` becomes that of the model.
    """

    def __init__(self, *, metadata: Mapping[str, str] | None = None) -> None:
        self._about = About({} if metadata is None else metadata)
        self.inputs: dict[str, Input] = {}
        self.outputs: dict[str, str] = {}  # the tensor that each stands for
        self.constants: dict[str, Array] = {}
        self.nodes: list[Node] = []  # each after those that it reads from
        self.specs: dict[str, TensorSpec] = {}
        self._tensors: set[str] = set()
        self._numbers: dict[str, Array] = {}  # the tensors whose elements are symbolic
        self._taken: dict[str, int] = {}  # the last number that was put after each name

    def input(
        self, name: str, shape: Sequence[int | str | None] | None, dtype: DTypeLike = "float32"
    ) -> str:
        """Declare an input. A size may be a name, such as "batch", or None."""
        if shape is not None:
            given = shape if is_sequence(shape) else ()
            is_open = [size is None or isinstance(size, str) for size in given]
            closed = [1 if o else size for o, size in zip(is_open, given, strict=True)]
            sizes = as_shape(f"the shape of input {show(name)}", closed or shape)
            shape = tuple(g if o else n for o, g, n in zip(is_open, given, sizes, strict=True))
        declared = Input(shape, TensorSpec((), dtype).dtype)
        spec = TensorSpec(sizes, dtype) if declared.is_fixed else None
        self.inputs[self._define(name, spec)] = declared
        return name

    def constant(self, value: Any, name: str = "constant") -> str:
        """Add a copy of an array."""
        array = as_array(f"constant {name!r}", value)
        native = array.astype(spec_of(f"constant {name!r}", array).dtype)
        return self._adopt(name, native)

    def add(self, layer: Layer, *inputs: Any, name: str | None = None) -> str:
        """Add a layer on tensors' names or on arrays, and return its first result."""
        return self.add_several(layer, *inputs, name=name, results=1)[0]

    def add_several(
        self, layer: Layer, *inputs: Any, results: int, name: str | None = None
    ) -> tuple[str, ...]:
        """Add a layer as `add` does, and return the names of its first `results` results."""
        if not isinstance(layer, Layer):
            raise ArgumentError(f"only a layer, such as layers.Conv(), can be added: {show(layer)}")
        label = name or self._fresh(type(layer).__name__.lower())
        tensors = [
            value if isinstance(value, str) else self.constant(value, f"{label}.{position}")
            for position, value in enumerate(inputs)
        ]
        first = self._fresh(label) if name else label
        outputs = (first, *(self._fresh(label) for _ in range(results - 1)))
        self._append(Node(label, layer, tuple(tensors), outputs))
        return outputs

    def output(self, tensor: str, name: str | None = None) -> None:
        """Have each run return a tensor, under its own name or another."""
        self._require(tensor, "an output is")
        name = tensor if name is None else name
        if not isinstance(name, str) or name in self.outputs:
            raise ArgumentError(f"an output needs a name of its own, got {show(name)}")
        self.outputs[name] = tensor

    # The rest serves importers and rewrites, which choose their own names.

    def _fresh(self, hint: str) -> str:
        """A name that no tensor has, and that is not given out again."""
        name = hint
        while name in self._taken:
            self._taken[hint] += 1
            name = f"{hint}_{self._taken[hint]}"
        self._taken[name] = 0
        return name

    def _reserve(self, names: Iterable[str]) -> None:
        """Keep `_fresh` from giving out names that are still to come."""
        self._taken = dict.fromkeys(names, 0) | self._taken

    def _adopt(self, hint: str, array: Array) -> str:
        """Add a constant with a fresh name and no copy. Nobody may change the array afterwards."""
        name = self._define(self._fresh(hint), None)
        self._fix(name, array)
        return name

    def _fix(self, name: str, array: Array) -> None:
        """Make a constant of a tensor that the graph has."""
        if array.flags.writeable:  # or else it stays one object, which is saved once
            (array := array.view()).flags.writeable = False
        self.constants[name], self.specs[name] = array, _bounded(name, array)

    @property
    def _known(self) -> Mapping[str, Array]:
        """The tensors whose elements are known, as numbers or as symbolic sizes."""
        return ChainMap(self.constants, self._numbers)

    def _append(self, node: Node) -> None:
        """Add a node, with its results' shapes if they can be inferred."""
        with node.blamed():
            for tensor in node.reads:
                self._require(tensor, "it reads")
            node, specs = self._inferred(node.settled(self.constants))
            if specs:
                if len(specs) < len(node.outputs):
                    raise ArgumentError(f"it has {len(specs)} results, not {len(node.outputs)}")
                if unnamed := [self._fresh(node.name) for _ in specs[len(node.outputs) :]]:
                    node = replace(node, outputs=(*node.outputs, *unnamed))
            for i, name in enumerate(node.outputs):
                self._define(name, specs[i] if specs else None)
        if isinstance(node.layer, Numbers):
            self._numbers[node.outputs[0]] = node.layer.array
        self.nodes.append(node)

    def _inferred(self, node: Node) -> tuple[Node, Sequence[TensorSpec]]:
        """A node and its results' specs. It takes symbolic parameters only if that gives specs."""
        if not node.layer.is_data_dependent and all(name in self.specs for name in node.inputs):
            with suppress(TooSpecific):
                if not (settled := node.settled(self._numbers)).late:
                    return settled, inferred(settled.layer, *(self.specs[t] for t in node.inputs))
        return node, ()

    def _restarted(self, shapes: Mapping[str, Sequence[int]] | None = None) -> Graph:
        """The same inputs, constants and outputs, for a rewrite to append the nodes to."""
        graph = Graph()
        for name, declared in self.inputs.items():
            graph.input(name, (shapes or {}).get(name, declared.shape), declared.dtype)
        graph.constants, graph.outputs = dict(self.constants), dict(self.outputs)
        graph.specs |= {name: self.specs[name] for name in self.constants}
        graph._tensors.update(self.constants)
        graph._reserve(self._taken)
        graph._about = self._about
        return graph

    def _with_nodes(self, nodes: Sequence[Node]) -> Graph:
        """A graph of these nodes, whose tensors keep their specs, less whatever nothing needs."""
        needed, kept = {*self.inputs, *self.outputs.values()}, []
        for node in reversed(nodes):
            if not needed.isdisjoint(node.outputs):
                needed.update(node.reads, node.outputs)
                kept.append(node)
        graph = Graph()
        graph.inputs, graph.outputs, graph.nodes = dict(self.inputs), dict(self.outputs), kept[::-1]
        graph.constants = {name: array for name, array in self.constants.items() if name in needed}
        graph.specs = {name: spec for name, spec in self.specs.items() if name in needed}
        graph._numbers = dict(self._numbers)
        graph._tensors, graph._taken, graph._about = needed, dict(self._taken), self._about
        return graph

    def _pruned(self) -> Graph:
        """A copy without the nodes and constants that no output needs."""
        return self._with_nodes(self.nodes)

    def _scalar(self, tensor: str) -> float | None:
        """The value of a constant that has one element."""
        array = self.constants.get(tensor)
        return array.item() if array is not None and array.size == 1 else None

    def _reads(self) -> Counter[str]:
        """How often each tensor is read, by nodes and as an output."""
        return Counter([*self.outputs.values(), *(t for node in self.nodes for t in node.reads)])

    def _sole_producers(self) -> dict[str, Node]:
        """The node behind each first result that is read exactly once. Rewrites may absorb it.

        They may move it too, so no node may read its other results, though they may be outputs.
        """
        reads, by_nodes = self._reads(), {t for node in self.nodes for t in node.reads}
        return {
            node.outputs[0]: node
            for node in self.nodes
            if reads[node.outputs[0]] == 1 and by_nodes.isdisjoint(node.outputs[1:])
        }

    def _require(self, tensor: Any, role: str) -> None:
        if not isinstance(tensor, str) or tensor not in self._tensors:
            raise ArgumentError(f"{role} {show(tensor)}, which is no tensor of the graph so far")

    def _define(self, name: str, spec: TensorSpec | None) -> str:
        if not isinstance(name, str) or name in self._tensors:
            raise ArgumentError(f"a tensor needs a name of its own, got {show(name)}")
        if spec is not None:
            self.specs[name] = _bounded(name, spec)
        self._tensors.add(name)
        self._taken.setdefault(name, 0)
        return name


@remembering
def inferred(layer: Layer, *inputs: TensorSpec) -> Sequence[TensorSpec]:
    return layer.infer(*inputs)


def compact(array: Array) -> Array:
    """What a broadcast array really holds: one element along each axis that repeats."""
    return array[*(slice(None if stride else 1) for stride in array.strides), ...]


def _bounded(name: str, tensor: Array | TensorSpec) -> TensorSpec:
    try:
        return _plain_spec(tensor.shape, tensor.dtype)
    except ShapeError as error:
        raise ShapeError(f"tensor {name!r} {error}") from None


@remembering
def _plain_spec(shape: Shape, dtype: np.dtype[Any]) -> TensorSpec:
    require_memory(f"of shape {shape}", math.prod(shape) * dtype.itemsize)
    return TensorSpec(shape, dtype)
