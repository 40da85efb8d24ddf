"""Batch normalization of tensors of 10 to 100 MB. Both sides run primitives, and reuse outputs."""

from benchmarks.harness import Comparison
from benchmarks.peers.traffic import MOVING
from benchmarks.sweeps.normalization import ONEDNN, TILEWRIGHT, cases

SUITE = Comparison(
    title="batch normalization in both memory orders",
    cases=cases,
    sides=(TILEWRIGHT, ONEDNN, MOVING),
)
