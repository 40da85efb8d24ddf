"""Layers that read images between their pixels, at places that another input gives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from tilewright.errors import ArgumentError, ShapeError
from tilewright.graph.layers.base import Glue
from tilewright.graph.layers.checks import require_integers, require_reals, widened
from tilewright.operations.intake import Array
from tilewright.operations.parameters import choice, integer, real
from tilewright.operations.specs import TensorSpec

_FARTHEST = 1 << 30  # in pixels; a place beyond it is outside any image
_CHUNK = 1 << 16  # elements that are sampled at once, so that they stay in the cache
_MOST_TAPS = 1 << 26  # of one channel in a box, and of all channels in one row of its bins


class GridSample(Glue):
    """Images (batch, channels, ..., y, x) at the places (x, y, ...) along a grid's last axis.

    -1 and 1 are an image's edges or, with `align_corners`, the centres of its outer pixels.
    """

    mode: str = "linear"
    padding: str = "zeros"
    align_corners: bool = False

    def result(self, x: TensorSpec, grid: TensorSpec) -> TensorSpec:
        choice("mode", self.mode, ("nearest", "linear", "cubic"))
        choice("padding", self.padding, ("zeros", "border", "reflection"))
        require_reals("the grid", grid)
        if not 3 <= x.ndim <= 5 or 0 in x.shape[2:]:
            raise ShapeError(f"images need 1 to 3 axes of pixels, none empty, got shape {x.shape}")
        if grid.ndim != x.ndim or (grid.shape[0], grid.shape[-1]) != (x.shape[0], x.ndim - 2):
            raise ShapeError(f"a grid of shape {grid.shape} does not fit images of {x.shape}")
        return TensorSpec((*x.shape[:2], *grid.shape[1:-1]), x.dtype, "channels_last")

    def compute(self, x: Array, grid: Array, out: Array) -> None:
        if not out.size:
            return
        batch, channels, *sizes = x.shape
        # Each axis gets a zero at its end, for the taps that lie outside.
        padded = np.zeros((batch, *(n + 1 for n in sizes), channels), widened(x[:0]).dtype)
        padded[:, *(slice(n) for n in sizes)] = np.moveaxis(x, 1, -1)
        pixels, places = padded.reshape(-1, channels), widened(grid).reshape(-1, len(sizes))
        steps = [math.prod(padded.shape[axis + 1 : -1]) for axis in range(x.ndim - 1)]
        y, count = np.empty((len(places), channels), out.dtype), _CHUNK // channels + 1
        for start in range(0, len(places), count):
            part = places[start : start + count]
            image = np.arange(start, start + len(part)) // (len(places) // batch) * steps[0]
            axes = map(self._taps, part.T[::-1], sizes, steps[1:])
            total: Any = None
            for taps in product(*axes):
                indices, weights = zip(*taps, strict=True)
                term = pixels.take(sum(indices, image), axis=0)
                if self.mode != "nearest":
                    term = term * np.asarray(math.prod(weights))[:, None]
                total = term if total is None else np.add(total, term, out=total)
            y[start : start + count] = total
        out[...] = np.moveaxis(y.reshape(*grid.shape[:-1], channels), -1, 1)

    def _taps(self, places: Array, size: int, step: int) -> list[tuple[Array, Any]]:
        """The offset and the weight of each tap along one axis."""
        at = (places + 1) / 2 * (size - 1) if self.align_corners else ((places + 1) * size - 1) / 2
        at = at.clip(-_FARTHEST, _FARTHEST)
        first = np.rint(at) if self.mode == "nearest" else np.floor(at)
        t = at - first
        weights: dict[int, Any] = {0: 1} if self.mode == "nearest" else {0: 1 - t, 1: t}
        if self.mode == "cubic":  # Keys's kernel, with a = -0.75
            weights = {tap: (1.25 * d - 2.25) * d * d + 1 for tap, d in ((0, t), (1, 1 - t))}
            weights |= {-1: -0.75 * t * (1 - t) ** 2, 2: -0.75 * (1 - t) * t**2}
        index = np.fmax(first, -_FARTHEST).astype(np.intp)  # NaN lies outside too
        return [(self._pixel(index + tap, size) * step, w) for tap, w in weights.items()]

    def _pixel(self, index: Array, size: int) -> Any:
        if self.padding == "zeros":
            return np.where((index >= 0) & (index < size), index, size)
        if self.padding == "border" or size == 1:
            return index.clip(0, size - 1)
        period = 2 * (size - 1) if self.align_corners else 2 * size
        index = index % period
        return np.minimum(index, period - index - (not self.align_corners))


class RoiAlign(Glue):
    """Regions of images, each pooled to `size` bins from a grid of bilinear samples.

    It takes images, boxes (x1, y1, x2, y2) that `scale` turns into pixels, and the image of each
    box. A bin has `samples` along each axis or, if that is 0, about one for each pixel. As in ONNX,
    the "max" is that of the weighted pixels around the samples.
    """

    size: Sequence[int] = (1, 1)
    kind: str = "average"
    samples: int = 0
    scale: float = 1.0
    half_pixel: bool = True

    def result(self, x: TensorSpec, boxes: TensorSpec, images: TensorSpec) -> TensorSpec:
        choice("kind", self.kind, ("average", "max"))
        integer("samples", self.samples, least=0)
        real("scale", self.scale)
        require_reals("the images", x)
        require_integers("the boxes' images", images)
        if x.ndim != 4 or 0 in x.shape[2:]:
            raise ShapeError(f"images need 2 axes of pixels, none empty, got shape {x.shape}")
        if images.ndim != 1 or boxes.shape != (*images.shape, 4):
            raise ShapeError(f"boxes {boxes.shape} do not fit their images' indices {images.shape}")
        rows, columns = (integer("a size", n, least=1) for n in self.size)
        return TensorSpec((*images.shape, x.shape[1], rows, columns), x.dtype, "channels_last")

    def compute(self, x: Array, boxes: Array, images: Array, out: Array) -> None:
        if not out.size:
            return
        if not 0 <= images.min() <= images.max() < len(x):
            raise ShapeError(f"images {images.min()} to {images.max()} are not among {len(x)}")
        (_, channels, height, width), bins = x.shape, np.array(self.size)
        pixels = np.ascontiguousarray(np.moveaxis(widened(x), 1, -1))
        corners = widened(boxes)[:, ::-1] * self.scale - 0.5 * self.half_pixel
        starts, spans = corners[:, 2:], corners[:, :2] - corners[:, 2:]
        spans = (spans if self.half_pixel else np.maximum(spans, 1)) / bins.astype(spans.dtype)
        counts = np.full(spans.shape, float(self.samples)) if self.samples else np.ceil(spans)
        most = counts.clip(1).prod(1).max()
        if not 4 * most * bins[1] * max(bins[0], channels) <= _MOST_TAPS:  # NaN fails too
            raise ArgumentError(f"a box needs {most:g} samples in each bin, which is too many")
        for y, image, start, span, count in zip(out, images, starts, spans, counts, strict=True):
            if count.min() < 1:
                y[...] = 0
                continue
            down, across = map(_bin_taps, start, span, bins, map(int, count), (height, width))
            (rows, row_weights), (columns, column_weights) = down, across
            # Both are (row of bins, column of bins, taps).
            places = _outer(np.add, rows * width, columns)
            weights = _outer(np.multiply, row_weights, column_weights)
            source = pixels[image].reshape(-1, channels)
            for row, place, weight in zip(y.transpose(1, 2, 0), places, weights, strict=True):
                taps = source.take(place, axis=0)
                if self.kind == "max":
                    row[...] = (taps * weight[..., None]).max(axis=1)
                else:
                    row[...] = (weight[:, None] @ taps)[:, 0] / count.prod()


def _bin_taps(start: Any, span: Any, bins: int, count: int, size: int) -> tuple[Array, Array]:
    """The pixels that each bin's samples read along one axis, and their weights."""
    numbers, within = np.arange(bins, dtype=span.dtype), np.arange(count, dtype=span.dtype) + 0.5
    at = (start + numbers * span)[:, None] + within * span / count
    is_inside, at = (at >= -1) & (at <= size), np.fmin(np.fmax(at, 0), size - 1)
    first = np.floor(at)
    indices = np.hstack([first, np.minimum(first + 1, size - 1)]).astype(np.intp)
    return indices, np.hstack([(1 - (at - first)) * is_inside, (at - first) * is_inside])


def _outer(function: np.ufunc, rows: Array, columns: Array) -> Any:
    return function(rows[:, None, :, None], columns[:, None]).reshape(len(rows), len(columns), -1)
