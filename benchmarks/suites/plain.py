"""What most users run: both sides change the order, pack the weights and allocate in each call."""

from benchmarks.convolution.layers import in_all_directions, other_layers
from benchmarks.convolution.sides import PYTORCH, TILEWRIGHT
from benchmarks.harness import Comparison

SUITE = Comparison(
    title="other convolutions as plain function calls, channels first",
    cases=lambda: in_all_directions(other_layers(), prepared=False),
    sides=(TILEWRIGHT, PYTORCH),
)
