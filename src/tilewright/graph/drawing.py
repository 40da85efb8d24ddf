"""A graph in Graphviz's DOT language."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator

from tilewright.graph.report import layer_text, printable
from tilewright.graph.structure import Graph, Node

_LINE_WIDTH = 48
_MOST_LINES = 12  # for one name or one layer's parameters
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def to_dot(graph: Graph) -> str:
    """A graph as DOT text. Layers are boxes that list their constants; other tensors are arrows."""
    statements = ["node [shape=box, fontname=Helvetica]", "edge [fontname=Helvetica, fontsize=10]"]
    sources = {}
    for number, (name, declared) in enumerate(graph.inputs.items()):
        sources[name] = f"input{number}"
        statements.append(f"input{number} [shape=ellipse, label={_label(name, str(declared))}]")
    for number, node in enumerate(graph.nodes):
        statements.append(f"layer{number} [label={_label(*_facts(graph, node))}]")
        statements += _arrows(graph, sources, node.reads, f"layer{number}")
        sources |= dict.fromkeys(node.outputs, f"layer{number}")
    for number, (name, tensor) in enumerate(graph.outputs.items()):
        statements.append(f"output{number} [shape=ellipse, peripheries=2, label={_label(name)}]")
        statements += _arrows(graph, sources, [tensor], f"output{number}")
    return "".join(["digraph model {\n", *(f"  {line};\n" for line in statements), "}\n"])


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
