"""What the readers of ONNX and TFLite files have in common."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tilewright.errors import UnsupportedError
from tilewright.graph.layers.base import Layer, bundled
from tilewright.graph.structure import Graph, Node


class Late(NamedTuple):
    """Stands for a layer's field whose value is that of a tensor."""

    tensor: str


def add_layer(
    graph: Graph,
    label: str,
    kind: type[Layer],
    inputs: Sequence[str],
    fields: Mapping[str, Any],
    results: int,
) -> Any:
    """Add a layer whose fields may be `Late`, and give its result or a tuple of several."""
    late = {name: value.tensor for name, value in fields.items() if isinstance(value, Late)}
    layer = kind(**{name: value for name, value in fields.items() if name not in late})
    outputs = tuple(graph._fresh(label) for _ in range(results))
    graph._append(Node(label, layer, tuple(inputs), outputs, late))
    return bundled(outputs)


def require_supported(refusals: Mapping[str, int]) -> None:
    """Raise one error for all that was refused, given how often each thing was."""
    if counts := sorted(refusals.items()):
        listed = ", ".join(what if n == 1 else f"{what} ({n} times)" for what, n in counts)
        raise UnsupportedError(f"the model uses what Tilewright does not support: {listed}")
