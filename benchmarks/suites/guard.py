"""What Winograd's checks cost on a trained network's activations and gradients."""

from benchmarks.guard.layers import trained_layers
from benchmarks.guard.sides import CHECKED, UNCHECKED
from benchmarks.harness import Comparison

SUITE = Comparison(
    title="Winograd on a trained ResNet-18's own data, beside the same with no checks",
    cases=trained_layers,
    sides=(CHECKED, UNCHECKED),
    summed=True,
)
