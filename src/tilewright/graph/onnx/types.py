"""The types and shapes of a model's tensors in ONNX's terms, on which function bodies depend."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from functools import partial

from tilewright.errors import UnsupportedError
from tilewright.graph.onnx.messages import proto
from tilewright.graph.structure import Graph

_LONGEST_SHAPE = 64  # in elements, of a constant whose values may bear on a shape


class UnknownTypeError(UnsupportedError):
    """A function body depends on a type that is neither declared nor inferred."""


class Types:
    """ONNX's inference, put off until a type is asked for, since few models need it.

    A graph cannot say: it knows a tensor's type and rank only once it knows all the sizes.
    """

    def __init__(self) -> None:
        self._known: dict[str, proto.TypeProto] = {}
        self._pending: deque[Callable[[], None]] = deque()

    def declare(self, tensor: str, declared: proto.TypeProto, *, is_checked: bool = False) -> None:
        """Note what a file says of a tensor. Its sizes count only if each run checks them."""
        self._pending.append(partial(self._learn, tensor, declared, has_sizes=is_checked))

    def equate(self, tensor: str, graph: Graph, source: str) -> None:
        """Note that a tensor has the element type of one in some graph."""

        def copy() -> None:
            found = proto.TypeProto()
            found.tensor_type.elem_type = self._type(graph, source).tensor_type.elem_type
            self._learn(tensor, found)

        self._pending.append(copy)

    def share(self, tensor: str, graph: Graph) -> None:
        """Note what a graph knows of one of its tensors, which a subgraph reads."""
        self._pending.append(lambda: self._learn(tensor, self._type(graph, tensor)))

    def follow(
        self, graph: Graph, node: proto.NodeProto, opset: int, tensors: Mapping[str, str]
    ) -> None:
        """Note a standard node. `tensors` has the graph's name for each tensor that it uses."""
        self._pending.append(partial(self._infer, graph, node, opset, tensors))

    def of(self, graph: Graph, tensor: str | None) -> proto.TypeProto:
        """A tensor's type. That of an input that is left out is empty."""
        while self._pending:
            self._pending.popleft()()
        if tensor is None:
            return proto.TypeProto()
        if not (found := self._type(graph, tensor)).tensor_type.elem_type:
            raise UnknownTypeError("an input whose type the model does not declare")
        return found

    def _type(self, graph: Graph, tensor: str) -> proto.TypeProto:
        from onnx import helper

        if (spec := graph.specs.get(tensor)) is None:
            return self._known.get(tensor, proto.TypeProto())
        code = helper.np_dtype_to_tensor_dtype(spec.dtype)
        return helper.make_tensor_type_proto(code, spec.shape)

    def _learn(self, tensor: str, found: proto.TypeProto, *, has_sizes: bool = True) -> None:
        known = self._known.get(tensor)
        if found.tensor_type.elem_type and not (known and known.tensor_type.HasField("shape")):
            self._known[tensor] = found = deepcopy(found)
            for size in found.tensor_type.shape.dim:
                if not has_sizes or size.dim_value < 0:
                    size.Clear()

    def _infer(
        self, graph: Graph, node: proto.NodeProto, opset: int, tensors: Mapping[str, str]
    ) -> None:
        import onnx

        inputs = {name: tensors[name] for name in node.input if name in tensors}
        types = {name: self._type(graph, tensor) for name, tensor in inputs.items()}
        values = {
            name: onnx.numpy_helper.from_array(graph.constants[tensor], name)
            for name, tensor in inputs.items()
            if tensor in graph.constants and graph.constants[tensor].size <= _LONGEST_SHAPE
        }
        with suppress(Exception):  # whatever C++ objects to, the types stay unknown
            schema = onnx.defs.get_schema(node.op_type, opset)
            found = onnx.shape_inference.infer_node_outputs(schema, node, types, values)
            for name in filter(None, found):
                self._learn(tensors[name], found[name])
