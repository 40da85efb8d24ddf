"""Function bodies: a model's own functions, and the standard's definitions of its operators.

The onnx package is slow to import, so only a model that needs a standard body imports it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from itertools import zip_longest
from typing import Any, TypeAlias

from tilewright.errors import FormatError, UnsupportedError
from tilewright.graph.onnx.messages import proto

# The version of each domain of operators. That of the standard ones is "".
Opsets: TypeAlias = Mapping[str, int]


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets_of(source: proto.ModelProto | proto.FunctionProto) -> Opsets:
    """The newest version of each domain that a model or a function imports."""
    return dict(sorted((domain_of(entry.domain), entry.version) for entry in source.opset_import))


def subgraphs(node: proto.NodeProto) -> list[proto.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def instantiated(function: proto.FunctionProto, call: proto.NodeProto) -> Sequence[proto.NodeProto]:
    """A function's nodes with a call's attributes, and without the inputs that it leaves out."""
    values = {each.name: each for each in (*function.attribute_proto, *call.attribute)}
    absent = {formal for formal, given in zip_longest(function.input, call.input) if not given}

    def fill(nodes: Iterable[proto.NodeProto]) -> None:
        for node in nodes:
            for graph in subgraphs(node):
                fill(graph.node)
            node.input[:] = ["" if name in absent else name for name in node.input]
            for attribute in [each for each in node.attribute if each.ref_attr_name]:
                if (value := values.get(attribute.ref_attr_name)) is None:
                    node.attribute.remove(attribute)
                else:
                    name = attribute.name
                    attribute.CopyFrom(value)
                    attribute.name = name

    fill((copy := deepcopy(function)).node)
    return list(copy.node)


def standard_body(
    node: proto.NodeProto, opsets: Opsets, input_types: Callable[[], Sequence[proto.TypeProto]]
) -> proto.FunctionProto:
    """The standard's definition of an operator in terms of others, with its default attributes."""
    import onnx

    domain = domain_of(node.domain)
    opset = opsets.get(domain, 0)
    if not (0 < opset < 1 << 31 and onnx.defs.has(node.op_type, opset, domain)):
        raise UnsupportedError
    schema = onnx.defs.get_schema(node.op_type, opset, domain)
    if not (schema.has_function or schema.has_context_dependent_function):  # type: ignore[attr-defined]
        raise UnsupportedError
    if opset > onnx.defs.onnx_opset_version():
        raise UnsupportedError(f"opset {opset}")
    if unknown := [each.name for each in node.attribute if each.name not in schema.attributes]:
        raise UnsupportedError(" and ".join(f"attribute {name}" for name in unknown))
    context = onnx.checker.C.CheckerContext()
    context.ir_version, context.opset_imports = onnx.IR_VERSION, {node.domain: opset}
    try:
        onnx.checker.check_node(node, context)  # the builders of bodies trust the node
    except onnx.checker.ValidationError as error:
        raise FormatError(str(error)) from None
    function = proto.FunctionProto()
    function.ParseFromString(_serialized_body(schema, node, opset, input_types))
    if not function.node:
        raise UnsupportedError("attributes or types that its function body does not cover")
    defaults = (each.default_value for each in schema.attributes.values())
    function.attribute_proto.extend(value for value in defaults if value.name)
    return function


def _serialized_body(
    schema: Any, node: proto.NodeProto, opset: int, types: Callable[[], Sequence[proto.TypeProto]]
) -> bytes:
    """The body for the newest opset up to the model's, or else the first that was written."""
    written = schema.all_function_opset_versions
    version = max((each for each in written if each <= opset), default=min(written))
    if version in schema.function_opset_versions:
        return bytes(schema.get_function_with_opset_version(version))
    build = schema.get_context_dependent_function_with_opset_version
    given = [each.SerializeToString() for each in types()]
    try:
        return bytes(build(version, node.SerializeToString(), given))
    except Exception as error:  # C++ raises errors of any class
        raise FormatError(f"its function body cannot be built: {error}") from None
