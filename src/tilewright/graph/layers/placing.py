"""Layers that put elements at places which follow from indices or from a window."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np

from tilewright.errors import ArgumentError, ShapeError
from tilewright.graph.layers.arithmetic import typed_like
from tilewright.graph.layers.base import (
    Apply,
    Composite,
    Glue,
    as_axes,
    as_axis,
    as_scalar,
    as_tuple,
    like,
    resized,
)
from tilewright.graph.layers.checks import as_count, require_integers, widened
from tilewright.graph.layers.reduction import Reduce
from tilewright.graph.layers.views import Flatten, Reshape
from tilewright.kernels.windows import indices_within
from tilewright.operations.intake import Array
from tilewright.operations.specs import TensorSpec
from tilewright.operations.windows import window_span


class OneHot(Glue):
    """For indices and a pair (off, on), a new axis of `depth` that is on at each index."""

    depth: int = 1
    axis: int = -1

    def result(self, indices: TensorSpec, values: TensorSpec) -> TensorSpec:
        if values.size != 2:
            raise ShapeError(f"the values must be a pair (off, on), got shape {values.shape}")
        depth, axis = as_scalar("depth", self.depth), as_axis(self.axis, indices.ndim + 1)
        depth = as_count("depth", int(depth) if isinstance(depth, float) else depth, least=0)
        return TensorSpec((*indices.shape[:axis], depth, *indices.shape[axis:]), values.dtype)

    def compute(self, indices: Array, values: Array, out: Array) -> None:
        out[...], depth = values.flat[0], out.shape[self.axis]
        whole = np.trunc(indices.astype(np.float64))
        is_valid = (whole >= -depth) & (whole < depth)
        places = (*np.argwhere(is_valid).T, whole[is_valid].astype(np.intp))
        np.moveaxis(out, self.axis, -1)[places] = values.flat[1]


class Hardmax(Composite):
    """1 at the first maximum along `axis`, and 0 elsewhere. `trailing` adds all later axes."""

    axis: int = -1
    trailing: bool = False

    def expand(self, apply: Apply, x: Any) -> Any:
        axis = as_axis(self.axis, x.ndim)
        if 0 in x.shape:
            return x
        rows, axis = (apply(Flatten(axis), x), 1) if self.trailing else (x, axis)
        values = typed_like(apply, np.array([0, 1], np.float32), x)
        y = apply(OneHot(rows.shape[axis], axis), apply(Reduce("argmax", axis), rows), values)
        return apply(Reshape(x.shape), y)


class ReverseSequences(Glue):
    """x with the start of each sequence reversed, up to the length that a second input gives."""

    batch_axis: int = 1
    time_axis: int = 0

    def result(self, x: TensorSpec, lengths: TensorSpec) -> TensorSpec:
        batch, _ = as_axes((self.batch_axis, self.time_axis), x.ndim)
        require_integers("lengths", lengths)
        if lengths.shape != (x.shape[batch],):
            raise ShapeError(f"lengths {lengths.shape} do not fit axis {batch} of shape {x.shape}")
        return like(x, x.shape)

    def compute(self, x: Array, lengths: Array, out: Array) -> None:
        x, out = (np.moveaxis(a, (self.batch_axis, self.time_axis), (0, 1)) for a in (x, out))
        for source, target, length in zip(x, out, lengths.tolist(), strict=True):
            if not 0 <= length <= len(source):
                raise ShapeError(f"a length of {length} does not fit {len(source)} steps")
            target[:length], target[length:] = source[:length][::-1], source[length:]


class UpdateCache(Glue):
    """A cache with an update written along `axis`, from 0 or from a start for each of the batch."""

    axis: int = -2
    circular: bool = False

    def result(self, x: TensorSpec, update: TensorSpec, *starts: TensorSpec) -> TensorSpec:
        if (axis := as_axis(self.axis, x.ndim)) == 0:
            raise ArgumentError("the axis must not be that of the batch")
        is_alike = resized(update.shape, axis) == resized(x.shape, axis) and update.ndim == x.ndim
        if not is_alike or update.shape[axis] > x.shape[axis]:
            raise ShapeError(f"an update {update.shape} does not fit a cache of shape {x.shape}")
        for spec in starts:
            require_integers("starts", spec)
            if spec.shape != x.shape[:1]:
                raise ShapeError(f"starts {spec.shape} do not fit a cache of shape {x.shape}")
        return like(x, x.shape)

    def compute(self, x: Array, update: Array, starts: Any = 0, *, out: Array) -> None:
        out[...], size, count = x, x.shape[self.axis], update.shape[self.axis]
        starts = np.reshape(starts, (-1, 1))
        if not self.circular and np.any((starts < 0) | (starts > size - count)):
            raise ShapeError(f"{count} steps from {starts.ravel()} do not fit a cache of {size}")
        places = np.arange(len(x))[:, None], (starts + np.arange(count)) % max(size, 1)
        np.moveaxis(out, self.axis, 1)[places] = np.moveaxis(update, self.axis, 1)


class ColumnsToImage(Glue):
    """Images of a `size`, as the sums of overlapping blocks (batch, channels * block, places).

    `padding` has a (before, after) pair for each axis.
    """

    size: Sequence[int] = ()
    block: Sequence[int] = ()
    stride: Sequence[int] | None = None
    dilation: Sequence[int] | None = None
    padding: Sequence[Sequence[int]] | None = None

    def result(self, x: TensorSpec) -> TensorSpec:
        taps = math.prod(as_count("a block's size", n) for n in as_tuple(self.block))
        places = math.prod(count for *_, count in self._axes())
        if x.ndim != 3 or x.shape[1] % taps or x.shape[2] != places:
            raise ShapeError(f"shape {x.shape} is not (batch, channels * {taps}, {places})")
        return TensorSpec((x.shape[0], x.shape[1] // taps, *as_tuple(self.size)), x.dtype)

    def compute(self, x: Array, out: Array) -> None:
        if not out.size:
            return
        axes, total = self._axes(), widened(np.zeros_like(out))
        blocks = x.reshape(*out.shape[:2], -1, *(count for *_, count in axes))
        for tap, slices in enumerate(product(*(_slices_of_taps(*axis) for axis in axes))):
            sources, targets = zip(*slices, strict=True)
            total[..., *targets] += blocks[:, :, tap][..., *sources]
        out[...] = total

    def _axes(self) -> list[tuple[int, ...]]:
        """Each axis's size, block, stride, dilation, padding before, and number of blocks."""
        rank = len(sizes := as_tuple(self.size))
        steps = (given or (1,) * rank for given in (self.stride, self.dilation))
        columns = (sizes, as_tuple(self.block), *steps, self.padding or ((0, 0),) * rank)
        if not rank or any(len(column) != rank for column in columns):
            raise ArgumentError(f"the block and its steps must have the image's {rank} axes")
        axes: list[tuple[int, ...]] = []
        for size, block, stride, dilation, pads in zip(*columns, strict=True):
            before, after = (as_count("padding", n, least=0) for n in pads)
            room = size + before + after - window_span(block, as_count("a dilation", dilation))
            if room < 0:
                raise ShapeError(f"blocks of {self.block} do not fit an image of {self.size}")
            count = room // as_count("a stride", stride) + 1
            axes.append((size, block, stride, dilation, before, count))
        return axes


def _slices_of_taps(
    size: int, block: int, stride: int, dilation: int, before: int, count: int
) -> list[tuple[slice, slice]]:
    """For each tap along an axis, the blocks in which it lies on the image, and its pixels."""
    slices = []
    for offset in range(-before, block * dilation - before, dilation):
        first, end = indices_within(offset, stride, count, 0, size)
        pixels = slice(offset + first * stride, offset + end * stride, stride)
        slices.append((slice(first, end), pixels))
    return slices
