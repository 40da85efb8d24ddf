"""Reductions of tensors of 10 to 100 MB. Each call allocates its result; `moving` does not."""

from benchmarks.harness import Comparison
from benchmarks.peers.traffic import MOVING
from benchmarks.sweeps.reductions import NUMPY, PYTORCH, TILEWRIGHT, cases

SUITE = Comparison(
    title="reductions, moments and their gradients",
    cases=cases,
    sides=(TILEWRIGHT, NUMPY, PYTORCH, MOVING),
    rivals=("numpy", "pytorch"),
)
