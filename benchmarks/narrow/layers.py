"""Convolutions in int8 and bfloat16, as each library runs them."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import tilewright as tw
from benchmarks.convolution.check import error
from benchmarks.convolution.layers import Layer, network_layers
from benchmarks.convolution.sides import plans, tilewright_plan
from benchmarks.harness import Array, Trial, Unavailable, in_type
from benchmarks.peers import onednn
from benchmarks.peers.onednn import Argument

# Steps in a standard deviation. The weights keep to 7 bits, since without VNNI oneDNN's sums of
# two products saturate at 16.
_DATA_STEPS, _WEIGHT_STEPS, _LARGEST_WEIGHT = 48, 14, 63
_RESULT_STEPS = 24
_ROUNDING_ERRORS = {"int8": 2e-2, "bfloat16": 4e-3}
_ONEDNN_DIRECT = 1


@dataclass(frozen=True, kw_only=True)
class NarrowLayer(Layer):
    """A forward pass. "int8" takes uint8 data to int8, with a scale for each filter."""

    dtype: str


def cases() -> list[NarrowLayer]:
    return [
        NarrowLayer(**vars(layer) | {"group": f"resnet_50-{name}", "tolerance": limit}, dtype=name)
        for name, limit in _ROUNDING_ERRORS.items()
        for layer in network_layers()
        if layer.group.startswith("resnet_50")
    ]


class _Data:
    """The arrays have their channels first, and lie channels last."""

    def __init__(self, layer: NarrowLayer) -> None:
        self.layer, self.is_quantized = layer, layer.dtype == "int8"
        x, w = layer.inputs().values()
        self.w_scales, self.y_scale = np.ones(layer.filters, np.float32), 1.0
        if self.is_quantized:
            x = (abs(x) * _DATA_STEPS).clip(max=255)
            w = np.rint(w * _WEIGHT_STEPS).clip(-_LARGEST_WEIGHT, _LARGEST_WEIGHT)
            self.w_scales *= np.linspace(0.8, 1, layer.filters)
            self.y_scale = _DATA_STEPS * _WEIGHT_STEPS * math.sqrt(w[0].size) / _RESULT_STEPS
        self.x = in_type(x, "uint8" if self.is_quantized else layer.dtype)
        self.w = in_type(w, layer.dtype)

    def error(self, y: Array) -> float:
        w = self.w.astype(np.float32) * self.w_scales[:, None, None, None]
        inputs = {"x": self.x.astype(np.float32), "w": w}
        return error(self.layer, inputs, y.astype(np.float32) * self.y_scale)


def tilewright(layer: NarrowLayer) -> Trial:
    data = _Data(layer)
    y = in_type(np.zeros_like(layer.output()), layer.dtype)
    x: Any = data.x
    w: Any = data.w
    quantize = None
    if data.is_quantized:
        x, w = tw.Quantized(x, 1), tw.Quantized(w, data.w_scales, 0, axis=0)
        quantize = (data.y_scale, 0, "int8")
    operation = tw.Conv(x, w, quantize=quantize, out=y, **layer.options)
    primitive = tw.plan(operation, constant=["w"]).compile()
    run = partial(primitive, data.x, primitive.prepare("w", w), out=y)
    return Trial(run, lambda _: data.error(y), primitive.plan.name)


def float32_direct(layer: NarrowLayer) -> Trial:
    return tilewright_plan(layer, next(p for p in plans(layer) if p.algorithm == "direct"))


def onednn_in_type(layer: NarrowLayer) -> Trial:
    """Every layout is oneDNN's choice, and no reorder is timed."""
    data = _Data(layer)
    types = data.x.dtype.name, layer.dtype, layer.dtype
    x, w, y = map(onednn.any_layout, layer.shapes.values(), types)
    window = map(onednn.dims, (layer.stride, (0, 0), layer.padding, layer.padding))
    inputs: dict[Argument, Any] = {Argument.SRC: data.x, Argument.WEIGHTS: data.w}
    attributes = None
    if data.is_quantized:
        attributes = onednn.scaling({Argument.WEIGHTS: 1, Argument.DST: 0})
        scales = data.w_scales, np.array([data.y_scale], np.float32)
        for argument, row in zip((Argument.WEIGHT_SCALES, Argument.DST_SCALE), scales, strict=True):
            inputs[argument] = onednn.Memory(onednn.layout_of(row), row)
    fields = onednn.INFERENCE, _ONEDNN_DIRECT, x, w, None, y, *window
    try:
        plan = onednn.plan("convolution_forward", *fields, attributes=attributes)
    except NotImplementedError:
        raise Unavailable(f"oneDNN has no {layer.dtype} convolution for this processor") from None
    primitive = onednn.Primitive(plan, inputs)

    def check(_: None) -> float:
        return data.error(primitive.read(Argument.DST, layer.shapes["y"]))

    return Trial(primitive, check, primitive.implementation)
