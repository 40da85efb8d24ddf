"""Whole networks beside OpenVINO and ONNX Runtime, and what it costs to get one ready."""

from __future__ import annotations

import importlib
import re
import resource
import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory

import tilewright as tw
from benchmarks.harness import Comparison, Report, Settings, Unavailable
from benchmarks.harness.comparison import selected
from benchmarks.harness.tables import figure, table
from benchmarks.harness.worker import Worker
from benchmarks.models import sides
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
            cases = [case for case in networks if selected([case], settings)]
            try:
                with closing(Worker(settings)) as worker:
                    notes = [note for case in cases if (note := worker.call(_write, case))]
            except Unavailable as reason:
                return Report(self.title, f"Skipped: it needs onnx and onnxruntime ({reason}).")
            rivals = (OPENVINO.name, ONNXRUNTIME.name)
            every_side = (TILEWRIGHT, OPENVINO, ONNXRUNTIME)
            report = Comparison(self.title, lambda: cases, every_side, rivals).run(settings)
            figures = _resnet_speeds(report)
            for case in cases:
                if case.batch == 1 and TILEWRIGHT.name in report.versions:
                    figures |= _readiness(case, settings)
        report.figures |= figures
        lines = [[name, figure(value)] for name, value in figures.items()]
        report.text = "\n\n".join([report.text, table(["figure", "measured"], lines), *notes])
        return report


def _write(case: Network) -> str:
    """Write the model, if it is new, and the answer. Returns a remark on its weights."""
    architectures, note = importlib.import_module("benchmarks.models.architectures"), ""
    if not case.path.exists():
        weights, note = None, f"{case.group} has random weights."
        if repository := architectures.PRETRAINED.get(case.group):
            try:
                download = importlib.import_module("huggingface_hub").hf_hub_download
                load = importlib.import_module("safetensors.numpy").load_file
                weights, note = load(download(repository, "model.safetensors")), ""
            except (ImportError, OSError) as error:
                note += f" {repository} could not be had: {error}"
        case.path.write_bytes(architectures.build(case.group, weights).SerializeToString())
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


def _readiness(case: Network, settings: Settings) -> dict[str, float]:
    figures = {}
    with TemporaryDirectory() as cache:
        environment = {"TILEWRIGHT_CACHE": cache, "PYTHONDONTWRITEBYTECODE": ""}
        for state in ("cold", "from the disk cache"):
            with closing(Worker(settings, environment)) as worker:
                seconds, before, peak = worker.call(partial(_first_result, case))
            label, added = f"{case.group}, {state}", (peak - before) / case.path.stat().st_size
            figures |= {
                f"{label}: load and first run, s": seconds,
                f"{label}: memory that this adds, in file sizes": added,
                f"{label}: peak memory of the process, MiB": peak / 2**20,
            }
    return figures


def _first_result(case: Network) -> tuple[float, int, int]:
    """The time, and the peak memory before and after. They include loading LLVM and Protobuf."""
    image, before, start = case.image, _peak_bytes(), time.perf_counter()
    tw.load_model(case.path).run(image)
    return time.perf_counter() - start, before, _peak_bytes()


def _peak_bytes() -> int:
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # On Linux, getrusage would count the peak of the process that started this one.
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024


SUITE = Models()
