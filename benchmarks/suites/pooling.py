"""Pooling of tensors of 10 to 100 MB. Tilewright and oneDNN run primitives, and reuse outputs."""

from benchmarks.harness import Comparison
from benchmarks.peers.traffic import MOVING
from benchmarks.sweeps.pooling import ONEDNN, PYTORCH, TILEWRIGHT, cases

SUITE = Comparison(
    title="max, average and L2 pooling in both memory orders",
    cases=cases,
    sides=(TILEWRIGHT, ONEDNN, PYTORCH, MOVING),
)
