"""Sparse constants, whose axes are each stored whole or as compressed rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tilewright.errors import FormatError
from tilewright.graph.limits import require_memory
from tilewright.operations.intake import Array
from tilewright.operations.specs import Shape


class Level(NamedTuple):
    """One axis: dense of this `size`, or with the `indices` that each of its `segments` holds."""

    size: int
    segments: Array | None = None
    indices: Array | None = None


class Sparsity(NamedTuple):
    """How a tensor is stored. Each `blocked` axis is split, which adds an axis at the end."""

    order: Sequence[int]  # the axis of each level
    blocked: Sequence[int]
    levels: Sequence[Level]


def densified(values: Array, shape: Shape, sparsity: Sparsity) -> Array:
    """Zeros of this shape, with the values in their places."""
    order, blocked, levels = sparsity
    require_memory(f"a sparse tensor of shape {shape}", math.prod(shape) * values.itemsize)
    _require(sorted(order) == list(range(len(shape) + len(blocked))) and len(levels) == len(order))
    sizes, strides = list(shape), [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    for axis in blocked:
        block = levels[order.index(len(sizes))].size
        _require(0 <= axis < len(shape) and block > 0 and sizes[axis] % block == 0)
        sizes, strides = [*sizes, block], [*strides, strides[axis]]
        sizes[axis], strides[axis] = sizes[axis] // block, strides[axis] * block
    # The stored values are the leaves of a tree, so no level has more entries than a later one has
    # segments, or than there are values.
    most = max([values.size, *(each.segments.size for each in levels if each.segments is not None)])
    places = np.zeros(1, np.int64)
    for axis, (size, segments, indices) in zip(order, levels, strict=True):
        if segments is None or indices is None:
            _require(size == sizes[axis] and places.size * size <= most)
            places = np.add.outer(places, np.arange(size) * strides[axis]).ravel()
            continue
        counts = np.diff(segments)
        _require(counts.size == places.size and (counts >= 0).all())
        _require(counts.sum() == indices.size and ((indices >= 0) & (indices < sizes[axis])).all())
        places = np.repeat(places, counts) + indices * strides[axis]
    _require(places.size == values.size)
    dense = np.zeros(shape, values.dtype)
    dense.flat[places] = values
    return dense


def _require(holds: bool | np.bool_) -> None:
    if not holds:
        raise FormatError("the indices of a sparse tensor do not fit its shape or its values")
