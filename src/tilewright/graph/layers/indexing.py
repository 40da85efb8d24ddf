"""Layers that pick elements by index, and those that make shapes and indices."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilewright.errors import ArgumentError, ShapeError
from tilewright.graph.layers.base import Glue, as_axis, as_scalar, like, resized
from tilewright.graph.layers.checks import require_integers
from tilewright.operations.elements import as_dtype, is_float, is_half
from tilewright.operations.intake import Array
from tilewright.operations.parameters import choice
from tilewright.operations.specs import Shape, TensorSpec
from tilewright.symbolic.arrays import row

COMBINATIONS: Mapping[str, np.ufunc | None] = {
    "none": None,
    "add": np.add,
    "mul": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}


class ShapeOf(Glue):
    """x.shape[start:end]"""

    ignores_values_of = (0,)

    start: int = 0
    end: int | None = None

    def result(self, x: TensorSpec) -> TensorSpec:
        return TensorSpec((len(x.shape[self.start : self.end]),), np.int64)

    def compute(self, x: Array, out: Array) -> None:
        out[...] = x.shape[self.start : self.end]


class Numbers(Glue, is_saved=False):
    """A small tensor that follows from the sizes of a run, such as a shape."""

    elements: tuple[Any, ...]
    shape: Shape
    dtype: str

    @property
    def array(self) -> Array:
        """Its elements. If any is symbolic, they have the type object."""
        return row(self.elements, as_dtype("a type", self.dtype)).reshape(self.shape)

    def result(self) -> TensorSpec:
        return TensorSpec(self.shape, self.dtype)

    def compute(self, out: Array) -> None:
        out.flat[:] = self.elements


class Range(Glue):
    """Numbers from `start` up to `limit`, in the type of its input."""

    ignores_values_of = (0,)

    start: float = 0
    limit: float = 0
    delta: float = 1

    def result(self, model: TensorSpec) -> TensorSpec:
        start, limit, delta = (as_scalar(name, value) for name, value in vars(self).items())
        if not delta:
            raise ArgumentError(f"steps of 0 never lead from {start} to {limit}")
        span = limit - start
        count = math.ceil(span / delta) if is_float(model.dtype) else -math.floor(-span // delta)
        return TensorSpec((max(0, count),), model.dtype)

    def compute(self, model: Array, out: Array) -> None:
        out[...] = np.arange(len(out)) * as_scalar("delta", self.delta) + self.start


class Gather(Glue):
    """`numpy.take` of x and indices."""

    axis: int = 0

    def result(self, x: TensorSpec, indices: TensorSpec) -> TensorSpec:
        axis = as_axis(self.axis, x.ndim)
        require_integers("indices", indices)
        return like(x, resized(x.shape, axis, *indices.shape))

    def compute(self, x: Array, indices: Array, out: Array) -> None:
        axis = self.axis % x.ndim
        if indices.size and not -x.shape[axis] <= indices.min() <= indices.max() < x.shape[axis]:
            raise ShapeError(
                f"indices from {indices.min()} to {indices.max()} do not fit "
                f"axis {axis} of shape {x.shape}"
            )
        if indices.ndim == 1:
            order = sorted(range(x.ndim), key=lambda other: -x.strides[other])
            x, out, axis = x.transpose(order), out.transpose(order), order.index(axis)
        if x.flags.c_contiguous:
            np.take(x, indices, axis, out, mode="wrap")
        else:  # `take` would copy all of it
            out[...] = x[(slice(None),) * axis + (indices,)]


class GatherElements(Glue):
    """`numpy.take_along_axis` of x and indices, which may be smaller than x along any axis."""

    axis: int = 0

    def result(self, x: TensorSpec, indices: TensorSpec) -> TensorSpec:
        as_axis(self.axis, x.ndim)
        require_integers("indices", indices)
        return TensorSpec(indices.shape, x.dtype)

    def compute(self, x: Array, indices: Array, out: Array) -> None:
        out[...] = x[_along(indices, self.axis)]


class GatherND(Glue):
    """The slices of x at the coordinates along the last axis of the indices."""

    batch_axes: int = 0

    def result(self, x: TensorSpec, indices: TensorSpec) -> TensorSpec:
        require_integers("indices", indices)
        slice_shape = x.shape[self.batch_axes + indices.shape[-1] :]
        return TensorSpec((*indices.shape[:-1], *slice_shape), x.dtype)

    def compute(self, x: Array, indices: Array, out: Array) -> None:
        batch = np.indices(indices.shape[:-1], sparse=True)[: self.batch_axes]
        out[...] = x[*batch, *np.moveaxis(indices, -1, 0)]


class Scatter(Glue):
    """x with updates at the places that `GatherElements` reads or, with no axis, `GatherND`."""

    axis: int | None = None
    combine: str = "none"

    def result(self, x: TensorSpec, indices: TensorSpec, updates: TensorSpec) -> TensorSpec:
        choice("combine", self.combine, COMBINATIONS)
        require_integers("indices", indices)
        return like(x, x.shape)

    def compute(self, x: Array, indices: Array, updates: Array, out: Array) -> None:
        out[...] = x
        if self.axis is None:
            places = tuple(np.moveaxis(indices, -1, 0))
        else:
            places = _along(indices, self.axis)
        if (function := COMBINATIONS[self.combine]) is None:
            out[places] = updates
        elif is_half(out.dtype):  # many updates may meet in one place
            totals = out.astype(np.float32)
            function.at(totals, places, updates.astype(np.float32))
            out[...] = totals
        else:
            function.at(out, places, updates)


class Triangle(Glue):
    """`numpy.triu` or `numpy.tril`."""

    diagonal: int = 0
    upper: bool = True

    def result(self, x: TensorSpec) -> TensorSpec:
        if x.ndim < 2:
            raise ShapeError(f"shape {x.shape} is not that of matrices")
        return like(x, x.shape)

    def compute(self, x: Array, out: Array) -> None:
        out[...] = (np.triu if self.upper else np.tril)(x, as_scalar("diagonal", self.diagonal))


def _along(indices: Array, axis: int) -> tuple[Array, ...]:
    places: list[Array] = list(np.indices(indices.shape, sparse=True))
    places[axis] = indices
    return tuple(places)
