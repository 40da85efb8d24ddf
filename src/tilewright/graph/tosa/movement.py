"""Views, padding, joining and gathering."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.errors import ShapeError, UnsupportedError
from tilewright.graph.layers.arithmetic import SaturatingCast
from tilewright.graph.layers.base import View, as_axes, as_axis, resized
from tilewright.graph.layers.indexing import Gather
from tilewright.graph.layers.movement import Concat, PadKernel
from tilewright.graph.layers.resize import ResizeKernel
from tilewright.graph.layers.views import Expand, MatrixTranspose, Transpose
from tilewright.graph.tosa.arithmetic import lower_saturating_cast
from tilewright.graph.tosa.tensors import Tensor, cast, constant, inverse, where
from tilewright.kernels.resize import taps_by_axis
from tilewright.operations.intake import Array
from tilewright.operations.specs import Shape


def lower_reshape(layer: View, x: Tensor) -> Tensor:
    return x.reshape(_shape_after(layer, x))


def lower_transpose(layer: Transpose, x: Tensor) -> Tensor:
    return x.transpose(range(x.ndim)[::-1] if layer.axes is None else as_axes(layer.axes, x.ndim))


def lower_matrix_transpose(layer: MatrixTranspose, x: Tensor) -> Tensor:
    return x.transpose((*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)) if x.ndim > 1 else x


def lower_expand(layer: Expand, x: Tensor) -> Tensor:
    return broadcast(x, _shape_after(layer, x))


def lower_slices(layer: View, x: Tensor) -> list[Tensor]:
    """The results of a Slice or a Split. Its view of the coordinates tells what each keeps."""
    pieces = [x] * len(layer.infer(x.spec))
    for axis, coordinates in enumerate(np.indices(x.shape, sparse=True)):
        line = tuple(slice(None if other == axis else 1) for other in range(x.ndim))
        views = layer.view(np.broadcast_to(coordinates, x.shape))
        pairs = zip(pieces, views, strict=True)
        pieces = [  # an empty piece has no coordinates, but keeps its other sizes
            take(piece, axis, view[line].ravel()) if view.size else x.like(np.empty(view.shape))
            for piece, view in pairs
        ]
    return pieces


def lower_pad(layer: PadKernel, x: Tensor) -> Tensor:
    return pad(x, layer.widths, layer.value, layer.mode)


def lower_concat(layer: Concat, *parts: Tensor) -> Tensor:
    return concatenate(parts, as_axis(layer.axis, parts[0].ndim))


def lower_gather(layer: Gather, x: Tensor, indices: Tensor) -> Tensor:
    axis = as_axis(layer.axis, x.ndim)
    size = x.shape[axis]
    if (known := indices.array) is None:
        indices = cast(indices, np.int32)
        picked = _gather(x, axis, where(indices < 0, indices + size, indices))
    elif ((known < -size) | (known >= size)).any():
        raise ShapeError(f"indices from {known.min()} to {known.max()} do not fit size {size}")
    else:
        picked = take(x, axis, known.ravel() % size)
    return picked.reshape(resized(x.shape, axis, *indices.shape))


def lower_resize(layer: ResizeKernel, x: Tensor) -> Tensor:
    """Weighted sums of gathers, since TOSA's resize places and weighs taps in too few ways."""
    operation = layer.operation(x.spec)
    y = x if layer.mode == "nearest" else cast(x, np.float32)
    for axis, taps in taps_by_axis(operation).items():
        if not taps.weights.size:
            raise UnsupportedError(f"no output of a resizing lies on its input along axis {axis}")
        terms, along = [], (-1, *[1] * (x.ndim - axis - 1))
        sources, factors = taps.padded()
        for places, weights in zip(sources.T, factors.T.astype(np.float32), strict=True):
            picked = take(y, axis, places)
            terms.append(picked if (weights == 1).all() else picked * weights.reshape(along))
        y = sum(terms[1:], terms[0])
    is_rounded = x.dtype.kind in "iu" and y.dtype.kind == "f"
    return lower_saturating_cast(SaturatingCast(x.dtype.name), y) if is_rounded else y


def broadcast(x: Tensor, shape: Shape) -> Tensor:
    x = x.with_rank(len(shape))
    multiples = [new // old for new, old in zip(shape, x.shape, strict=True)]
    return x if x.shape == shape else x.apply("tile", shape, multiples)


def concatenate(parts: Sequence[Tensor], axis: int) -> Tensor:
    order, length = parts[0].order, sum(part.shape[axis] for part in parts)
    first, *others = [part.transpose(order) for part in parts if part.shape[axis]] or parts
    if not others:
        return first.transpose(inverse(order))
    place = order.index(axis)
    shape = resized(first.shape, place, length)
    return first.apply("concat", shape, *others, axis=f"{place} : i32").transpose(inverse(order))


def pad(
    x: Tensor, widths: Sequence[Sequence[int]], value: float = 0, mode: Any = "zeros"
) -> Tensor:
    """Pad a tensor as `tw.pad` does: negative widths crop."""
    added = np.maximum(widths, 0).reshape(-1, 2)
    if mode != "zeros":
        for axis, pair in enumerate(added):
            x = take(x, axis, np.pad(np.arange(x.shape[axis]), pair, mode))
    elif added.any():
        data, amounts = x.transpose(x.order), added[list(x.order)]
        shape = (data.shape + amounts.sum(1)).tolist()
        padded = data.apply("pad", shape, amounts.ravel().tolist(), x.like([value]))
        x = padded.transpose(inverse(x.order))
    for axis, (before, after) in enumerate(widths):
        x = take(x, axis, np.arange(max(0, -before), x.shape[axis] - max(0, -after)))
    return x


def take(x: Tensor, axis: int, indices: Array) -> Tensor:
    """The elements at a list of places along one axis, by the plainest operation that serves."""
    size, steps = x.shape[axis], np.diff(indices)
    if np.array_equal(indices, np.arange(size)):
        return x
    if x.array is not None:
        return x.like(x.array.take(indices, axis))
    data, place = x.transpose(x.order), x.order.index(axis)
    if not len(indices):  # only a concatenation can make use of it
        return x.like(np.empty(resized(x.shape, axis, 0)))
    if (steps == 1).all():
        starts = resized((0,) * x.ndim, place, indices[0])
        shape = resized(data.shape, place, len(indices))
        picked = data.apply("slice", shape, starts, shape)
    elif (steps == -1).all():
        backwards = data.apply("reverse", data.shape, axis=f"{place} : i32")
        picked = take(backwards, place, size - 1 - indices)
    else:
        picked = _gather(data, place, constant(x.function, indices))
    return picked.transpose(inverse(x.order))


def _gather(x: Tensor, axis: int, indices: Tensor) -> Tensor:
    outer, inner = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    count = math.prod(indices.shape)
    rows = broadcast(indices.reshape((1, count)), (outer, count))
    picked = x.reshape((outer, x.shape[axis], inner)).apply("gather", (outer, count, inner), rows)
    return picked.reshape(resized(x.shape, axis, count))


def _shape_after(layer: View, x: Tensor) -> Shape:
    return layer.infer(x.spec)[0].shape
