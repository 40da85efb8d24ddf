"""Reorders, activations and padding of 25 to 100 MB. Every side writes into memory it reuses."""

from benchmarks.harness import Comparison
from benchmarks.peers.traffic import MOVING
from benchmarks.sweeps.movement import PYTORCH, TILEWRIGHT, cases

SUITE = Comparison(
    title="changes of memory order, activations and padding",
    cases=cases,
    sides=(TILEWRIGHT, PYTORCH, MOVING),
)
