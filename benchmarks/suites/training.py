"""A training step of a converted PyTorch model, beside stock PyTorch's better memory format."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import Comparison, Report, Settings, Unavailable
from benchmarks.harness.comparison import selected
from benchmarks.harness.worker import Worker
from benchmarks.training.sides import (
    PYTORCH_NCHW,
    PYTORCH_NHWC,
    TILEWRIGHT,
    TILEWRIGHT_NCHW,
    Step,
    write_answer,
)

_BATCH = 16
# Rounding tips a few ReLUs and maxima the other way, on every side alike.
_TOLERANCE = 2e-2


class Training:
    title = "A ResNet-18 training step in PyTorch: forward, backward and SGD, in float32"

    def run(self, settings: Settings) -> Report:
        with TemporaryDirectory() as folder:
            step = Step(
                group="resnet18",
                name=f"batch {_BATCH}",
                direction="step",
                tolerance=_TOLERANCE,
                batch=_BATCH,
                answer=Path(folder, "gradients.npy"),
            )
            try:
                with closing(Worker(settings)) as worker:
                    for case in selected([step], settings):
                        worker.call(write_answer, case)
            except Unavailable as reason:
                return Report(self.title, f"Skipped: it needs PyTorch ({reason}).")
            sides = (TILEWRIGHT, TILEWRIGHT_NCHW, PYTORCH_NHWC, PYTORCH_NCHW)
            rivals = (PYTORCH_NHWC.name, PYTORCH_NCHW.name)
            return Comparison(self.title, lambda: [step], sides, rivals).run(settings)


SUITE = Training()
