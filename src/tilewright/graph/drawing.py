"""A graph in Graphviz's DOT language."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator

from tilewright.graph.control import ControlFlow, Subgraph
from tilewright.graph.report import layer_text, printable
from tilewright.graph.structure import Graph, Node

_LINE_WIDTH = 48
_MOST_LINES = 12  # for one name or one layer's parameters
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def to_dot(graph: Graph) -> str:
    """A graph as DOT text. Layers are boxes that list their constants; other tensors are arrows."""
    statements = ["node [shape=box, fontname=Helvetica]", "edge [fontname=Helvetica, fontsize=10]"]
    statements += _statements(graph, "")
    return "".join(["digraph model {\n", *(f"  {line};\n" for line in statements), "}\n"])


def _statements(graph: Graph, prefix: str) -> Iterator[str]:
    """Those that draw a graph. Its subgraphs are frames, each tied to its layer."""
    sources = {}
    for number, (name, declared) in enumerate(graph.inputs.items()):
        sources[name] = source = f"{prefix}input{number}"
        label = _label(name, "" if isinstance(graph, Subgraph) else str(declared))
        yield f"{source} [shape=ellipse, label={label}]"
    for number, node in enumerate(graph.nodes):
        box = f"{prefix}layer{number}"
        yield f"{box} [label={_label(*_facts(graph, node))}]"
        yield from _arrows(graph, sources, node.reads, box)
        sources |= dict.fromkeys(node.outputs, box)
        if isinstance(node.layer, ControlFlow):
            for role, inner in node.layer.subgraphs.items():
                inside = ";\n  ".join(_statements(inner, f"{box}_{role}_"))
                yield f"subgraph cluster_{box}_{role} {{ label={_label(role)};\n  {inside} }}"
                yield f"{box}_{role}_output0 -> {box} [style=dashed]"
    for number, (name, tensor) in enumerate(graph.outputs.items()):
        target = f"{prefix}output{number}"
        yield f"{target} [shape=ellipse, peripheries=2, label={_label(name)}]"
        yield from _arrows(graph, sources, [tensor], target)


def _facts(graph: Graph, node: Node) -> list[str]:
    constants = [_type(graph, name) for name in node.inputs if name in graph.constants]
    text, kind = layer_text(node), getattr(node.layer, "kind", None)
    if kind and "kind=" not in text:  # a layer does not print its defaults
        text = f"{kind}: {text}"
    return [node.name, text, " ".join(constants)]


def _arrows(
    graph: Graph, sources: dict[str, str], tensors: Iterable[str], target: str
) -> Iterator[str]:
    for name in tensors:
        if name in sources:
            yield f"{sources[name]} -> {target} [label={_label(_type(graph, name))}]"


def _type(graph: Graph, tensor: str) -> str:
    spec = graph.specs.get(tensor)
    return "" if spec is None else f"{spec.dtype}[{','.join(map(str, spec.shape))}]"


def _label(*texts: str) -> str:
    lines = (
        line.translate(_ESCAPES)
        for text in texts
        for line in textwrap.wrap(printable(text), _LINE_WIDTH, max_lines=_MOST_LINES)
    )
    return '"' + "\\n".join(lines) + '"'
