"""Whole networks' convolutions: each layer's time counts as often as the layer occurs."""

from benchmarks.convolution.layers import in_all_directions, network_layers
from benchmarks.convolution.sides import ONEDNN, PYTORCH, TILEWRIGHT
from benchmarks.harness import Comparison

SUITE = Comparison(
    title="the convolutions of three networks at batch 8, channels last, weights prepared",
    cases=lambda: in_all_directions(network_layers()),
    sides=(TILEWRIGHT, ONEDNN, PYTORCH),
    summed=True,
)
