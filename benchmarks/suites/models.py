"""Whole networks beside OpenVINO and ONNX Runtime."""

from __future__ import annotations

from pathlib import Path

from benchmarks.harness.prepared import Prepared
from benchmarks.models import sides
from benchmarks.models.catalogue import ARCHITECTURES
from benchmarks.models.sides import ONNXRUNTIME, OPENVINO, TILEWRIGHT, Network


def _networks(folder: Path) -> list[Network]:
    return [
        Network(group=name, name=f"batch {n}", folder=folder, batch=n, tolerance=model.tolerance)
        for name, model in ARCHITECTURES.items()
        for n in model.batches
    ]


SUITE = Prepared(
    title="ONNX models of many families, from NumPy's arrays to a new result",
    cases=_networks,
    write=sides.write,
    sides=(TILEWRIGHT, OPENVINO, ONNXRUNTIME),
    rivals=(OPENVINO.name, ONNXRUNTIME.name),
)
