"""The worst case of the fast paths: every block fails its check, and is summed directly."""

from benchmarks.guard.layers import failing_layers
from benchmarks.guard.sides import CHECKED, DIRECT
from benchmarks.harness import Comparison

SUITE = Comparison(
    title="Winograd and the FFT on data that fails in every block, beside the direct kernel",
    cases=failing_layers,
    sides=(CHECKED, DIRECT),
)
