"""The CUDA engine beside PyTorch with cuDNN, without TF32."""

from __future__ import annotations

from dataclasses import replace

from benchmarks.gpu import networks, problems
from benchmarks.gpu.sides import MOVING, PYTORCH, TILEWRIGHT
from benchmarks.harness import Report, Settings, summary
from benchmarks.harness.comparison import measure, selected

# The cases of each part, and whether their times add up within a group.
_PARTS = {
    "networks": (networks.cases, False),
    "tiny calls": (problems.tiny_calls, False),
    "functions": (problems.functions, False),
    "sweeps": (problems.sweeps, False),
    "float32 convolutions": (problems.layers, True),
    "float16 convolutions": (problems.half_layers, True),
}


class Suite:
    title = "networks, convolutions and the other operations on a GPU"

    def run(self, settings: Settings) -> Report:
        cases = {name: selected(make(), settings) for name, (make, _) in _PARTS.items()}
        sides, settings = (TILEWRIGHT, PYTORCH, MOVING), replace(settings, earlier={})
        rows, versions = measure(
            [case for each in cases.values() for case in each], sides, settings
        )
        peers, parts = [(name,) for name in versions if name != TILEWRIGHT.name], []
        for name, (_, summed) in _PARTS.items():
            own, rows = rows[: len(cases[name])], rows[len(cases[name]) :]
            parts += [summary.report(name, own, TILEWRIGHT.name, peers, summed)] if own else []
        whole = Report(self.title, "\n\n".join(f"{part.title}:\n{part.text}" for part in parts))
        whole.versions = versions
        for part in parts:
            whole.rows += part.rows
            whole.figures |= {f"{part.title}: {name}": n for name, n in part.figures.items()}
            for peer, speeds in part.speeds.items():
                whole.speeds.setdefault(peer, []).extend(speeds)
        return whole


SUITE = Suite()
