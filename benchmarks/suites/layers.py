"""Kinds of layer that the three networks lack."""

from benchmarks.convolution.layers import in_all_directions, other_layers
from benchmarks.convolution.sides import ONEDNN, TILEWRIGHT
from benchmarks.harness import Comparison

SUITE = Comparison(
    title="other convolutions, channels last, weights prepared",
    cases=lambda: in_all_directions(other_layers()),
    sides=(TILEWRIGHT, ONEDNN),
)
