"""From a subgraph of a TFLite file to a graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tilewright.errors import ArgumentError, FormatError, UnsupportedError
from tilewright.graph.importing import require_supported
from tilewright.graph.layers.base import as_results
from tilewright.graph.structure import About, Graph, Output
from tilewright.graph.tflite import arithmetic, movement, neural
from tilewright.graph.tflite.call import Call, Converter
from tilewright.graph.tflite.parsing import File, Operator, Tensor
from tilewright.graph.tflite.tensors import Tensors

# These give real numbers, which are then quantised as the file declares.
_COMPUTING: Mapping[str, Converter] = {**arithmetic.OPERATORS, **neural.OPERATORS}
# These give their results as they are stored.
_MOVING: Mapping[str, Converter] = movement.OPERATORS
OPERATORS: Mapping[str, Converter] = {**_COMPUTING, **_MOVING}
_KEEPING_COMPLEX = ("CAST", "COMPLEX_ABS", "IMAG", "REAL", "RESHAPE", "RFFT2D", "SQUEEZE")


class Imported(NamedTuple):
    """A graph, and what the file declares of its inputs and outputs, by their names in the graph.

    Those are the file's names, but for any that is empty or repeated.
    """

    graph: Graph
    inputs: Mapping[str, Tensor]
    outputs: Mapping[str, Tensor]


def to_graph(file: File, subgraph: int = 0) -> Imported:
    """Convert a subgraph. Its quantised inputs and outputs are integers, as in LiteRT."""
    if not 0 <= subgraph < len(file.subgraphs):
        raise ArgumentError(f"there is no subgraph {subgraph} among {len(file.subgraphs)}")
    source, graph = file.subgraphs[subgraph], Graph()
    if not source.outputs:
        raise FormatError("it has no output")
    tensors, refusals = Tensors(graph, source.tensors), Counter[str]()

    @contextmanager
    def defining(what: str, indices: Sequence[int]) -> Iterator[list[str]]:
        """Names the tensors that the block makes. What is unsupported is noted, to go on."""
        made: list[str] = []
        try:
            yield made
        except UnsupportedError as error:
            refusals[f"{what} with {error}" if str(error) else what] += 1
            made = [graph._define(graph._fresh("unknown"), None) for _ in indices]
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:
            names = ", ".join(repr(source.tensors[index].name) for index in indices[:3])
            raise FormatError(f"{what} {names} is invalid: {error}") from error
        if len(made) != len(indices):
            raise FormatError(f"{what} has {len(made)} results, not {len(indices)}")
        for index, name in zip(indices, made, strict=True):
            tensors.define(index, name)

    inputs = _named(graph, source.tensors, source.inputs, "input")
    for name, index in inputs.items():
        with defining("an input", [index]) as made:
            tensor = source.tensors[index]
            made.append(graph.input(name, tensor.open_shape, tensor.dtype))
    for operator in source.operators:
        with defining(operator.kind, operator.outputs) as made:
            made += _converted(tensors, operator)
    outputs, declared = _named(Graph(), source.tensors, source.outputs, "output"), {}
    for name, index in outputs.items():
        with defining("an output", []):
            declared[name] = Output(source.tensors[index].open_shape, source.tensors[index].dtype)
            graph.output(tensors.stored(index), name)
    require_supported(refusals)
    origin = {"description": file.description, "graph_name": source.name}
    graph._about = About({}, origin, declared)
    ends = ({name: source.tensors[i] for name, i in side.items()} for side in (inputs, outputs))
    return Imported(graph, *ends)


def _named(
    graph: Graph, tensors: Sequence[Tensor], indices: Sequence[int], role: str
) -> dict[str, int]:
    return {graph._fresh(tensors[index].name or role): index for index in dict.fromkeys(indices)}


def _converted(tensors: Tensors, operator: Operator) -> Sequence[str]:
    if operator.kind not in OPERATORS:
        raise UnsupportedError
    for index in (index for index in (*operator.inputs, *operator.outputs) if index >= 0):
        tensor = tensors.declared[index]
        if tensor.type != "complex64" or operator.kind not in _KEEPING_COMPLEX:
            _ = tensor.dtype  # which refuses the types that no array here has
    call = Call(tensors, operator)
    results = as_results(OPERATORS[operator.kind](call))
    if operator.kind in _MOVING:
        return results
    return list(map(tensors.quantized, results, call.results))
