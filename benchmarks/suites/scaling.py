"""Tilewright beside itself on one thread."""

from dataclasses import replace

from benchmarks.convolution.layers import in_all_directions, network_layers
from benchmarks.convolution.sides import TILEWRIGHT
from benchmarks.harness import Comparison

SUITE = Comparison(
    title="the convolutions of three networks at batch 8, on all threads and on one",
    cases=lambda: in_all_directions(network_layers()),
    sides=(
        TILEWRIGHT,
        replace(TILEWRIGHT, name="one_thread", environment={"TILEWRIGHT_THREADS": "1"}),
    ),
    summed=True,
)
