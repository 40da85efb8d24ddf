"""The CUDA engine beside PyTorch with cuDNN, in float32 without TF32."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from benchmarks.gpu import problems
from benchmarks.gpu.sides import BURST, MOVING, PYTORCH, TILEWRIGHT
from benchmarks.harness import Case, Report, Settings, Side, summary
from benchmarks.harness.comparison import measure, selected


class Suite:
    title = "pooling, batch norm, reductions and the convolutions of three networks on a GPU"

    def run(self, settings: Settings) -> Report:
        settings = replace(settings, earlier={})
        parts = {
            "sweeps": _compare(problems.sweeps(), (TILEWRIGHT, PYTORCH, MOVING), settings, False),
            "convolutions": _compare(problems.layers(), (TILEWRIGHT, PYTORCH), settings, True),
        }
        whole = Report(self.title, "\n\n".join(f"{n}:\n{p.text}" for n, p in parts.items()))
        for name, part in parts.items():
            whole.rows += part.rows
            whole.versions |= part.versions
            whole.figures |= {f"{name}: {label}": value for label, value in part.figures.items()}
            for peer, speeds in part.speeds.items():
                whole.speeds.setdefault(peer, []).extend(speeds)
        return whole


def _compare(
    cases: Sequence[Case], sides: Sequence[Side], settings: Settings, summed: bool
) -> Report:
    rows, versions = measure(selected(cases, settings), sides, settings)
    for measured in (measured for row in rows for measured in row.sides.values()):
        measured.seconds = measured.seconds and measured.seconds / BURST
    peers = [(name,) for name in versions if name != TILEWRIGHT.name]
    return replace(summary.report("", rows, TILEWRIGHT.name, peers, summed), versions=versions)


SUITE = Suite()
