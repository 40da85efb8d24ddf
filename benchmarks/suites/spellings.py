"""Random filters in many spellings: which are far slower than the best one, or than their bound."""

from __future__ import annotations

import sys
from contextlib import closing
from dataclasses import replace

import tilewright as tw
from benchmarks.harness import Report, Settings, machine
from benchmarks.harness.comparison import selected
from benchmarks.harness.worker import Worker
from benchmarks.spellings import findings, timing
from benchmarks.spellings.problems import problems
from benchmarks.spellings.ways import spellings


class Spellings:
    title = "random filters, each spelled in many ways, beside their best spelling and their bound"

    def run(self, settings: Settings) -> Report:
        chosen, rows = selected(problems(), settings), []
        with closing(Worker(settings)) as worker:
            peak = max(worker.call(machine.fma_peak) for _ in range(settings.rounds))
            for number, problem in enumerate(chosen, start=1):
                ways = [s for s in spellings(problem) if s.name in (settings.sides or [s.name])]
                rows.append(timing.measure(worker, problem, ways, peak, settings))
                print(f"[{number}/{len(chosen)}] {problem.label}", file=sys.stderr, flush=True)
        return replace(findings.report(self.title, rows), versions={"tilewright": tw.__version__})


SUITE = Spellings()
