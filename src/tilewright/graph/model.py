"""Models: graphs that run."""

from __future__ import annotations

import os
import statistics
import time
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from functools import partial
from itertools import count
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import numpy as np

from tilewright.errors import ArgumentError, Error
from tilewright.graph import drawing, report, rewrites, saving
from tilewright.graph.algorithms import preferring
from tilewright.graph.control import Body, ControlFlow, Subgraph
from tilewright.graph.executable import Watch
from tilewright.graph.inputs import checked_shape
from tilewright.graph.layers.arithmetic import ZeroDivisorError
from tilewright.graph.layers.randomness import Draws
from tilewright.graph.memory import Weights
from tilewright.graph.outputs import Outputs
from tilewright.graph.stages import Shared, Stage, Visit
from tilewright.graph.structure import Graph, Input, Node, Output, Steps
from tilewright.language.bounded import BoundedCache
from tilewright.lazy import lazy
from tilewright.operations.convolution.geometry import ALGORITHMS
from tilewright.operations.intake import Array, as_array
from tilewright.operations.parameters import choice, integer, is_sequence, show
from tilewright.operations.specs import Shape, as_shape
from tilewright.planning.lookup import EngineLike, find_engine
from tilewright.runtime.engine import Engine

Shapes = Mapping[str, Sequence[int]]

_MOST_PARTS = 16
_USUAL_IMAGE_SIZE = 224


class Model:
    """A network that is ready to run. Any number of threads may run it at once.

    It is compiled once for all sizes, and a new shape only takes the arithmetic of its numbers.
    `algorithm` is that of `tw.conv`, for each convolution and matrix product that names none
    itself. A layer that it cannot serve runs as with "auto".
    """

    def __init__(self, graph: Graph, engine: EngineLike = None, algorithm: str = "auto") -> None:
        if not isinstance(graph, Graph) or not graph.outputs:
            raise ArgumentError(f"a model needs a graph that has an output, got {show(graph)}")
        self._algorithm = choice("algorithm", algorithm, ALGORITHMS)
        self._engine, self._graph = find_engine(engine), rewrites.simplify(graph)
        self._parts = _Parts(self._engine, self._algorithm)
        self._runs = count()  # of those without a seed
        self._newest: _Run | None = None

    @property
    def inputs(self) -> Mapping[str, Input]:
        """The `shape` and `dtype` of each input. A size that may vary is a name, or None."""
        return MappingProxyType(self._graph.inputs)

    @property
    def outputs(self) -> Outputs:
        """The names of the outputs, as a tuple. `outputs[name]` has a `shape` and a `dtype`."""
        return Outputs(self._graph.outputs, self._described_outputs)

    @property
    def metadata(self) -> Mapping[str, str]:
        """The file's own keys and values."""
        return MappingProxyType(self._graph._about.metadata)

    @property
    def quantization(self) -> Mapping[str, Steps]:
        """The `scale` and `zero_point` that a TFLite file gives its inputs and outputs, by name."""
        return MappingProxyType(self._graph._about.quantization)

    @property
    def algorithm(self) -> str:
        """The algorithm for the convolutions and matrix products that name none themselves."""
        return self._algorithm

    def run(
        self, inputs: Any, *, outputs: Sequence[str] | None = None, seed: int | None = None
    ) -> dict[str, Array]:
        """New arrays by output name, from arrays by input name. A sole input needs no name.

        With `outputs`, only those are computed. Runs with one `seed` draw the same random numbers.
        """
        arrays = self._arrays(inputs)
        model = self if outputs is None else self._giving(outputs)
        if seed is None:
            draws = Draws(run=next(self._runs))
        else:
            draws = Draws(integer("run: seed", seed, least=0))
        with draws:
            results = model._run(arrays)
        return results if outputs is None else {name: results[name] for name in outputs}

    def prepare(self, shapes: Shapes | None = None) -> Self:
        """Compile for these input shapes and pack the weights now, by running once on zeros."""
        sizes = self._shapes(shapes)
        zeros = {name: np.zeros(sizes[name], given.dtype) for name, given in self.inputs.items()}
        self._newest = _Run.of(zeros, [visit := self._stage.visit(zeros)])
        # Zeros may choose a branch that does not suit the shapes, or keep a loop from ending.
        if not any(isinstance(n.layer, ControlFlow) for n in visit.variant.executable.graph.nodes):
            with suppress(ZeroDivisorError):  # the zeros are at fault, and not the model
                self.run(zeros, seed=0)
        return self

    def graph(self, shapes: Shapes | None = None) -> Graph:
        """The layers after folding, with every tensor's shape for inputs of these shapes."""
        return rewrites.simplify(self._graph, self._shapes(shapes))

    def profile(self, inputs: Any, repeats: int = 10) -> report.Profile:
        """Time each layer over some runs, after one that is not counted."""
        repeats, arrays = integer("profile: repeats", repeats, least=1), self._arrays(inputs)
        times, start = defaultdict(list), time.perf_counter()

        def watch(node: Node | None) -> None:
            nonlocal start
            times[node and node.outputs].append(time.perf_counter() - start)
            start = time.perf_counter()

        for _ in range(1 + repeats):
            with Draws(0):  # so that each run takes the same way
                self._run(arrays, watch)
        assert self._newest is not None
        medians = {key: statistics.median(spans[1:]) for key, spans in times.items()}
        return report.Profile(report.layer_times(self._newest.visits, medians))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file for `tw.load_model`. It is replaced whole, or not at all."""
        if not isinstance(path, str | os.PathLike):
            raise ArgumentError(f"save takes a path, got {show(path)}")
        saving.write(saving.Contents(self._graph, self._algorithm), Path(path))

    def to_tosa(self, shapes: Shapes | None = None) -> str:
        """TOSA 1.0 in MLIR's generic syntax, for these input shapes or else the newest run's."""
        from tilewright.graph.tosa.exporter import to_tosa

        if shapes is None and self._newest:
            shapes = self._newest.shapes
        return to_tosa(self.graph(shapes))

    def to_dot(self, shapes: Shapes | None = None) -> str:
        """A drawing for Graphviz. It has the shapes that are fixed, or that follow from these."""
        return drawing.to_dot(self._graph if shapes is None else self.graph(shapes))

    def __str__(self) -> str:
        """The layers that run for the newest shapes, or else for one image of a usual size."""
        if self._newest:
            return report.describe(self._graph, *self._newest)
        with suppress(Error):
            shapes = self._shapes({name: usual_shape(given) for name, given in self.inputs.items()})
            zeros = {name: np.zeros(shapes[name], x.dtype) for name, x in self.inputs.items()}
            return report.describe(self._graph, shapes, [self._stage.visit(zeros)])
        return report.describe(self._graph, {}, [])

    def __repr__(self) -> str:
        inputs = ", ".join(f"{name!r} {given}" for name, given in self.inputs.items())
        return f"<model of {len(self._graph.nodes)} layers on {self._engine.name}, taking {inputs}>"

    def __reduce__(self) -> tuple[type[Self], tuple[Graph, str, str]]:
        return type(self), (self._graph, self._engine.name, self._algorithm)

    def _giving(self, outputs: Any) -> Model:
        """The model that computes only these outputs."""
        known = self._graph.outputs
        names = outputs if is_sequence(outputs) else ()
        if not len(names) or not all(isinstance(name, str) and name in known for name in names):
            raise ArgumentError(f"run: outputs must be some of {list(known)}, got {show(outputs)}")
        chosen = frozenset(names)
        return self if len(chosen) == len(known) else self._parts.pruned(self._graph, chosen)

    def _described_outputs(self) -> dict[str, Output]:
        """What follows from fixed shapes, or else is declared, or else follows from usual ones."""
        graph, unknown = self._graph, Output(None, None)
        found = {name: graph._about.outputs.get(name, unknown) for name in graph.outputs}
        for name, tensor in graph.outputs.items():
            if spec := graph.specs.get(tensor):
                found[name] = Output(spec.shape, spec.dtype)
        if vague := [name for name, output in found.items() if output.shape is None]:
            has_ranks = all(given.shape is not None for given in self.inputs.values())
            with suppress(Error):
                usual = self.graph({n: usual_shape(given) for n, given in self.inputs.items()})
                for name in vague:
                    if spec := usual.specs.get(usual.outputs[name]):
                        found[name] = Output((None,) * spec.ndim if has_ranks else None, spec.dtype)
        return found

    def _arrays(self, inputs: Any) -> dict[str, Array]:
        declared = self._graph.inputs
        if not isinstance(inputs, Mapping):
            if len(declared) != 1:
                raise ArgumentError(f"run: the model needs a dict with inputs {list(declared)}")
            inputs = dict.fromkeys(declared, inputs)
        if inputs.keys() != declared.keys():
            raise ArgumentError(f"run: the model takes {list(declared)}, got {show(list(inputs))}")
        return {name: as_array(f"run: input {name!r}", inputs[name]) for name in declared}

    @lazy
    def _stage(self) -> Stage:
        engine = preferring(self._engine, self._algorithm)
        return Stage(self._graph, Shared(engine, self._parts.weights, self._parts.body))

    def _run(self, arrays: Mapping[str, Array], watch: Watch | None = None) -> dict[str, Array]:
        outputs, visits = self._stage.run(arrays, watch)
        self._newest = _Run.of(arrays, visits)
        return outputs

    def _shapes(self, given: Shapes | None) -> dict[str, Shape]:
        given = {} if given is None else given
        if not isinstance(given, Mapping) or given.keys() - self.inputs.keys():
            raise ArgumentError(f"shapes must be a dict for {list(self.inputs)}, got {show(given)}")
        for name, declared in self.inputs.items():
            if name not in given and not declared.is_fixed:
                raise ArgumentError(f"input {name!r} is {declared}, so its shape must be given")
        shapes = {}
        for name, declared in self.inputs.items():
            shape = as_shape(f"the shape of input {name!r}", given.get(name, declared.shape))
            shapes[name] = checked_shape(name, shape, declared)
        return shapes


class _Run(NamedTuple):
    """The shapes of a run's inputs, and the stages that it took."""

    shapes: Mapping[str, Shape]
    visits: Sequence[Visit]

    @classmethod
    def of(cls, arrays: Mapping[str, Array], visits: Sequence[Visit]) -> _Run:
        return cls({name: array.shape for name, array in arrays.items()}, visits)


class _Parts:
    """Models of a network's subgraphs and of choices among its outputs, which share its weights."""

    def __init__(self, engine: Engine, algorithm: str) -> None:
        self._engine, self._algorithm, self.weights = engine, algorithm, Weights()
        self._pruned: BoundedCache[frozenset[str], Model] = BoundedCache(_MOST_PARTS)
        self._bodies: dict[Hashable, Model] = {}

    def pruned(self, graph: Graph, outputs: frozenset[str]) -> Model:
        if (model := self._pruned.get(outputs)) is None:
            part = copy(graph)
            part.outputs = {name: t for name, t in graph.outputs.items() if name in outputs}
            self._pruned.put(outputs, model := self._model(part))
        return model

    def body(self, graph: Subgraph) -> Body:
        return partial(self._run_body, graph)

    def _run_body(self, graph: Subgraph, given: Sequence[Array]) -> list[Array]:
        dtypes = [array.dtype for array in given]
        if (model := self._bodies.get(key := (graph, *dtypes))) is None:
            model = self._bodies[key] = self._model(graph.taking(dtypes))
        arrays = dict(zip(graph.inputs, given, strict=True))
        return list(model._run(arrays).values())

    def _model(self, graph: Graph) -> Model:
        model = Model(graph, self._engine, self._algorithm)
        model._parts.weights = self.weights
        return model


def usual_shape(declared: Input) -> Shape:
    sizes = enumerate(declared.shape or ())
    return tuple(n if isinstance(n, int) else _USUAL_IMAGE_SIZE if i else 1 for i, n in sizes)
