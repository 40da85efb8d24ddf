"""From an ONNX model to a graph."""

from __future__ import annotations

from collections import ChainMap, Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from graphlib import CycleError, TopologicalSorter

from tilewright.errors import FormatError, UnsupportedError
from tilewright.graph.control import Subgraph
from tilewright.graph.importing import require_supported
from tilewright.graph.layers.base import as_results
from tilewright.graph.limits import MOST_LAYERS, require_shallow
from tilewright.graph.onnx import (
    arithmetic,
    control,
    encoders,
    fused,
    movement,
    neural,
    quantization,
    randomness,
    signals,
)
from tilewright.graph.onnx.call import Call, Converter, as_text
from tilewright.graph.onnx.functions import (
    Opsets,
    domain_of,
    instantiated,
    opsets_of,
    standard_body,
    subgraphs,
)
from tilewright.graph.onnx.messages import proto
from tilewright.graph.onnx.tensors import TensorReader, element_type
from tilewright.graph.onnx.types import Types, UnknownTypeError
from tilewright.graph.structure import About, Graph, Input, Output

OLDEST_OPSET, NEWEST_OPSET = 7, 29
OPERATORS: Mapping[str, Converter] = {
    **arithmetic.OPERATORS,
    **control.OPERATORS,
    **movement.OPERATORS,
    **neural.OPERATORS,
    **quantization.OPERATORS,
    **randomness.OPERATORS,
    **signals.OPERATORS,
}
_CONVERTERS = {
    **OPERATORS,
    **encoders.UNOFFICIAL_OPERATORS,
    **{
        f"com.microsoft.{name}": each
        for module in (encoders, fused, quantization)
        for name, each in module.RUNTIME_OPERATORS.items()
    },
}


def to_graph(model: proto.ModelProto, reader: TensorReader | None = None) -> Graph:
    """The graph of an ONNX model. One that was read from a file needs the reader for that file."""
    if not model.opset_import or not model.graph.output:
        raise FormatError("it names no opset or no output: it is truncated, or is no ONNX model")
    source, graph, whole = model.graph, Graph(), _Import(model, reader or TensorReader())
    scope = _Scope(whole, graph, opsets_of(model))
    graph._reserve(value.name for value in source.input)
    scope.add_weights(source)
    # Older exporters list the weights among the inputs too.
    for value in [value for value in source.input if value.name not in scope.tensors]:
        with scope.defining("an input", [value.name]) as made:
            made.append(graph.input(value.name, *_declared(value)))
            whole.types.declare(value.name, value.type, is_checked=True)
    scope.add_nodes(source.node, [*source.value_info, *source.output])
    require_supported(whole.unsupported)
    for name in dict.fromkeys(value.name for value in source.output):
        graph.output(scope.find(name, "the model returns"), name)
    graph._about = _about(model)
    return graph


class _Import:
    """What the scopes of one model share."""

    def __init__(self, model: proto.ModelProto, reader: TensorReader) -> None:
        self.reader, self.types = reader, Types()
        self.unsupported: Counter[str] = Counter()
        self.nodes = 0  # converted so far
        self._functions = {(domain_of(f.domain), f.name, f.overload): f for f in model.functions}
        self._sizes: dict[int, int] = {}
        _require_few(self._size(model.graph.node, 0))  # at once, and not after converting that many

    def function(self, node: proto.NodeProto) -> proto.FunctionProto | None:
        """The model's own function that a node calls."""
        return self._functions.get((domain_of(node.domain), node.op_type, node.overload))

    def _size(self, nodes: Sequence[proto.NodeProto], depth: int) -> int:
        """The number of nodes, with those of the model's own functions at each use."""
        require_shallow(depth)
        count = len(nodes)
        for function in filter(None, map(self.function, nodes if self._functions else ())):
            if id(function) not in self._sizes:
                self._sizes[id(function)] = self._size(function.node, depth + 1)
            count += self._sizes[id(function)]
        return count


class _Scope:
    """Converts the nodes of one graph, or of one use of a function.

    No two tensors of a model get the same name, even in different subgraphs.
    """

    def __init__(
        self, whole: _Import, graph: Graph, opsets: Opsets, depth: int = 0, place: str = ""
    ) -> None:
        require_shallow(depth)
        self.graph, self.opset, self.reader = graph, opsets.get("", NEWEST_OPSET), whole.reader
        self.tensors: dict[str, str] = {}  # the graph's name for each of the scope's
        self._whole, self._opsets, self._depth, self._place = whole, opsets, depth, place
        self.types = whole.types
        self._outer: _Scope | None = None  # whose tensors a subgraph may read
        self._captured: dict[str, str] = {}  # as `tensors`, for those that it has read

    @property
    def position(self) -> int:
        return self._whole.nodes

    def add_weights(self, source: proto.GraphProto) -> None:
        for tensor in source.initializer:
            with self.defining("weights", [tensor.name]) as made:
                made.append(self.graph._adopt(tensor.name, self.reader.read(tensor)))
        for sparse in source.sparse_initializer:
            with self.defining("weights", [name := sparse.values.name]) as made:
                made.append(self.graph._adopt(name, self.reader.read_sparse(sparse)))

    def add_nodes(
        self, nodes: Sequence[proto.NodeProto], declared: Iterable[proto.ValueInfoProto]
    ) -> None:
        whole = self._whole
        types = {value.name: value.type for value in declared}
        for node in _in_order(nodes):
            whole.nodes += 1
            _require_few(whole.nodes)
            with self.defining(_operator(node), node.output) as made:
                made += self._node(node)
            if not domain_of(node.domain) and not subgraphs(node):
                tensors = ChainMap(self.tensors, self._captured)
                whole.types.follow(self.graph, node, self.opset, tensors)
            for name in types.keys() & filter(None, node.output):
                whole.types.declare(self.tensors[name], types[name])

    def subgraph(self, source: proto.GraphProto, inputs: Sequence[str]) -> Subgraph:
        if len(source.input) != len(inputs):
            raise FormatError(f"its subgraph has {len(source.input)} inputs, not {len(inputs)}")
        graph = Subgraph()
        graph._taken = self.graph._taken
        inner = _Scope(self._whole, graph, self._opsets, self._depth + 1, self._place)
        inner._outer = self
        for value, given in zip(source.input, inputs, strict=True):
            with inner.defining("an input", [value.name]) as made:
                made.append(graph.input(graph._fresh(value.name), None))
                self.types.equate(made[0], self.graph, given)
                self.types.declare(made[0], value.type)
        inner.add_weights(source)
        inner.add_nodes(source.node, [*source.value_info, *source.output])
        for position, value in enumerate(source.output):
            graph.output(inner.find(value.name, "a subgraph returns"), str(position))
        return graph

    def expand(self, node: proto.NodeProto) -> Sequence[str]:
        def input_types() -> list[proto.TypeProto]:
            return [self.types.of(self.graph, tensor) for tensor in self._inputs(node)]

        if subgraphs(node):
            raise UnsupportedError
        function = self._whole.function(node) or standard_body(node, self._opsets, input_types)
        inputs, opsets = self._inputs(node), {**self._opsets, **opsets_of(function)}
        if len(inputs) > len(function.input) or any(node.output[len(function.output) :]):
            raise FormatError("it has more inputs or results than its function")
        place = self._place or f" in {_operator(node)}"
        inner = _Scope(self._whole, self.graph, opsets, self._depth + 1, place)
        inner.tensors = {name: t for name, t in zip(function.input, inputs, strict=False) if t}
        inner.add_nodes(instantiated(function, node), function.value_info)
        pairs = zip(function.output, node.output, strict=False)
        return [name and inner.find(formal, "its function returns") for formal, name in pairs]

    @contextmanager
    def defining(self, what: str, names: Sequence[str]) -> Iterator[list[str]]:
        """Names the tensors that the block makes. What is unsupported is noted, to go on."""
        made: list[str] = []
        try:
            yield made
        except UnsupportedError as error:
            reason = f"{what} with {error}" if str(error) else what
            # A type is also unknown after whatever was refused.
            if not (isinstance(error, UnknownTypeError) and self._whole.unsupported):
                self._whole.unsupported[reason + self._place] += 1
            made = [self.graph._define(self.graph._fresh("unknown"), None) for _ in names]
        for position, name in enumerate(names):
            if name in self.tensors:
                raise FormatError(f"tensor {name!r} is defined twice")
            if name and position >= len(made):
                raise FormatError(f"{what} has {len(made)} results, not {len(names)}")
            if name:
                self.tensors[name] = made[position]

    def find(self, name: str, role: str) -> str:
        if name in self.tensors:
            return self.tensors[name]
        if self._outer is None:
            raise FormatError(f"{role} {name!r}, which nothing defines")
        tensor, outer, graph = self._outer.find(name, role), self._outer.graph, self.graph
        if tensor in outer.constants and tensor not in graph.constants:
            graph._fix(graph._define(tensor, None), outer.constants[tensor])
        elif tensor not in graph._tensors:
            self.types.share(graph.input(tensor, None), outer)
        self._captured[name] = tensor
        return tensor

    def _inputs(self, node: proto.NodeProto) -> list[str | None]:
        role = f"{_operator(node)} node {node.name!r} reads"
        return [self.find(name, role) if name else None for name in node.input]

    def _node(self, node: proto.NodeProto) -> Sequence[str]:
        operator = _operator(node)
        converter = None if self._whole.function(node) else _CONVERTERS.get(operator)
        if converter and operator in OPERATORS and _may_have_changed(operator, self.opset):
            raise UnsupportedError(f"opset {self.opset}")
        call = Call(self, node, self._inputs(node))
        try:
            results = as_results((converter or Call.body)(call))
        except (ValueError, TypeError, LookupError) as error:
            raise FormatError(f"{operator} node {call.label!r} is invalid: {error}") from error
        if call.unread:
            raise UnsupportedError(" and ".join(f"attribute {name}" for name in call.unread))
        return results


def _operator(node: proto.NodeProto) -> str:
    return f"{node.domain}.{node.op_type}" if domain_of(node.domain) else node.op_type


def _require_few(nodes: int) -> None:
    if nodes > MOST_LAYERS:
        raise FormatError(f"it has {nodes:,} nodes or more, over {MOST_LAYERS:,}")


def _declared(value: proto.ValueInfoProto) -> Input:
    if (kind := value.type.WhichOneof("value")) != "tensor_type":
        raise UnsupportedError(kind or "no type")
    tensor = value.type.tensor_type
    sizes = tuple(
        size.dim_value
        if size.HasField("dim_value") and size.dim_value >= 0
        else as_text(size.dim_param) or None
        for size in tensor.shape.dim
    )
    return Input(sizes if tensor.HasField("shape") else None, element_type(tensor.elem_type))


def _about(model: proto.ModelProto) -> About:
    metadata = {as_text(entry.key): as_text(entry.value) for entry in model.metadata_props}
    origin: dict[str, str | int] = {
        "producer_name": model.producer_name,
        "domain": model.domain,
        "description": model.doc_string,
        "graph_name": model.graph.name,
        "graph_description": model.graph.doc_string,
    }
    if model.HasField("model_version"):
        origin["version"] = model.model_version
    outputs = {}
    for value in model.graph.output:
        with suppress(UnsupportedError):  # a file need not declare them
            outputs[value.name] = Output(*_declared(value))
    return About(metadata, {name: as_text(each) for name, each in origin.items()}, outputs)


def _may_have_changed(operator: str, opset: int) -> bool:
    """Whether an operator may be defined otherwise than in the opsets that converters follow."""
    if OLDEST_OPSET <= opset <= NEWEST_OPSET:
        return False
    import onnx

    if opset < OLDEST_OPSET:
        is_known = onnx.defs.has(operator, OLDEST_OPSET)
        return not is_known or onnx.defs.get_schema(operator, OLDEST_OPSET).since_version > opset
    if opset > onnx.defs.onnx_opset_version():
        return True
    return onnx.defs.get_schema(operator, opset).since_version > NEWEST_OPSET


def _in_order(nodes: Sequence[proto.NodeProto]) -> Sequence[proto.NodeProto]:
    """The nodes in topological order, which tools that edit models forget to keep."""
    makers = {name: i for i, node in enumerate(nodes) for name in node.output if name}
    needs = {i: {makers[t] for t in _reads(node) if t in makers} for i, node in enumerate(nodes)}
    if all(max(earlier, default=-1) < i for i, earlier in needs.items()):
        return nodes
    try:
        return [nodes[i] for i in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        names = " -> ".join(repr(nodes[i].name or nodes[i].op_type) for i in error.args[1][:8])
        raise FormatError(f"its nodes form a cycle: {names}") from None


def _reads(node: proto.NodeProto) -> set[str]:
    """A node's inputs, and the tensors that its subgraphs read from outside."""
    names = set(node.input)
    for graph in subgraphs(node):
        used = {value.name for value in graph.output}.union(*map(_reads, graph.node))
        given = {value.name for value in (*graph.input, *graph.initializer)}
        names |= used - given.union(*(inner.output for inner in graph.node))
    return names
