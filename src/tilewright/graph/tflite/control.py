"""Converters for IF and WHILE."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from tilewright.errors import FormatError
from tilewright.graph.control import If, Subgraph
from tilewright.graph.loops import Loop
from tilewright.graph.tflite.call import Call, Converter
from tilewright.graph.tflite.parsing import Operator

# The subgraphs of each operator, as often as its converter converts them.
_USES = {"IF": ("then", "else"), "WHILE": ("cond", "body", "cond")}


def subgraphs(operator: Operator) -> list[int]:
    """The index of each subgraph that an operator's layers hold."""
    return [
        operator.options.get(f"{use}_subgraph_index", 0) for use in _USES.get(operator.kind, ())
    ]


def _opened(call: Call, inputs: int) -> tuple[Subgraph, list[str]]:
    graph = Subgraph()
    graph._taken = call.graph._taken  # so that no two tensors of a model have one name
    return graph, [graph.input(graph._fresh(call.label), None) for _ in range(inputs)]


def _close(graph: Subgraph, outputs: Sequence[str], count: int) -> Subgraph:
    if len(outputs) != count:
        raise FormatError(f"its subgraph has {len(outputs)} outputs, not {count}")
    graph.outputs = {str(position): tensor for position, tensor in enumerate(outputs)}
    return graph


def _if(call: Call) -> tuple[str, ...]:
    def branch(index: int) -> Subgraph:
        graph, inputs = _opened(call, len(call) - 1)
        return _close(graph, call.inline(index, graph, inputs), len(call.results))

    then, otherwise = map(branch, subgraphs(call.operator))
    inputs = map(call.stored, range(1, len(call)))
    return call.emit_several(If, *inputs, then=then, otherwise=otherwise, condition=call.late(0))


def _while(call: Call) -> tuple[str, ...]:
    """A loop whose condition is computed before it, and again at the end of each step."""
    condition, body, _ = subgraphs(call.operator)
    states = list(map(call.stored, range(len(call))))
    (starts,) = call.inline(condition, call.graph, states)
    step, (_, _, *inputs) = _opened(call, 2 + len(states))
    results = call.inline(body, step, inputs)
    _close(step, [*call.inline(condition, step, results), *results], 1 + len(call.results))
    most = call.constant(np.iinfo(np.int64).max)
    return call.emit_several(Loop, most, starts, *states, step=step, states=len(states))


OPERATORS: Mapping[str, Converter] = {"IF": _if, "WHILE": _while}
