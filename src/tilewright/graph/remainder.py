"""What is left of a graph once the layers of known shape have run.

Small integer tensors that give sizes become symbols of the next stage. A layer whose results have
no formula, such as `NonZero`, is evaluated between the stages, and its results' sizes are symbols.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from tilewright.graph.layers.arithmetic import Arithmetic, Cast, CastLike
from tilewright.graph.layers.attention import Attention
from tilewright.graph.layers.base import View
from tilewright.graph.layers.convolution import Convolution
from tilewright.graph.layers.indexing import Gather
from tilewright.graph.layers.matmul import Gemm, MatMul
from tilewright.graph.layers.movement import Concat
from tilewright.graph.layers.recurrent import Recurrent
from tilewright.graph.rewrites.fold_sizes import MOST_NUMBERS
from tilewright.graph.structure import Graph, Input, Node
from tilewright.operations.specs import TensorSpec
from tilewright.symbolic.sizes import Size

# As in a declared shape: a number, a name that stands for one, or None for any.
Pattern: TypeAlias = tuple[int | str | None, ...]

_ON_SIZES = (View, Concat, Gather, Cast, CastLike, Arithmetic)
_PRODUCTS = (Convolution, MatMul, Gemm, Attention, Recurrent)
# Each unknown size may be 0, 1 or more, and each combination is compiled apart.
_MOST_UNKNOWNS = 4


class Remainder(NamedTuple):
    evaluated: Sequence[Node]  # one at a time, before the next stage
    outputs: Mapping[str, str]  # the graph's outputs that those give
    graph: Graph | None  # of the next stage
    elements: Mapping[str, Pattern]  # of those of its inputs that follow from sizes
    reads: Sequence[str]  # the tensors of known shape that all this needs, other than constants


def remainder_of(graph: Graph) -> Remainder:
    specs = graph.specs
    waiting = [node for node in graph.nodes if node.outputs[0] not in specs]
    evaluated = _evaluated(graph, waiting)
    given = {name for node in evaluated for name in node.outputs}
    read = dict.fromkeys(name for node in waiting for name in node.reads if name in specs)
    outputs = {name: tensor for name, tensor in graph.outputs.items() if tensor in given}

    later = [node for node in waiting if node.outputs[0] not in given]
    rest = graph._with_nodes(())
    rest.outputs = {n: t for n, t in graph.outputs.items() if t not in specs and t not in given}
    rest.nodes, rest.inputs, rest.constants, rest._numbers = later, {}, {}, {}
    for name in dict.fromkeys(name for node in later for name in node.reads):
        if name in graph.constants:
            rest.constants[name] = graph.constants[name]
        elif name in specs:
            rest.inputs[name] = Input(_pattern(specs[name].shape), specs[name].dtype)
        elif name in given:
            rest.inputs[name] = Input(None, None)  # type: ignore[arg-type]
    rest.specs = {name: specs[name] for name in rest.constants}
    elements = {
        name: _pattern(graph._numbers[name].flat)
        for name in rest.inputs
        if name in graph._numbers and _holds_sizes(specs[name])
    }
    reads = [name for name in read if name not in graph.constants]
    return Remainder(evaluated, outputs, rest if later else None, elements, reads)


def steering(graph: Graph) -> set[str]:
    """The tensors that give layers their parameters, at once or by arithmetic on shapes."""
    found: set[str] = set()
    for node in reversed(graph.nodes):
        found.update(node.late.values())
        if isinstance(node.layer, _ON_SIZES) and not found.isdisjoint(node.outputs):
            found.update(node.inputs)
    return found


def _evaluated(graph: Graph, waiting: Sequence[Node]) -> list[Node]:
    """The nodes that could run next, and that another stage could not compile either."""
    ready = [node for node in waiting if all(name in graph.specs for name in node.reads)]
    unknowns = {name for node in ready for name in node.late.values() if name not in graph._known}
    is_crowded = len(unknowns) + sum(n.layer.is_data_dependent for n in ready) > _MOST_UNKNOWNS

    def must_be_evaluated(node: Node) -> bool:
        if is_crowded and not isinstance(node.layer, _PRODUCTS):
            return True
        if not (late := [name for name in node.late.values() if name not in graph._known]):
            return node.layer.is_data_dependent or all(name in graph.specs for name in node.inputs)
        return not all(_holds_sizes(graph.specs[name]) for name in late if name in graph.specs)

    available, evaluated = set(graph.specs), []
    for node in waiting:
        if available.issuperset(node.reads) and must_be_evaluated(node):
            available.update(node.outputs)
            evaluated.append(node)
    return evaluated


def _holds_sizes(spec: TensorSpec) -> bool:
    return spec.dtype.kind in "biu" and type(spec.size) is int and spec.size <= MOST_NUMBERS


def _pattern(numbers: Any) -> Pattern:
    return tuple(f"size {n.number}" if type(n) is Size else int(n) for n in numbers)
