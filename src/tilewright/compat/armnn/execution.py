"""A loaded network: a model for each engine's layers, which write into the caller's tensors."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright.compat.armnn.backends import engine_of
from tilewright.compat.armnn.profiler import IProfiler, Recording
from tilewright.compat.armnn.steps import Step
from tilewright.compat.armnn.translation import translate
from tilewright.graph import Graph, Model
from tilewright.graph.layers.randomness import Draws
from tilewright.operations.intake import Array
from tilewright.runtime.arrays import new_array


class LoadedNetwork:
    """Compiled steps. Any number of threads may run them at once."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.inputs, self.outputs = _by_id(steps, "Input"), _by_id(steps, "Output")
        self.profiler = IProfiler()
        self._segments = list(_segments(steps))

    def run(
        self, inputs: Sequence[tuple[Step, Array]], outputs: Sequence[tuple[Step, Array]]
    ) -> None:
        """Fill the array of each output step. Any of the arrays may share memory."""
        recording = Recording() if self.profiler._is_enabled else None
        written = [array for _, array in outputs]
        arrays = {step.key: x.copy() if _overlaps(x, written) else x for step, x in inputs}
        targets = {
            step.sources[0]: y
            for i, (step, y) in enumerate(outputs)
            if not _overlaps(y, written[:i] + written[i + 1 :])
        }
        for segment in self._segments:
            arrays |= segment.run(arrays, targets, recording)
        for step, y in outputs:
            if (result := arrays[step.sources[0]]) is not y:
                y[...] = result
        if recording:
            self.profiler._runs.append(recording.finished())


class _Segment:
    """Consecutive layers on one engine."""

    def __init__(self, graph: Graph, backend: str) -> None:
        self._model, self._backend = Model(graph, engine_of(backend)).prepare(), backend
        self._inputs = list(graph.inputs)
        # With all shapes known, a run allocates these first and in this order.
        is_fixed = graph.specs.keys() >= {*graph.outputs.values()}
        self._allocated = list(graph.outputs) if is_fixed else []

    def run(
        self, arrays: Mapping[str, Array], targets: Mapping[str, Array], recording: Recording | None
    ) -> dict[str, Array]:
        """Its results, which are the arrays among the targets wherever that can be arranged."""
        places = map(targets.get, self._allocated)

        def allocate(*form: Any) -> Array:
            return new_array(*form) if (place := next(places, None)) is None else place

        watch = partial(recording.watch, self._backend) if recording else None
        with Draws(run=next(self._model._runs)):
            return self._model._stage.run({k: arrays[k] for k in self._inputs}, watch, allocate)[0]


def _by_id(steps: Sequence[Step], type: str) -> dict[int, Step]:
    return {step.binding: step for step in steps if step.type == type and step.binding is not None}


def _segments(steps: Sequence[Step]) -> Iterator[_Segment]:
    reads = Counter(key for step in steps for key in step.sources)
    computing = (step for step in steps if step.computes)
    for _, group in itertools.groupby(computing, lambda step: engine_of(step.backend)):
        run = list(group)
        own_reads = Counter(key for step in run for key in step.sources)
        if kept := [key for step in run for key in step.keys if reads[key] > own_reads[key]]:
            yield _Segment(translate(run, kept), run[0].backend)


def _overlaps(array: Array, others: Sequence[Array]) -> bool:
    return any(np.may_share_memory(array, other) for other in others)
