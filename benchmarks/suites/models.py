"""Whole networks beside OpenVINO and ONNX Runtime."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory

from benchmarks.harness import Comparison, Report, Settings, Unavailable
from benchmarks.harness.comparison import selected
from benchmarks.harness.tables import figure, table
from benchmarks.harness.worker import Worker
from benchmarks.models import files, sides
from benchmarks.models.sides import ONNXRUNTIME, OPENVINO, TILEWRIGHT, Network

_NAMES = ("resnet18", "resnet50", "mobilenet_v2")
_BATCHES = (1, 8)


class Models:
    title = "ONNX models in float32, from a channels-first image to logits"

    def run(self, settings: Settings) -> Report:
        with TemporaryDirectory() as folder:
            networks = [
                Network(group=name, name=f"batch {n}", path=Path(folder, f"{name}.onnx"), batch=n)
                for name in _NAMES
                for n in _BATCHES
            ]
            cases = selected(networks, settings)
            try:
                with closing(Worker(settings)) as worker:
                    notes = [note for case in cases if (note := worker.call(_write, case))]
            except Unavailable as reason:
                return Report(self.title, f"Skipped: it needs onnx and onnxruntime ({reason}).")
            rivals = (OPENVINO.name, ONNXRUNTIME.name)
            every_side = (TILEWRIGHT, OPENVINO, ONNXRUNTIME)
            report = Comparison(self.title, lambda: cases, every_side, rivals).run(settings)
        figures = _resnet_speeds(report)
        report.figures |= figures
        lines = [[name, figure(value)] for name, value in figures.items()]
        tables = [table(["figure", "measured"], lines)] if lines else []
        report.text = "\n\n".join([report.text, *tables, *notes])
        return report


def _write(case: Network) -> str:
    """Write the model, if it is new, and the answer. Returns a remark on its weights."""
    note = files.write(case.path)
    sides.write_answer(case)
    return note


def _resnet_speeds(report: Report) -> dict[str, float]:
    speeds = [s for s in next(iter(report.speeds.values()), []) if s.group.startswith("resnet")]
    if not speeds:
        return {}
    return {
        "ResNets over the faster peer, geometric mean": geometric_mean(s.speed for s in speeds),
        "ResNets over the faster peer, minimum": min(speed.lowest for speed in speeds),
    }


SUITE = Models()
