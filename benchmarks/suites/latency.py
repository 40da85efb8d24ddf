"""One image at a time, beside ncnn, which has Winograd kernels too."""

from dataclasses import replace

from benchmarks.convolution.layers import Layer, network_layers, other_layers
from benchmarks.convolution.sides import NCNN, ONEDNN, TILEWRIGHT
from benchmarks.harness import Comparison


def _cases() -> list[Layer]:
    return [
        replace(layer, batch=1, count=1)
        for layer in (*network_layers(), *other_layers())
        if (layer.window, layer.dilation, layer.groups) == ((3, 3), (1, 1), 1)
    ]


SUITE = Comparison(
    title="ungrouped 3x3 convolutions at batch 1, channels last, weights prepared",
    cases=_cases,
    sides=(TILEWRIGHT, ONEDNN, NCNN),
    rivals=(ONEDNN.name, NCNN.name),
)
