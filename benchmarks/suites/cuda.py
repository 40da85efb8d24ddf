"""The CUDA engine beside PyTorch with cuDNN, without TF32."""

from __future__ import annotations

from dataclasses import replace

from benchmarks.gpu import networks, problems
from benchmarks.gpu.sides import MOVING, PYTORCH, TILEWRIGHT, starting
from benchmarks.harness import Comparison, Report, Settings

_BOTH = TILEWRIGHT, PYTORCH
PARTS = (
    Comparison("networks", networks.cases, (networks.TILEWRIGHT, networks.PYTORCH)),
    Comparison("tiny calls", problems.tiny_calls, tuple(map(starting, _BOTH))),
    Comparison("functions", problems.functions, _BOTH),
    Comparison("sweeps", problems.sweeps, (*_BOTH, MOVING)),
    Comparison("float32 convolutions", problems.layers, _BOTH, summed=True),
    Comparison("float16 convolutions", problems.half_layers, _BOTH, summed=True),
)


class Suite:
    title = "networks, convolutions and the other operations on a GPU"

    def run(self, settings: Settings) -> Report:
        parts = [part.run(replace(settings, earlier={})) for part in PARTS]
        whole = Report(self.title, "\n\n".join(f"{part.title}:\n{part.text}" for part in parts))
        for part in parts:
            whole.rows += part.rows
            whole.versions |= part.versions
            whole.figures |= {f"{part.title}: {name}": n for name, n in part.figures.items()}
            for peer, speeds in part.speeds.items():
                whole.speeds.setdefault(peer, []).extend(speeds)
        return whole


SUITE = Suite()
