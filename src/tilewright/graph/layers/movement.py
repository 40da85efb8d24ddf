"""Layers that copy elements to other places: padding, joining, tiling and shuffling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.errors import ArgumentError, DTypeError, ShapeError
from tilewright.graph.layers.base import (
    Apply,
    Composite,
    Glue,
    Kernel,
    as_axes,
    as_axis,
    as_scalar,
    as_tuple,
    like,
    resized,
)
from tilewright.graph.layers.views import Expand, Reshape, Slice, Transpose
from tilewright.operations import pad
from tilewright.operations.elements import is_float, range_of
from tilewright.operations.intake import Array
from tilewright.operations.operation import Operation
from tilewright.operations.specs import TensorSpec
from tilewright.operations.windows import Pads, flat


class Pad(Composite):
    """`tw.pad`, with a (before, after) pair for each of `axes`, by default all.

    Negative widths crop first, so that what they remove is not repeated at the other end.
    """

    widths: Sequence[Sequence[int]] = ()
    mode: str = "zeros"
    value: float = 0
    axes: Sequence[int] | None = None

    def resolved(self, rank: int) -> PadKernel:
        """The kernel for this layer, with a pair for every axis and a plain number as value."""
        axes = range(rank) if self.axes is None else as_axes(self.axes, rank)
        if len(axes) != len(self.widths):
            raise ArgumentError(f"{len(self.widths)} widths do not fit {len(axes)} axes")
        given = dict(zip(axes, self.widths, strict=True))
        widths = tuple((b, a) for b, a in (given.get(axis, (0, 0)) for axis in range(rank)))
        value = as_scalar("value", self.value) if self.mode == "zeros" else 0
        return PadKernel(widths, self.mode, value)

    def expand(self, apply: Apply, x: Any) -> Any:
        kernel = self.resolved(x.ndim)
        if self.mode != "zeros" and any(width < 0 for width in flat(kernel.widths)):
            starts = [max(-before, 0) for before, _ in kernel.widths]
            pairs = zip(x.shape, kernel.widths, strict=True)
            x = apply(Slice(starts, [max(n + min(after, 0), 0) for n, (_, after) in pairs]), x)
            kernel = replace(kernel, widths=tuple((max(b, 0), max(a, 0)) for b, a in kernel.widths))
        return apply(kernel if is_float(x.dtype) else _NumPyPad(**vars(kernel)), x)


class PadKernel(Kernel):
    """`tw.pad`, with a (before, after) pair for every axis."""

    widths: Pads = ()
    mode: str = "zeros"
    value: float = 0

    def operation(self, *inputs: Any, out: Any = None) -> Operation:
        (x,) = inputs
        return pad.Pad(x, self.widths, mode=self.mode, value=self.value, out=out)


class _NumPyPad(Glue):
    """Padding of integers and booleans, which a kernel would turn into floats."""

    widths: Pads
    mode: Any
    value: float

    def result(self, x: TensorSpec) -> TensorSpec:
        return like(x, PadKernel(self.widths, self.mode).infer(x)[0].shape)

    def compute(self, x: Array, out: Array) -> None:
        widths = np.maximum(self.widths, 0)
        if self.mode == "zeros":
            least, most = range_of(x.dtype)
            if not least <= self.value <= most or self.value % 1:
                raise ArgumentError(f"type {x.dtype} cannot hold the value {self.value}")
            padded = np.pad(x, widths, constant_values=self.value)
        else:
            padded = np.pad(x, widths, self.mode)
        starts = (max(0, -before) for before, _ in self.widths)
        out[...] = padded[*(slice(at, at + n) for at, n in zip(starts, out.shape, strict=True))]


class Concat(Glue):
    """The concatenation of its inputs along an axis."""

    axis: int = 0

    def result(self, *inputs: TensorSpec) -> TensorSpec:
        largest = max(inputs, key=lambda spec: spec.size)
        axis = as_axis(self.axis, largest.ndim)
        first, *others = [(s.ndim, s.shape[:axis], s.shape[axis + 1 :]) for s in inputs]
        if any(other != first for other in others):
            raise ShapeError(f"shapes {[s.shape for s in inputs]} differ off axis {axis}")
        if len(types := {spec.dtype.name for spec in inputs}) > 1:
            raise DTypeError(f"the inputs differ in type: {', '.join(sorted(types))}")
        length = sum(spec.shape[axis] for spec in inputs)
        return like(largest, resized(largest.shape, axis, length))

    def compute(self, *inputs: Array, out: Array) -> None:
        np.concatenate(inputs, self.axis, out=out)


class Tile(Composite):
    """x repeated a number of times along each axis."""

    repeats: Sequence[int] = ()

    def expand(self, apply: Apply, x: Any) -> Any:
        if len(repeats := as_tuple(self.repeats)) != x.ndim:
            raise ShapeError(f"repeats {repeats} do not fit shape {x.shape}")
        pairs = list(zip(repeats, x.shape, strict=True))
        spaced = apply(Reshape([n for size in x.shape for n in (1, size)]), x)
        repeated = apply(Expand([n for pair in pairs for n in pair]), spaced)
        return apply(Reshape([times * size for times, size in pairs]), repeated)


class DepthToSpace(Composite):
    """Spreads channels over squares of pixels. With `blocks_first`, a square's cell varies slowest
    among the channels; without, fastest, as in a pixel shuffle.
    """

    block: int = 1
    blocks_first: bool = True

    def expand(self, apply: Apply, x: Any) -> Any:
        (batch, channels, height, width), block = x.shape, self.block
        depth = channels // block**2
        split = (block, block, depth) if self.blocks_first else (depth, block, block)
        axes = (0, 3, 4, 1, 5, 2) if self.blocks_first else (0, 1, 4, 2, 5, 3)
        cells = apply(Transpose(axes), apply(Reshape((batch, *split, height, width)), x))
        return apply(Reshape((batch, depth, height * block, width * block)), cells)


class SpaceToDepth(Composite):
    """The inverse of `DepthToSpace`."""

    block: int = 1
    blocks_first: bool = True

    def expand(self, apply: Apply, x: Any) -> Any:
        (batch, channels, height, width), block = x.shape, self.block
        rows, columns = height // block, width // block
        cells = apply(Reshape((batch, channels, rows, block, columns, block)), x)
        axes = (0, 3, 5, 1, 2, 4) if self.blocks_first else (0, 1, 3, 5, 2, 4)
        shape = (batch, channels * block**2, rows, columns)
        return apply(Reshape(shape), apply(Transpose(axes), cells))
