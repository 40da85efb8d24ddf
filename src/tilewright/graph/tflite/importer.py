"""From a subgraph of a TFLite file to a graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

from tilewright.errors import ArgumentError, FormatError, UnsupportedError
from tilewright.graph.importing import require_supported
from tilewright.graph.layers.base import as_results
from tilewright.graph.limits import MOST_LAYERS, require_shallow
from tilewright.graph.structure import About, Graph, Output, Steps
from tilewright.graph.tflite import arithmetic, control, movement, neural
from tilewright.graph.tflite.call import Call, Converter
from tilewright.graph.tflite.parsing import File, Operator, Subgraph, Tensor, entry
from tilewright.graph.tflite.tensors import Tensors, scale_and_zero_point

# These give real numbers, which are then quantised as the file declares.
_COMPUTING: Mapping[str, Converter] = {**arithmetic.OPERATORS, **neural.OPERATORS}
# These give their results as they are stored.
_MOVING: Mapping[str, Converter] = {**control.OPERATORS, **movement.OPERATORS}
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
    source, graph, whole = file.subgraphs[subgraph], Graph(), _Import(file)
    if not source.outputs:
        raise FormatError("it has no output")
    _require_few(file, subgraph)
    tensors, described = Tensors(graph, source.tensors), source.tensors
    inputs = _named(graph, described, source.inputs, "input")
    others = _named(graph, described, sorted({*source.outputs} - {*source.inputs}), "output")
    names = {index: name for name, index in (inputs | others).items()}
    for name, index in inputs.items():
        with whole.defining(tensors, "an input", [index]) as made:
            made.append(graph.input(name, described[index].open_shape, described[index].dtype))
    whole.convert(tensors, source)
    outputs, declared = {names[index]: index for index in source.outputs}, {}
    for name, index in outputs.items():
        with whole.defining(tensors, "an output", []):
            declared[name] = Output(described[index].open_shape, described[index].dtype)
            graph.output(tensors.stored(index), name)
    require_supported(whole.refusals)
    ends = [{name: described[i] for name, i in side.items()} for side in (inputs, outputs)]
    origin = {"description": file.description, "graph_name": source.name}
    graph._about = About({}, origin, declared, _steps(ends[0] | ends[1]))
    return Imported(graph, *ends)


def _named(
    graph: Graph, tensors: Sequence[Tensor], indices: Iterable[int], role: str
) -> dict[str, int]:
    """Some tensors' indices, by names that are new to a graph."""
    return {graph._fresh(tensors[index].name or role): index for index in dict.fromkeys(indices)}


class _Import:
    """What the subgraphs of one model share."""

    def __init__(self, file: File) -> None:
        self._file, self.refusals = file, Counter[str]()

    def convert(self, tensors: Tensors, source: Subgraph) -> None:
        for operator in source.operators:
            with self.defining(tensors, operator.kind, operator.outputs) as made:
                made += self._results(tensors, operator)

    def inline(self, subgraph: int, graph: Graph, inputs: Sequence[str]) -> list[str]:
        source = self._file.subgraphs[subgraph]
        if len(source.inputs) != len(inputs):
            raise FormatError(f"its subgraph has {len(source.inputs)} inputs, not {len(inputs)}")
        tensors = Tensors(graph, source.tensors)
        for index, name in zip(source.inputs, inputs, strict=True):
            tensors.define(index, name)
        self.convert(tensors, source)
        return [tensors.stored(index) for index in source.outputs]

    @contextmanager
    def defining(self, tensors: Tensors, what: str, indices: Sequence[int]) -> Iterator[list[str]]:
        """Names the tensors that the block makes. What is unsupported is noted, to go on."""
        graph, made = tensors.graph, list[str]()
        try:
            yield made
        except UnsupportedError as error:
            self.refusals[f"{what} with {error}" if str(error) else what] += 1
            made = [graph._define(graph._fresh("unknown"), None) for _ in indices]
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:
            names = (repr(tensors.declared[index].name) for index in indices[:1])
            raise FormatError(f"{' '.join([what, *names])} is invalid: {error}") from error
        if len(made) != len(indices):
            raise FormatError(f"{what} has {len(made)} results, not {len(indices)}")
        for index, name in zip(indices, made, strict=True):
            tensors.define(index, name)

    def _results(self, tensors: Tensors, operator: Operator) -> Sequence[str]:
        if operator.kind not in OPERATORS:
            raise UnsupportedError
        for index in (index for index in (*operator.inputs, *operator.outputs) if index >= 0):
            tensor = tensors.declared[index]
            if tensor.type != "complex64" or operator.kind not in _KEEPING_COMPLEX:
                _ = tensor.dtype  # which refuses the types that no array here has
        call = Call(tensors, operator, self.inline)
        results = as_results(OPERATORS[operator.kind](call))
        if operator.kind in _COMPUTING:
            results = list(map(tensors.quantized, results, call.results))
        for name, tensor in zip(results, call.results, strict=False):
            spec = tensors.graph.specs.get(name)
            if spec and tensor.type not in (spec.dtype.name, "complex64"):
                raise UnsupportedError(f"a result of {tensor.type} in place of {spec.dtype}")
        return results


def _require_few(file: File, subgraph: int) -> None:
    """Refuse too many operators at once, and not after converting that many."""

    @cache
    def size(index: int, depth: int) -> int:
        require_shallow(depth)
        operators = entry("subgraph", file.subgraphs, index).operators
        called = (inner for operator in operators for inner in control.subgraphs(operator))
        return len(operators) + sum(1 + size(inner, depth + 1) for inner in called)

    if (count := size(subgraph, 0)) > MOST_LAYERS:
        raise FormatError(f"it has {count:,} operators with its subgraphs, over {MOST_LAYERS:,}")


def _steps(tensors: Mapping[str, Tensor]) -> dict[str, Steps]:
    """The quantisation of each tensor that has one scale."""
    pairs = {name: scale_and_zero_point(t) for name, t in tensors.items() if t.quantization}
    return {name: Steps(float(a), int(b)) for name, (a, b) in pairs.items() if not a.ndim}
