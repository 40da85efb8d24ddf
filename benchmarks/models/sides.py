"""Runtimes that take an ONNX file and a channels-first image, and give a new array of logits."""

from __future__ import annotations

import importlib
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

import tilewright as tw
from benchmarks.harness import Array, Case, Side, Trial, random_array, relative_error
from benchmarks.peers import onnxruntime, versions


@dataclass(frozen=True, kw_only=True)
class Network(Case):
    path: Path
    batch: int

    @property
    def image(self) -> Array:
        return random_array((self.batch, 3, 224, 224), seed=1)

    @property
    def answer_path(self) -> Path:
        return self.path.with_suffix(f".{self.batch}.npy")


def write_answer(case: Network) -> None:
    """What every side is checked against: ONNX Runtime on the graph just as it is written."""
    (logits,) = onnxruntime.session(case.path, is_optimized=False).run(None, {"image": case.image})
    np.save(case.answer_path, logits)


def _trial(case: Network, run: Callable[[], Array], note: str = "") -> Trial:
    return Trial(run, lambda logits: relative_error(logits, np.load(case.answer_path)), note)


def _tilewright(case: Network) -> Trial:
    model, inputs = tw.load_model(case.path), {"image": case.image}
    plans = Counter(layer.runs_on for layer in model.profile(inputs, repeats=1).layers)
    note = ", ".join(f"{count} {plan}" for plan, count in plans.most_common(3))
    return _trial(case, lambda: model.run(inputs)["logits"], note)


def _onnxruntime(case: Network) -> Trial:
    session, inputs = onnxruntime.session(case.path), {"image": case.image}
    return _trial(case, lambda: session.run(None, inputs)[0])


def _openvino(case: Network) -> Trial:
    core, image = importlib.import_module("openvino").Core(), case.image
    model = core.read_model(case.path)
    model.reshape(list(image.shape))  # it is quickest with fixed shapes
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": versions.threads(),
        "INFERENCE_PRECISION_HINT": "f32",  # left alone, it uses bfloat16 where it can
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return _trial(case, lambda: request.infer([image], share_inputs=True)[0])


TILEWRIGHT = Side("tilewright", _tilewright, versions.tilewright)
OPENVINO = Side("openvino", _openvino, partial(versions.of_module, "openvino"))
ONNXRUNTIME = Side(
    "onnxruntime", _onnxruntime, partial(versions.of_module, "onnxruntime"), obeys_isa_cap=False
)
