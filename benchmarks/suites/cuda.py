"""The CUDA engine beside PyTorch with cuDNN, without TF32."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import zip_longest
from random import Random

from benchmarks.gpu import networks, problems
from benchmarks.gpu.sides import MOVING, PYTORCH, TILEWRIGHT
from benchmarks.harness import Case, Report, Settings, summary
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
        order = _interleaved(cases)
        rows, versions = measure([cases[name][i] for name, i in order], sides, settings)
        found = dict(zip(order, rows, strict=False))
        peers, parts = [(name,) for name in versions if name != TILEWRIGHT.name], []
        for name, (_, summed) in _PARTS.items():
            if own := [found[key] for key in sorted(found) if key[0] == name]:
                parts.append(summary.report(name, own, TILEWRIGHT.name, peers, summed))
        whole = Report(self.title, "\n\n".join(f"{part.title}:\n{part.text}" for part in parts))
        whole.versions = versions
        for part in parts:
            whole.rows += part.rows
            whole.figures |= {f"{part.title}: {name}": n for name, n in part.figures.items()}
            for peer, speeds in part.speeds.items():
                whole.speeds.setdefault(peer, []).extend(speeds)
        return whole


def _interleaved(parts: Mapping[str, Sequence[Case]]) -> list[tuple[str, int]]:
    """Each case's part and position, in an order whose every beginning is a fair sample."""
    shuffled = (
        [(name, i) for i in Random(0).sample(range(len(cases)), len(cases))]
        for name, cases in parts.items()
    )
    return [key for turn in zip_longest(*shuffled) for key in turn if key]


SUITE = Suite()
