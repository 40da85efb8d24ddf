"""A sample of each result beside the definition in float64, which costs far less than all of it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from benchmarks.convolution.layers import Layer
from benchmarks.harness import Array, relative_error

_PIXELS = 48
_CHANNELS = 4


def error(layer: Layer, inputs: Mapping[str, Array], result: Array) -> float:
    """All arrays have their channels first."""
    if result.shape != layer.shapes[layer.result] or not np.isfinite(result).all():
        return math.inf
    sample = _sample_weights if layer.result == "w" else _sample_pixels
    return relative_error(*sample(layer, inputs, result))


def _sample_pixels(layer: Layer, inputs: Mapping[str, Array], result: Array) -> tuple[Array, Array]:
    """Every channel of a few pixels, the first and the last among them."""
    is_forward = layer.result == "y"
    source = np.moveaxis(inputs["x" if is_forward else "y"], 1, -1)
    pixels = np.moveaxis(result, 1, -1)
    where = np.random.default_rng(0).integers(pixels.shape[:-1], size=(_PIXELS, pixels.ndim - 1))
    where[0], where[-1] = 0, np.subtract(pixels.shape[:-1], 1)
    formula = "pgi,goi->pgo" if is_forward else "pgo,goi->pgi"
    expected = np.zeros((_PIXELS, pixels.shape[-1]))
    for tap in np.ndindex(layer.window):
        offset = np.multiply(tap, layer.dilation) - layer.padding
        if is_forward:
            places = where[:, 1:] * layer.stride + offset
        else:
            places, between = np.divmod(where[:, 1:] - offset, layer.stride)
            places[between != 0] = -1  # this tap of no window falls on the pixel
        used: Any = ((places >= 0) & (places < source.shape[1:-1])).all(axis=1)
        values = source[where[:, 0], *(places * used[:, None]).T] * used[:, None]
        values = values.astype(np.float64).reshape(_PIXELS, layer.groups, -1)
        weights = inputs["w"][..., *tap].astype(np.float64)
        weights = weights.reshape(layer.groups, -1, weights.shape[1])
        expected += np.einsum(formula, values, weights, optimize=True).reshape(_PIXELS, -1)
    return pixels[*where.T], expected


def _sample_weights(
    layer: Layer, inputs: Mapping[str, Array], result: Array
) -> tuple[Array, Array]:
    """Every tap of a few pairs of channels, the first and the last among them."""
    filters = np.linspace(0, layer.filters - 1, _CHANNELS).astype(int)
    depths = np.linspace(0, result.shape[1] - 1, _CHANNELS).astype(int)
    channels = filters // (layer.filters // layer.groups) * result.shape[1] + depths
    dy = inputs["y"][:, filters].astype(np.float64)
    x: Array = inputs["x"][:, channels].astype(np.float64)
    x = np.pad(x, [(0, 0), (0, 0), *((pad, pad) for pad in layer.padding)])
    expected = np.zeros((_CHANNELS, *layer.window))
    for tap in np.ndindex(layer.window):
        slides = zip(np.multiply(tap, layer.dilation), dy.shape[2:], layer.stride, strict=True)
        seen = [slice(first, first + count * step, step) for first, count, step in slides]
        expected[:, *tap] = (dy * x[:, :, *seen]).sum(axis=(0, *range(2, dy.ndim)))
    return result[filters, depths], expected
