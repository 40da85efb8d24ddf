"""Tables of a model's layers: what they are, what runs them, and how long they take."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.graph.stages import Visit
from tilewright.graph.structure import Graph, Node
from tilewright.operations.specs import Shape

_WIDEST_NAME = 40
# Spaces and joiners that ordinary text has, though Python does not call them printable.
_HARMLESS = dict.fromkeys(map(ord, "\u00a0\u202f\u3000\u200c\u200d"))


class LayerTime(NamedTuple):
    name: str
    layer: str
    result: str
    runs_on: str  # the name of a plan, "NumPy", "view" or "planned per run"
    seconds: float


@dataclass(frozen=True)
class Profile:
    """The median time of each layer, in the order of a run. Print it for a table.

    Each of its `layers` has a `name`, its `seconds`, and as text the `layer`, its `result` and what
    it `runs_on`.
    """

    layers: Sequence[LayerTime]

    @property
    def seconds(self) -> float:
        """The sum over the layers."""
        return sum(layer.seconds for layer in self.layers)

    def __str__(self) -> str:
        total = self.seconds or 1
        rows = [
            (f"{t.seconds * 1e3:8.3f}", f"{t.seconds / total:6.1%}", *_columns(*t[:4]))
            for t in self.layers
        ]
        heading = ("      ms", " share", *_columns("name", "layer", "result", "runs on"))
        return table([heading, *rows, (f"{self.seconds * 1e3:8.3f}", "", "in all")])


def layer_times(visits: Sequence[Visit], seconds: Mapping[Any, float]) -> list[LayerTime]:
    """A row for each node of some stages. `seconds` go by a node's results."""
    rows = []
    for visit in visits:
        graph, sized = visit.variant.executable.graph, visit.sized
        planned = [node for node in graph.nodes if node.outputs[0] in graph.specs]
        for node, spec in sized.with_values([(n, graph.specs[n.outputs[0]]) for n in planned]):
            rows.append((node, f"{spec.dtype}{list(spec.shape)}", sized.where(node)))
        rows += [(node, "?", "planned per run") for node in visit.variant.remainder.evaluated]
    if later := visits[-1].variant.remainder.graph:
        rows += [(node, "?", "planned in its first run") for node in later.nodes]
    return [
        LayerTime(node.name, layer_text(node), result, where, seconds.get(node.outputs, 0.0))
        for node, result, where in rows
    ]


def describe(graph: Graph, shapes: Mapping[str, Shape], visits: Sequence[Visit]) -> str:
    """The inputs and outputs of the graph, then the layers that run for one set of shapes."""
    lines = [f"input  {printable(name)}: {declared}" for name, declared in graph.inputs.items()]
    lines += [f"output {printable(name)}" for name in graph.outputs]
    if not visits:
        lines.append("Its layers are chosen once it has run, or has been prepared for some shapes.")
        rows = [(printable(node.name), layer_text(node)) for node in graph.nodes]
        return "\n".join([*lines, table(rows)])
    listed = ", ".join(f"{printable(name)} {shape}" for name, shape in shapes.items())
    size = max(visit.sized.layout.arena_bytes for visit in visits)
    lines.append(f"For {listed or 'no input'}, in {size:,} bytes of tensors:")
    steps = [_columns(*layer[:4]) for layer in layer_times(visits, {})]
    return "\n".join([*lines, table([_columns("name", "layer", "result", "runs on"), *steps])])


def _columns(name: str, layer: str, result: str, runs_on: str) -> tuple[str, ...]:
    short = name if len(name) <= _WIDEST_NAME else "..." + name[3 - _WIDEST_NAME :]
    return printable(short), result, runs_on, layer


def layer_text(node: Node) -> str:
    return f"{node.layer} with computed {', '.join(node.late)}" if node.late else str(node.layer)


def printable(name: str) -> str:
    """Names come from files, and must not steer a terminal."""
    return name if name.translate(_HARMLESS).isprintable() else repr(name)


def table(rows: Sequence[Sequence[str]]) -> str:
    count = max(map(len, rows), default=0)
    widths = [max(len(row[i]) for row in rows if i < len(row)) for i in range(count)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
