"""One use of an ONNX operator, as its converter sees it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import Any, Protocol, TypeAlias

import numpy as np

from tilewright.errors import FormatError, UnsupportedError
from tilewright.graph.control import Subgraph
from tilewright.graph.importing import Late, add_layer
from tilewright.graph.layers.base import Layer, bundled
from tilewright.graph.onnx.messages import proto
from tilewright.graph.onnx.tensors import TensorReader
from tilewright.graph.onnx.types import Types
from tilewright.graph.structure import Graph
from tilewright.operations.intake import Array

_REQUIRED: Any = object()
# Where an attribute of each type has its value.
_FIELDS = {
    "FLOAT": "f",
    "INT": "i",
    "STRING": "s",
    "FLOATS": "floats",
    "INTS": "ints",
    "STRINGS": "strings",
    "GRAPH": "g",
}


class Scope(Protocol):
    """The graph or function body that a node stands in."""

    graph: Graph
    opset: int
    reader: TensorReader
    types: Types

    @property
    def position(self) -> int:
        """The number of the node in hand, among all of the model's."""

    def subgraph(self, source: proto.GraphProto, inputs: Sequence[str]) -> Subgraph:
        """Convert a graph whose inputs have the element types of these tensors.

        Each tensor that it reads from outside is a further input, or a constant, of the same name.
        """

    def expand(self, node: proto.NodeProto) -> Sequence[str]:
        """Add the standard's function body for a node, and give its results."""


class Call:
    """One node of an ONNX model. Its `inputs` are tensors of the graph, or None if left out."""

    def __init__(self, scope: Scope, node: proto.NodeProto, inputs: Sequence[str | None]) -> None:
        self.scope, self._node, self.inputs = scope, node, inputs
        self.graph, self.opset, self._reader = scope.graph, scope.opset, scope.reader
        self.label = str(node.name or next(filter(None, node.output), node.op_type))
        self.results = max((i + 1 for i, name in enumerate(node.output) if name), default=1)
        # Whatever a converter leaves here might change the answer, so it is refused.
        self.unread = {attribute.name: attribute for attribute in node.attribute}

    def __getitem__(self, position: int) -> str:
        if (tensor := self.optional(position)) is None:
            raise FormatError(f"input {position} is missing")
        return tensor

    def optional(self, position: int) -> str | None:
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def given(self) -> list[str]:
        """The inputs that are not left out."""
        return [tensor for tensor in self.inputs if tensor is not None]

    def attribute(self, name: str, default: Any = _REQUIRED) -> Any:
        if name not in self.unread:
            if default is _REQUIRED:
                raise FormatError(f"attribute {name} is missing")
            return default
        attribute = self.unread.pop(name)
        kind = proto.AttributeProto.AttributeType.Name(attribute.type)
        if kind == "TENSOR":
            return self._reader.read(attribute.t)
        if kind == "SPARSE_TENSOR":
            return self._reader.read_sparse(attribute.sparse_tensor)
        if kind not in _FIELDS:
            raise FormatError(f"attribute {name} cannot have type {kind}")
        value = getattr(attribute, _FIELDS[kind])
        return [as_text(item) for item in value] if kind.endswith("S") else as_text(value)

    def fields(self, **attributes: str) -> dict[str, Any]:
        """Each keyword names a field's attribute. A field whose attribute is absent is left out."""
        return {f: self.attribute(name) for f, name in attributes.items() if name in self.unread}

    def peek(self, name: str, default: Any) -> Any:
        """An attribute's value, left unread for another converter."""
        other = copy(self)
        other.unread = dict(self.unread)
        return other.attribute(name, default)

    def on(self, inputs: Sequence[str | None]) -> Call:
        """A call with the same attributes and other inputs, for another operator's converter."""
        other = copy(self)
        other.inputs = inputs
        return other

    def flag(self, name: str, default: bool = False) -> bool:
        return bool(self.attribute(name, default))

    def word(self, name: str, meanings: Mapping[str, Any]) -> Any:
        """The meaning of an attribute's word. The first word is its default."""
        word = self.attribute(name, next(iter(meanings)))
        if word not in meanings:
            raise UnsupportedError(f"{name}={word!r}")
        return meanings[word]

    def require(self, name: str, *allowed: Any) -> None:
        """Accept an attribute only with one of these values."""
        if (value := self.attribute(name, allowed[0])) not in allowed:
            raise UnsupportedError(f"{name}={value!r}")

    def ignore(self, *names: str) -> None:
        for name in names:
            self.unread.pop(name, None)

    def late(self, position: int, default: Any = None) -> Any:
        return default if (tensor := self.optional(position)) is None else Late(tensor)

    def parameter(self, name: str, position: int, default: Any = None) -> Any:
        """A value that was an attribute in early opsets and is an input in later ones."""
        return self.attribute(name, self.late(position, default))

    def constant(self, array: Array | np.generic) -> str:
        return self.graph._adopt(self.label, np.asarray(array))

    def emit(self, kind: type[Layer], /, *inputs: str, results: int = 1, **fields: Any) -> Any:
        """Add a layer, and give its result or a tuple of several."""
        return add_layer(self.graph, self.label, kind, inputs, fields, results)

    def body(self) -> Any:
        """Add the operator's function body, for a form of it that its converter does not serve.

        The body gets the node as the file has it, whichever attributes have been read.
        """
        self.unread.clear()
        return bundled(self.scope.expand(self._node))


# Adds an operator's layers to the graph, and gives its result or a tuple of several.
Converter: TypeAlias = Callable[[Call], Any]


def as_text(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else value
