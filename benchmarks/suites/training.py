"""Whole models in PyTorch, converted and compiled, beside stock PyTorch's better memory format."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory

from benchmarks.harness import Report, Row, Settings, Unavailable
from benchmarks.harness.comparison import measure, selected
from benchmarks.harness.tables import failures, figure, table
from benchmarks.harness.worker import Worker
from benchmarks.training.sides import OTHERS, STOCK, Job, write_answer

_FEW = "resnet18", "mobilenetv3_large_100", "convnext_atto", "vit_tiny_patch16_224"
_ALL = *_FEW, "resnet50", "efficientnet_b0", "regnety_008", "poolformer_s12"
# The models, the batch and the tolerance of each direction. In a step, rounding tips some ReLUs and
# maxima the other way, on every side alike: in bfloat16, stock's gradients are off by up to 0.3.
_DIRECTIONS = {"step": (_ALL, 8, 2e-2), "inference": (_ALL, 1, 1e-4), "autocast": (_FEW, 8, 0.5)}


class Training:
    title = "timm's models in PyTorch: a step of SGD at batch 8, and inference at batch 1"

    def run(self, settings: Settings) -> Report:
        with TemporaryDirectory() as folder:
            jobs = selected(list(_jobs(Path(folder))), settings)
            try:
                with closing(Worker(settings)) as worker:
                    for job in jobs:
                        worker.call(write_answer, job)
            except Unavailable as reason:
                return Report(self.title, f"Skipped: it needs PyTorch and timm ({reason}).")
            rows, versions = measure(jobs, (*OTHERS, *STOCK), settings)
        report = Report(self.title, "", rows, versions=versions)
        groups = ([row for row in rows if row.direction == name] for name in _DIRECTIONS)
        tables = [_speeds(group, report) for group in groups if group]
        remarks = [line for row in rows for line in failures(row.label, row.sides)]
        report.text = "\n\n".join([*tables, *remarks])
        return report


def _jobs(folder: Path) -> Iterator[Job]:
    for direction, (models, batch, tolerance) in _DIRECTIONS.items():
        for model in models:
            options = {"name": f"batch {batch}", "direction": direction, "tolerance": tolerance}
            yield Job(
                group=model, batch=batch, answer=folder / f"{model}-{direction}.npz", **options
            )


def _speeds(rows: Sequence[Row], report: Report) -> str:
    """A table of each side's speed over stock PyTorch. Its summary goes to the report's figures."""
    stock = [min(filter(None, (row.seconds(s.name) for s in STOCK)), default=None) for row in rows]
    columns = {"stock, ms": [*(seconds and seconds * 1e3 for seconds in stock), None, None]}
    for side in OTHERS:
        pairs = zip(stock, (row.seconds(side.name) for row in rows), strict=True)
        speeds = [theirs / mine if theirs and mine else None for theirs, mine in pairs]
        if found := list(filter(None, speeds)):
            summary = {"geometric mean": geometric_mean(found), "minimum": min(found)}
            columns[side.name] = [*speeds, *summary.values()]
            label = f"of {side.name}, {rows[0].direction}"
            report.figures |= {f"{kind} {label}": value for kind, value in summary.items()}
    names = [*(row.group for row in rows), "geometric mean", "minimum"]
    lines = [
        [name, *map(figure, line)] for name, *line in zip(names, *columns.values(), strict=True)
    ]
    return table([f"{rows[0].direction}: speed over stock", *columns], lines)


SUITE = Training()
