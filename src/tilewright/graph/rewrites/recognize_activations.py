"""Gives their names to activations that exporters spell out, such as x * sigmoid(x).

Such a chain reads its input twice, which keeps it from fusing with the kernel before it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from tilewright.graph.layers.arithmetic import Elementwise, chain
from tilewright.graph.structure import Graph, Node
from tilewright.operations.post_ops import WITH_OPERAND


class _Link(NamedTuple):
    kind: str
    numbers: tuple[float, ...] = ()
    operand: float | str | None = None  # a number, "x" for the chain's input, or "other"


_TIMES_X, _HALVE = _Link("multiply", (), "x"), _Link("multiply", (), 0.5)
_ONE_PLUS_ERF = (_Link("erf"), _Link("add", (1,), 1))
_BY_ROOT_TWO = (_Link("divide", (), math.sqrt(2)), _Link("multiply", (), math.sqrt(0.5)))
_SPELLINGS: Sequence[tuple[str, Sequence[_Link]]] = (
    ("silu", [_Link("sigmoid"), _TIMES_X]),
    ("hard_swish", [_Link("hard_sigmoid", (1 / 6, 0.5)), _TIMES_X]),
    (
        "hard_swish",
        [_Link("add", (1,), 3), _Link("clip", (0, 6)), _TIMES_X, _Link("divide", (), 6)],
    ),
    ("mish", [_Link("softplus", (1, 1)), _Link("tanh", (1, 1)), _TIMES_X]),
    *(
        ("gelu", [start, *_ONE_PLUS_ERF, *end])
        for start in _BY_ROOT_TWO
        for end in ([_TIMES_X, _HALVE], [_HALVE, _TIMES_X])
    ),
)


def recognize_activations(graph: Graph) -> Graph:
    return graph._with_nodes([_recognized(graph, node) for node in graph.nodes])


def _recognized(graph: Graph, node: Node) -> Node:
    if not isinstance(node.layer, Elementwise) or node.inputs[0] not in node.inputs[1:]:
        return node
    links = list(_links(graph, node, node.layer))
    is_double = node.inputs[0] in graph.specs and graph.specs[node.inputs[0]].dtype.itemsize == 8
    tolerance = 1e-15 if is_double else 1e-7  # the constants were rounded to the data's type
    for name, spelling in _SPELLINGS:
        pairs = zip(links, spelling, strict=False)
        if len(links) >= len(spelling) and all(_agree(*pair, tolerance) for pair in pairs):
            used = sum(link.operand is not None for link in spelling)
            layer = chain(name, *node.layer.post_ops[len(spelling) :])
            return replace(node, layer=layer, inputs=(node.inputs[0], *node.inputs[1 + used :]))
    return node


def _links(graph: Graph, node: Node, layer: Elementwise) -> Iterator[_Link]:
    operands = iter(node.inputs[1:])
    for kind, numbers in layer.post_ops:
        if kind not in WITH_OPERAND:
            yield _Link(kind, numbers)
        elif (name := next(operands)) == node.inputs[0]:
            yield _Link(kind, numbers, "x")
        else:
            yield _Link(kind, numbers, graph._scalar(name) or "other")


def _agree(found: _Link, wanted: _Link, tolerance: float) -> bool:
    pairs = zip((*found.numbers, found.operand), (*wanted.numbers, wanted.operand), strict=True)
    return found.kind == wanted.kind and all(
        math.isclose(a, b, rel_tol=tolerance)
        if isinstance(a, int | float) and isinstance(b, int | float)
        else a == b
        for a, b in pairs
    )
