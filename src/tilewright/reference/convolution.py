"""The convolutions, one tap at a time. A tap that falls on zero padding adds nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import product
from string import ascii_uppercase
from typing import Any

import numpy as np

from tilewright.operations.convolution import Convolution, Geometry
from tilewright.operations.intake import Array
from tilewright.operations.windows import Slide
from tilewright.reference.post_ops import apply_post_ops, post_ops_gradient
from tilewright.reference.products import factors, scale_and_add_bias


def forward(operation: Convolution, inputs: Mapping[str, Array]) -> list[Array]:
    return _finish(operation, _correlated(operation.geometry, *factors(operation, inputs)), inputs)


def backward(operation: Convolution, inputs: Mapping[str, Array]) -> list[Array]:
    geometry, dy, w = operation.geometry, inputs["dy"], inputs["w"]
    return [_scattered(geometry, dy, w), _weights_gradient(geometry, inputs["x"], dy, w.shape)]


def backward_data(operation: Convolution, inputs: Mapping[str, Array]) -> list[Array]:
    return _finish(operation, _scattered(operation.geometry, *factors(operation, inputs)), inputs)


def backward_weights(operation: Convolution, inputs: Mapping[str, Array]) -> list[Array]:
    geometry, dy = operation.geometry, inputs["dy"]
    dw = _weights_gradient(geometry, inputs["x"], dy, operation.outputs["dw"].shape)
    if "dbias" not in operation.outputs:
        return [dw]
    dy = geometry.layout.view(dy)
    return [dw, dy.sum(axis=(0, *range(2, dy.ndim)))]


def transpose_backward(operation: Convolution, inputs: Mapping[str, Array]) -> list[Array]:
    geometry, x, w = operation.geometry, inputs["x"], inputs["w"]
    y = _biased(operation, _scattered(geometry, x, w), inputs)
    dy = post_ops_gradient(inputs["dy"], y, operation.post_ops, inputs)
    gradients = {
        "dx": _correlated(geometry, dy, w),
        "dw": _weights_gradient(geometry, dy, x, w.shape),
    }
    return [gradients[name] for name in operation.outputs]


def source_positions(positions: Array, size: int, mode: str) -> Array:
    """The element that NumPy's padding in a mode other than zeros puts at each position."""
    if mode == "edge":
        return positions.clip(0, size - 1)
    if mode == "wrap":
        return positions % size
    period = 2 * size if mode == "symmetric" else max(1, 2 * size - 2)
    folded = positions % period
    return np.where(folded < size, folded, period - folded - (mode == "symmetric"))


def _correlated(geometry: Geometry, data: Array, weights: Array) -> Array:
    result = np.zeros(geometry.y_shape)
    x, y, w = _grouped(geometry, data, result, weights)
    for tap, reads, writes in _taps(geometry):
        y[writes] += np.einsum("ngi...,goi->ngo...", x[reads], w[tap], optimize=True)
    return result


def _scattered(geometry: Geometry, data: Array, weights: Array) -> Array:
    """The adjoint of `_correlated`."""
    result = np.zeros(geometry.x_shape)
    dx, dy, w = _grouped(geometry, result, data, weights)
    for tap, reads, writes in _taps(geometry):
        share = np.einsum("ngo...,goi->ngi...", dy[writes], w[tap], optimize=True)
        if geometry.padding_mode == "zeros":
            dx[reads] += share
        else:  # several outputs may have read one element
            np.add.at(dx, reads, share)
    return result


def _weights_gradient(geometry: Geometry, x: Array, dy: Array, shape: tuple[int, ...]) -> Array:
    result = np.zeros(shape)
    x, dy, dw = _grouped(geometry, x, dy, result)
    space = (ascii_uppercase + "abcdef")[: len(geometry.slides)]
    for tap, reads, writes in _taps(geometry):
        dw[tap] = np.einsum(f"ngo{space},ngi{space}->goi", dy[writes], x[reads], optimize=True)
    return result


def _grouped(geometry: Geometry, x: Array, y: Array, w: Array) -> tuple[Array, Array, Array]:
    """Views as x[n, g, i, ...], y[n, g, o, ...] and w[g, o, i, ...]."""
    x, y, w = geometry.layout.view(x), geometry.layout.view(y), geometry.weights_layout.view(w)
    return (
        x.reshape(geometry.batch, geometry.groups, geometry.in_channels, *x.shape[2:]),
        y.reshape(geometry.batch, geometry.groups, geometry.out_channels, *y.shape[2:]),
        w.reshape(geometry.groups, geometry.out_channels, *w.shape[1:]),
    )


def _taps(geometry: Geometry) -> Iterator[tuple[Any, Any, Any]]:
    """For each tap: its index in w, the inputs that it reads and the outputs that it feeds."""
    axes = [list(_along(slide, geometry.padding_mode)) for slide in geometry.slides]
    for combination in product(*axes):
        tap, reads, writes = zip(*combination, strict=True)
        reads = reads if geometry.padding_mode == "zeros" else np.ix_(*reads)
        yield (..., *tap), (..., *reads), (..., *writes)


def _along(slide: Slide, mode: str) -> Iterator[tuple[int, Any, slice]]:
    outputs = np.arange(slide.outputs)
    for tap in range(slide.taps):
        positions = outputs * slide.stride + tap * slide.dilation - slide.before
        if mode != "zeros":
            yield tap, source_positions(positions, slide.size, mode), slice(None)
        elif (inside := outputs[(positions >= 0) & (positions < slide.size)]).size:
            first, last = inside[[0, -1]]
            reads = slice(positions[first], positions[last] + 1, slide.stride)
            yield tap, reads, slice(first, last + 1)


def _biased(operation: Convolution, sums: Array, inputs: Mapping[str, Array]) -> Array:
    scale_and_add_bias(operation, np.moveaxis(operation.geometry.layout.view(sums), 1, -1), inputs)
    return sums


def _finish(operation: Convolution, sums: Array, inputs: Mapping[str, Array]) -> list[Array]:
    return [apply_post_ops(_biased(operation, sums, inputs), operation.post_ops, inputs)]
