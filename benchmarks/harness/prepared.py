"""A comparison whose cases need files, which a process of their own writes first."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.harness.comparison import Comparison, selected
from benchmarks.harness.results import Report
from benchmarks.harness.settings import Settings
from benchmarks.harness.suite import Case, Side, Unavailable
from benchmarks.harness.worker import Worker


@dataclass(frozen=True)
class Prepared:
    """A case whose files cannot be written is named and skipped."""

    title: str
    cases: Callable[[Path], Sequence[Case]]  # given the folder for their files
    write: Callable[[Any], None]
    sides: Sequence[Side]
    rivals: tuple[str, ...] = ()

    def run(self, settings: Settings) -> Report:
        with TemporaryDirectory() as folder:
            cases, notes = [], []
            with closing(Worker(settings)) as worker:
                for case in selected(self.cases(Path(folder)), settings):
                    try:
                        worker.call(self.write, case)
                        cases.append(case)
                    except Unavailable as reason:
                        notes.append(f"{case.label} is skipped: {reason}")
            report = Comparison(self.title, lambda: cases, self.sides, self.rivals).run(settings)
        report.text = "\n".join([report.text, *notes])
        return report
