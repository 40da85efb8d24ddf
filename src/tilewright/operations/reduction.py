"""Reductions over any axes, their gradient, and the mean with the variance."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewright.errors import ArgumentError, DTypeError, ShapeError
from tilewright.operations.elements import FLOAT64, is_float, is_half
from tilewright.operations.intake import Array
from tilewright.operations.operation import Operation, each_out, result_spec
from tilewright.operations.parameters import choice, flag, integer, is_sequence, show
from tilewright.operations.post_ops import operands
from tilewright.operations.promotion import (
    Element,
    chosen_result,
    first_input,
    kept_result,
    safer_result,
    usual_result,
)
from tilewright.operations.quantization import WHOLE, Quantize
from tilewright.operations.specs import Shape, TensorSpec, as_shape

Axes: TypeAlias = int | Sequence[int] | None

SUMS = ("sum", "mean")
EXTREMES = ("min", "max")
POSITIONS = ("argmin", "argmax")


class Statistics(NamedTuple):
    mean: Array
    variance: Array


class Reduction(Operation):
    """The base of the operations that reduce some axes of x."""

    x_shape: Shape
    axes: Shape  # the reduced axes, in ascending order

    @property
    def count(self) -> int:
        """The number of elements that are reduced into each element of the result."""
        return math.prod(self.x_shape[axis] for axis in self.axes)

    @property
    def kept(self) -> Shape:
        """The axes of x that are not reduced."""
        return tuple(axis for axis in range(len(self.x_shape)) if axis not in self.axes)

    def _along(self, name: str, spec: TensorSpec) -> Shape:
        """An array's strides along `x_shape`. A result of lower rank has only the kept axes."""
        rank = len(self.x_shape)
        is_broadcast = spec.ndim == rank or name in operands(self.post_ops)
        axes = range(rank - spec.ndim, rank) if is_broadcast else self.kept
        strides = dict(zip(axes, spec.steps, strict=False))
        return tuple(strides.get(axis, 0) for axis in range(rank))

    def _reduced_shape(self, keepdims: bool) -> Shape:
        if keepdims:
            return tuple(1 if axis in self.axes else n for axis, n in enumerate(self.x_shape))
        return tuple(self.x_shape[axis] for axis in self.kept)

    def _reduced_spec(
        self, x: TensorSpec, keepdims: bool, element: Element, out: Any
    ) -> TensorSpec:
        shape, kept = self._reduced_shape(keepdims), self.kept
        order = x.order if keepdims else [kept.index(axis) for axis in x.order if axis in kept]
        like = TensorSpec(shape, element.dtype, "any" if x.strides is None else order)
        return result_spec(self.name, shape, element, like, out)

    def _require_elements(self, kind: str) -> None:
        if kind not in SUMS and not self.count:
            raise ShapeError(
                f"{self.name}: x has shape {self.x_shape}, so there is no element "
                f"to take the {kind} of along axes {self.axes}"
            )


class Reduce(Reduction):
    """The sum, the mean, an extreme or the position of the first extreme along some axes."""

    name = "reduce"
    _arrays = ("x",)

    def __init__(
        self,
        x: Any,
        kind: str,
        axis: Axes = None,
        *,
        keepdims: bool = False,
        quantize: Quantize = None,
        rounding: str | None = None,
        out: Any = None,
    ) -> None:
        self.kind = kind = choice(f"{self.name}: kind", kind, (*SUMS, *EXTREMES, *POSITIONS))
        x, self.compute_type = first_input(f"{self.name}: x", x)
        self.x_shape, self.axes = x.shape, as_axes(self.name, axis, x.shape)
        self.keepdims = flag(f"{self.name}: keepdims", keepdims)
        self._require_elements(kind)
        (out,) = each_out(self.name, out, 1)
        if kind in POSITIONS:
            if quantize is not None:
                raise DTypeError(f"{self.name}: {kind} gives positions, which cannot be quantised")
            element = usual = Element(np.dtype(np.int64))
            self._exact = ("y",)
        else:
            usual = (usual_result if kind in SUMS else kept_result)(x, self.compute_type)
            if kind == "sum" and not (is_float(x.dtype) or x.quantization):
                usual = safer_result(self.name, FLOAT64, usual, out)  # float32 counts only to 2**24
            element = chosen_result(self.name, usual, quantize, out)
            if usual.dtype == FLOAT64 and element.quantization in (None, WHOLE):
                self.compute_type = FLOAT64
        if kind not in SUMS and element == usual and not (element.quantization or is_half(x.dtype)):
            self._exact = ("x", "y")
        y = self._reduced_spec(x, self.keepdims, element, out)
        self._define(
            {"y": y},
            x=x,
            kind=kind,
            axis=self.axes,
            keepdims=self.keepdims,
            rounding=rounding,
        )


class ReduceBackward(Reduction):
    """The gradient of `Reduce` for x. For a sum or a mean, a tuple for x is just its shape."""

    name = "reduce_backward"
    _arrays = ("dy", "x")
    _shapes = ("x",)

    def __init__(self, dy: Any, x: Any, kind: str, axis: Axes = None, *, out: Any = None) -> None:
        self.kind = kind = choice(f"{self.name}: kind", kind, (*SUMS, *EXTREMES))
        dy, self.compute_type = first_input(f"{self.name}: dy", dy)
        if not isinstance(x, tuple):
            x = like = first_input(f"{self.name}: x", x)[0]
            self._exact = () if is_half(x.dtype) else ("x",)
        elif kind in SUMS:
            x = as_shape(f"{self.name}: the shape of x", x)
            like = TensorSpec(x)
        else:
            raise ArgumentError(
                f"{self.name}: the gradient of {kind} needs the array x, not a shape: {show(x)}"
            )
        self.x_shape, self.axes = like.shape, as_axes(self.name, axis, like.shape)
        self._require_elements(kind)
        dropped, with_ones = self._reduced_shape(False), self._reduced_shape(True)
        if dy.shape not in (dropped, with_ones):
            raise ShapeError(
                f"{self.name}: dy has shape {dy.shape}, but reducing {like.shape} "
                f"along axes {self.axes} gives {dropped} or {with_ones}"
            )
        element = usual_result(dy, self.compute_type)
        dx = result_spec(self.name, like.shape, element, like, *each_out(self.name, out, 1))
        self._define({"dx": dx}, dy=dy, x=x, kind=kind, axis=self.axes)


class Moments(Reduction):
    """The mean, and the sum of squared distances from it divided by count - ddof."""

    name = "moments"
    _arrays = ("x",)
    _named_results = Statistics

    def __init__(
        self, x: Any, axis: Axes = None, *, keepdims: bool = False, ddof: int = 0, out: Any = None
    ) -> None:
        x, self.compute_type = first_input(f"{self.name}: x", x)
        self.x_shape, self.axes = x.shape, as_axes(self.name, axis, x.shape)
        self.keepdims = flag(f"{self.name}: keepdims", keepdims)
        self.ddof = integer(f"{self.name}: ddof", ddof, least=0)
        usual, outputs = usual_result(x, self.compute_type), {}
        for name, given in zip(Statistics._fields, each_out(self.name, out, 2), strict=True):
            # A variance soon overflows a 16-bit float.
            element = safer_result(self.name, self.compute_type, usual, given)
            outputs[name] = self._reduced_spec(x, self.keepdims, element, given)
        self._define(outputs, x=x, axis=self.axes, keepdims=self.keepdims, ddof=self.ddof)


def as_axis(name: str, axis: Any, shape: Shape) -> int:
    """An axis of x, counted from the start. `name` is the operation's."""
    number = integer(f"{name}: axis", axis)
    if not -len(shape) <= number < len(shape):
        raise ShapeError(f"{name}: there is no axis {number} in x, which has shape {shape}")
    return number % len(shape)


def as_axes(name: str, axis: Any, shape: Shape) -> Shape:
    """Distinct axes in ascending order, from one, several, or None for all."""
    if axis is None:
        return tuple(range(len(shape)))
    given = list(islice(axis, len(shape) + 1)) if is_sequence(axis) else [axis]
    axes = {as_axis(name, entry, shape) for entry in given}
    if len(axes) != len(given):
        raise ArgumentError(f"{name}: axis {show(axis)} names an axis of shape {shape} twice")
    return tuple(sorted(axes))
