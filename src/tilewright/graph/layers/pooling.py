"""Pooling layers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from tilewright.errors import ShapeError
from tilewright.graph.layers.arithmetic import chain, step, widening_halves
from tilewright.graph.layers.base import Apply, Composite, Fusable, Glue, as_tuple, like
from tilewright.graph.layers.convolution import SAME_LOWER
from tilewright.operations import pooling
from tilewright.operations.intake import Array
from tilewright.operations.parameters import per_axis
from tilewright.operations.pooling.conventions import CONVENTIONS, Convention
from tilewright.operations.specs import TensorSpec
from tilewright.operations.windows import Padding, PerAxis, extent


class Pool(Fusable):
    """`tw.pool`. `padding` may also be "same_lower"."""

    kind: str = "max"
    size: PerAxis | None = None
    stride: PerAxis | None = None
    padding: Padding = 0
    dilation: PerAxis = 1
    ceil: bool = False
    output_size: PerAxis | None = None
    convention: str | None = None
    divisor: str | None = None
    l2: str | None = None
    drop_last: str | None = None
    nan: str | None = None
    empty: float | str | None = None
    return_indices: bool = False
    layout: str = "channels_first"
    padding_mode: str = "ignore"

    def asked_divisor(self) -> str:
        """The divisor that the keywords ask for, whether or not the kind has a use for one."""
        return self.divisor or CONVENTIONS.get(self.convention or "", Convention()).divisor

    def operation_with(self, x: Any, **options: Any) -> pooling.Pool:
        arguments = {field.name: getattr(self, field.name) for field in fields(self)} | options
        if self.padding == SAME_LOWER:
            arguments["padding"] = "same"
            axes = pooling.Pool(x, **arguments).geometry.axes
            arguments["padding"] = [(axis.after, axis.before) for axis in axes]
        return pooling.Pool(x, **arguments)


class LpPool(Composite):
    """The p-norm of each window, or of the whole plane."""

    p: float = 2
    size: PerAxis | None = None
    stride: PerAxis | None = None
    padding: Padding = 0
    dilation: PerAxis = 1
    ceil: bool = False

    @widening_halves
    def expand(self, apply: Apply, x: Any) -> Any:
        window = (self.size, self.stride, self.padding, self.dilation, self.ceil)
        if self.p == 2:
            return apply(Pool("l2", *window), x)
        taps = x.shape[2:] if self.size is None else per_axis("size", self.size, x.ndim - 2, 1)
        powers = apply(chain("abs", step("power", self.p)), x)
        means = apply(Pool("average", *window, divisor="kernel"), powers)
        return apply(chain(step("power", 1 / self.p, math.prod(taps))), means)


class FlatIndices(Glue):
    """Pooling's indices, which count within a plane of x, counted through the whole of x."""

    ignores_values_of = (1,)

    column_major: bool = False  # within a plane

    def result(self, indices: TensorSpec, x: TensorSpec) -> TensorSpec:
        return like(indices, indices.shape)

    def compute(self, indices: Array, x: Array, out: Array) -> None:
        plane = x.shape[2:]
        if self.column_major:
            indices = np.arange(math.prod(plane)).reshape(plane, order="F").ravel()[indices]
        starts = np.arange(math.prod(x.shape[:2])) * math.prod(plane)
        np.add(indices, starts.reshape(x.shape[:2] + (1,) * len(plane)), out=out)


class MaxUnpool(Glue):
    """Zeros, with each value of x at its flat index. The result may be given a `shape`."""

    size: PerAxis = 1
    stride: PerAxis = 1
    padding: Sequence[Sequence[int]] = ()
    shape: Sequence[int] | None = None

    def result(self, x: TensorSpec, indices: TensorSpec) -> TensorSpec:
        if indices.shape != x.shape:
            raise ShapeError(f"the indices have shape {indices.shape}, but x has {x.shape}")
        if self.shape is not None:
            return TensorSpec(as_tuple(self.shape), x.dtype)
        rank = x.ndim - 2
        taps = per_axis("size", self.size, rank, 1)
        strides = per_axis("stride", self.stride, rank, 1)
        columns = zip(x.shape[2:], taps, strides, self.padding or [()] * rank, strict=True)
        sizes = (extent(n, stride, k) - sum(pads) for n, k, stride, pads in columns)
        return TensorSpec((*x.shape[:2], *sizes), x.dtype)

    def compute(self, x: Array, indices: Array, out: Array) -> None:
        out[...] = 0
        np.put(out, indices, x)
