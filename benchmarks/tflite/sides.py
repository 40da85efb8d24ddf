"""Runtimes that take a TFLite file and a NumPy array, and give new arrays of results."""

from __future__ import annotations

import importlib
import pickle
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import tilewright as tw
from benchmarks.harness import Array, Case, Side, Trial, relative_error
from benchmarks.peers import versions
from benchmarks.tflite import catalogue


@dataclass(frozen=True, kw_only=True)
class Network(Case):
    """Its group is its type."""

    folder: Path

    @property
    def path(self) -> Path:
        return self.folder / f"{self.name}.{self.group}"

    def read(self) -> tuple[bytes, Array, list[Array], list[int]]:
        """The model, its input, the reference kernels' outputs, and the zero point of each."""
        return pickle.loads(self.path.read_bytes())


def write(case: Network) -> None:
    data = catalogue.model_bytes(case.name, case.group)
    x, reference = catalogue.sample(data), _interpreter(data, "BUILTIN_REF")
    zero_points = [y["quantization"][1] for y in reference.get_output_details()]
    case.path.write_bytes(pickle.dumps((data, x, _runner(reference, x)(), zero_points)))


def _interpreter(data: bytes, resolver: str) -> Any:
    builder = importlib.import_module("benchmarks.tflite.builder")
    return builder.interpreter(data, resolver, versions.threads())


def _runner(interpreter: Any, x: Array) -> Callable[[], list[Array]]:
    (given,) = (each["index"] for each in interpreter.get_input_details())
    outputs = [each["index"] for each in interpreter.get_output_details()]

    def run() -> list[Array]:
        interpreter.set_tensor(given, x)
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return run


def _error(case: Network, outputs: Iterable[Array]) -> float:
    """The error of all the outputs together, each in steps from its zero point."""
    *_, expected, zero_points = case.read()
    sides = (zip(side, zero_points, strict=True) for side in (outputs, expected))
    return relative_error(*(np.hstack([y.ravel() - np.float64(z) for y, z in s]) for s in sides))


def _tilewright(case: Network) -> Trial:
    data, x, *_ = case.read()
    model = tw.load_model(data)
    plans = Counter(layer.runs_on for layer in model.profile(x, repeats=1).layers)
    note = ", ".join(f"{count} {plan}" for plan, count in plans.most_common(3))
    return Trial(lambda: list(model.run(x).values()), partial(_error, case), note)


def _litert(case: Network) -> Trial:
    data, x, *_ = case.read()
    interpreter = _interpreter(data, "AUTO")
    parts = sum(each["op_name"] == "DELEGATE" for each in interpreter._get_ops_details())
    return Trial(_runner(interpreter, x), partial(_error, case), f"XNNPACK in {parts} parts")


TILEWRIGHT = Side("tilewright", _tilewright, versions.tilewright)
LITERT = Side("litert", _litert, partial(versions.of_module, "ai_edge_litert"), obeys_isa_cap=False)
