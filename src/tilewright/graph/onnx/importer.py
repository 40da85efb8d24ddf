"""From an ONNX model to a graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

from google.protobuf.message import DecodeError

from tilewright.errors import FormatError, UnsupportedError
from tilewright.graph.layers.base import as_results
from tilewright.graph.layers.views import Squeeze
from tilewright.graph.limits import MOST_LAYERS
from tilewright.graph.onnx import arithmetic, movement, neural, quantization
from tilewright.graph.onnx.call import Call, Converter, Late
from tilewright.graph.onnx.messages import proto
from tilewright.graph.onnx.tensors import TensorReader, element_type
from tilewright.graph.structure import Graph

OLDEST_OPSET, NEWEST_OPSET = 7, 29
OPERATORS: Mapping[str, Converter] = {
    **arithmetic.OPERATORS,
    **movement.OPERATORS,
    **neural.OPERATORS,
    **quantization.OPERATORS,
}
_CONVERTERS = {
    **OPERATORS,
    **{f"com.microsoft.{name}": each for name, each in quantization.RUNTIME_OPERATORS.items()},
}
_DOMAINS = ("", "ai.onnx")
_SQUEEZING_BRANCHES = ([["Squeeze"], ["Identity"]], [["Constant", "Squeeze"], ["Identity"]])


def parse(data: bytes) -> proto.ModelProto:
    model = proto.ModelProto()
    try:
        model.ParseFromString(data)
    except DecodeError:
        raise FormatError("it is truncated or damaged, or is no ONNX or saved model") from None
    return model


def to_graph(model: proto.ModelProto, path: Path | None = None) -> Graph:
    """The graph of an ONNX model. Its external data lies beside `path`, where it was read."""
    versions = [entry.version for entry in model.opset_import if entry.domain in _DOMAINS]
    if not model.opset_import or not model.graph.output:
        raise FormatError("it names no opset or no output: it is truncated, or is no ONNX model")
    if len(model.graph.node) > MOST_LAYERS:
        raise FormatError(f"it has {len(model.graph.node):,} nodes, over {MOST_LAYERS:,}")
    return _Importer(max(versions, default=NEWEST_OPSET), TensorReader(path)).convert(model.graph)


class _Importer:
    def __init__(self, opset: int, reader: TensorReader) -> None:
        self._opset, self._reader, self._graph = opset, reader, Graph()
        self._tensors: dict[str, str] = {}  # the graph's name for each of the model's
        self._unsupported: Counter[str] = Counter()

    def convert(self, source: proto.GraphProto) -> Graph:
        graph, nodes = self._graph, _in_order(source.node)
        graph._reserve(value.name for value in source.input)
        for tensor in source.initializer:
            with self._defining("weights", [tensor.name]) as made:
                made.append(graph._adopt(tensor.name, self._reader.read(tensor)))
        for sparse in source.sparse_initializer:
            with self._defining("weights", [name := sparse.values.name]) as made:
                made.append(graph._adopt(name, self._reader.read_sparse(sparse)))
        # Older exporters list the weights among the inputs too.
        for value in [value for value in source.input if value.name not in self._tensors]:
            with self._defining("an input", [value.name]) as made:
                made.append(self._input(value))
        for node in nodes:
            name = node.op_type if node.domain in _DOMAINS else f"{node.domain}.{node.op_type}"
            with self._defining(name, node.output) as made:
                made += self._node(name, node)
        if self._unsupported:
            counts = sorted(self._unsupported.items())
            listed = ", ".join(what if n == 1 else f"{what} ({n} times)" for what, n in counts)
            raise UnsupportedError(f"the model uses what Tilewright does not support: {listed}")
        for name in dict.fromkeys(value.name for value in source.output):
            graph.output(self._find(name, "the model returns"), name)
        return graph

    @contextmanager
    def _defining(self, what: str, names: Sequence[str]) -> Iterator[list[str]]:
        """Names the tensors that the block makes. What is unsupported is noted, to go on."""
        made: list[str] = []
        try:
            yield made
        except UnsupportedError as error:
            self._unsupported[f"{what} with {error}" if str(error) else what] += 1
            made = [self._graph.input(self._graph._fresh("unknown"), None) for _ in names]
        for position, name in enumerate(names):
            if name in self._tensors:
                raise FormatError(f"tensor {name!r} is defined twice")
            if name and position >= len(made):
                raise FormatError(f"{what} has {len(made)} results, not {len(names)}")
            if name:
                self._tensors[name] = made[position]

    def _input(self, value: proto.ValueInfoProto) -> str:
        if (kind := value.type.WhichOneof("value")) != "tensor_type":
            raise UnsupportedError(kind or "no type")
        tensor = value.type.tensor_type
        sizes = [
            size.dim_value
            if size.HasField("dim_value") and size.dim_value >= 0
            else size.dim_param or None
            for size in tensor.shape.dim
        ]
        shape = sizes if tensor.HasField("shape") else None
        return self._graph.input(value.name, shape, element_type(tensor.elem_type))

    def _node(self, operator: str, node: proto.NodeProto) -> Sequence[str]:
        if operator == "If":
            return self._squeeze_if(node)
        if operator not in _CONVERTERS:
            raise UnsupportedError
        if operator in OPERATORS and _may_have_changed(operator, self._opset):
            raise UnsupportedError(f"opset {self._opset}")
        role = f"{operator} node {node.name!r} reads"
        inputs = [self._find(name, role) if name else None for name in node.input]
        call = Call(self._graph, node, inputs, self._opset, self._reader)
        try:
            results = as_results(_CONVERTERS[operator](call))
        except (ValueError, TypeError, LookupError) as error:
            raise FormatError(f"{operator} node {call.label!r} is invalid: {error}") from error
        if call.unread:
            raise UnsupportedError(" and ".join(f"attribute {name}" for name in call.unread))
        return results

    def _squeeze_if(self, node: proto.NodeProto) -> Sequence[str]:
        """Convert the If that PyTorch writes for `x.squeeze(axis)` on an axis of unknown size."""
        branches = {attribute.name: attribute.g for attribute in node.attribute}
        then, otherwise = branches["then_branch"], branches["else_branch"]
        operators = [[inner.op_type for inner in branch.node] for branch in (then, otherwise)]
        if operators not in _SQUEEZING_BRANCHES or not all(map(_returns_last, (then, otherwise))):
            raise UnsupportedError
        *constants, squeeze = then.node
        if squeeze.input[0] != otherwise.node[0].input[0]:
            raise UnsupportedError
        inner = {each.output[0]: self._node("Constant", each)[0] for each in constants}
        inputs = [inner.get(name) or self._find(name, "a branch reads") for name in squeeze.input]
        call = Call(self._graph, squeeze, inputs, self._opset, self._reader)
        condition = Late(self._find(node.input[0], "a branch depends on"))
        return [call.emit(Squeeze, call[0], axes=call.parameter("axes", 1), condition=condition)]

    def _find(self, name: str, role: str) -> str:
        if name not in self._tensors:
            raise FormatError(f"{role} {name!r}, which nothing defines")
        return self._tensors[name]


def _returns_last(branch: proto.GraphProto) -> bool:
    return [value.name for value in branch.output] == list(branch.node[-1].output)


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
    needs = {i: {makers[t] for t in node.input if t in makers} for i, node in enumerate(nodes)}
    if all(max(earlier, default=-1) < i for i, earlier in needs.items()):
        return nodes
    try:
        return [nodes[i] for i in TopologicalSorter(needs).static_order()]
    except CycleError as error:
        names = " -> ".join(repr(nodes[i].name or nodes[i].op_type) for i in error.args[1][:8])
        raise FormatError(f"its nodes form a cycle: {names}") from None
