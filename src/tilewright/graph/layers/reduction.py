"""Reductions, running sums and softmax."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.graph.layers.arithmetic import (
    SUBTRACT,
    Activation,
    Arithmetic,
    Clip,
    chain,
    typed_like,
    widening_halves,
)
from tilewright.graph.layers.base import (
    Apply,
    Composite,
    Glue,
    Kernel,
    as_axes,
    as_axis,
    as_scalar,
    like,
)
from tilewright.graph.layers.indexing import Numbers
from tilewright.graph.layers.views import Slice
from tilewright.operations import reduction, softmax
from tilewright.operations.elements import FLOAT64, is_float, range_of
from tilewright.operations.intake import Array
from tilewright.operations.operation import Operation
from tilewright.operations.parameters import choice
from tilewright.operations.specs import Shape, TensorSpec

# The post-op for each element before a sum, and the post-op for the sum afterwards.
_AROUND_A_SUM: Mapping[str, tuple[str | None, str | None]] = {
    "l1": ("abs", None),
    "l2": ("square", "sqrt"),
    "sum_square": ("square", None),
    "log_sum": (None, "log"),
}
_PLAIN = (*reduction.SUMS, *reduction.EXTREMES, *reduction.POSITIONS, "product")
_KINDS = (*_PLAIN, *_AROUND_A_SUM, "log_sum_exp", "last_argmin", "last_argmax")


class Reduce(Composite):
    """The kinds of `tw.reduce`, and "product", "l1", "l2", "sum_square", "log_sum", "log_sum_exp",
    "last_argmin" and "last_argmax". The extreme of nothing is the type's opposite extreme.
    """

    kind: str = "sum"
    axis: int | Sequence[int] | None = None
    keepdims: bool = False
    empty_axis_means_all: bool = False

    def expand(self, apply: Apply, x: Any) -> Any:
        kind = choice("kind", self.kind, _KINDS)
        is_all = self.axis is None or (self.axis == () and self.empty_axis_means_all)
        axes = tuple(range(x.ndim)) if is_all else as_axes(self.axis, x.ndim)
        if kind in _PLAIN:
            return self._plain(apply, x, kind, axes)
        if kind == "log_sum_exp":
            return typed_like(apply, self._log_sum_exp(apply, x, axes), x)
        if kind not in _AROUND_A_SUM:
            (axis,) = axes
            backwards = apply(Slice((-1,), (-x.shape[axis] - 1,), axes, (-1,)), x)
            position = self._plain(apply, backwards, kind.removeprefix("last_"), axes)
            last = apply(Numbers((x.shape[axis] - 1,), (), "int64"))
            return apply(Arithmetic("subtract"), last, position)
        return typed_like(apply, self._around_a_sum(apply, x, axes), x)

    @widening_halves
    def _around_a_sum(self, apply: Apply, x: Any, axes: Shape) -> Any:
        before, after = _AROUND_A_SUM[self.kind]
        if after and not is_float(x.dtype):  # the sum may be past the type, though its root is not
            x = apply(chain(), x)
        total = self._plain(apply, apply(Activation(before), x) if before else x, "sum", axes)
        return apply(Activation(after), total) if after else total

    def _plain(self, apply: Apply, x: Any, kind: str, axes: Shape) -> Any:
        must_stay_exact = kind in reduction.SUMS and not is_float(x.dtype)
        is_of_nothing = kind in reduction.EXTREMES and not math.prod(x.shape[a] for a in axes)
        if kind == "product" or must_stay_exact or is_of_nothing:
            return apply(_NumPyReduce(kind, axes, self.keepdims), x)
        y = apply(ReduceKernel(kind, axes, self.keepdims), x)
        return y if kind in reduction.POSITIONS else typed_like(apply, y, x)

    @widening_halves
    def _log_sum_exp(self, apply: Apply, x: Any, axes: Shape) -> Any:
        x = x if is_float(x.dtype) else apply(chain(), x)
        largest = float(np.finfo(x.dtype).max)  # so that infinity is not taken from itself
        shift = apply(Clip(-largest, largest), apply(Reduce("max", axes, True), x))
        total = self._plain(apply, apply(chain(SUBTRACT, "exp"), x, shift), "sum", axes)
        return apply(chain("log", "add"), total, self._plain(apply, shift, "max", axes))


class ReduceKernel(Kernel):
    """One reduction of a kind that `tw.reduce` has."""

    kind: str = "sum"
    axis: Shape = ()
    keepdims: bool = False

    def operation(self, *inputs: Any, out: Any = None) -> Operation:
        (x,) = inputs
        return reduction.Reduce(x, self.kind, self.axis, keepdims=self.keepdims, out=out)


class _NumPyReduce(Glue):
    """The reductions that kernels lack: products, exact integer sums, and extremes of nothing."""

    kind: str
    axis: Shape
    keepdims: bool

    def result(self, x: TensorSpec) -> TensorSpec:
        y = reduction.Reduce(x, "sum", self.axis, keepdims=self.keepdims).outputs["y"]
        return TensorSpec(y.shape, x.dtype)

    def compute(self, x: Array, out: Array) -> None:
        if self.kind in reduction.EXTREMES:
            out[...] = range_of(x.dtype)[self.kind == "min"]
        elif self.kind == "mean":
            out[...] = self._integer_mean(x)
        else:
            function = np.sum if self.kind == "sum" else np.prod
            out[...] = function(x, self.axis, _accumulator(x), keepdims=self.keepdims)

    def _integer_mean(self, x: Array) -> Any:
        """The mean, toward zero. Quotients and remainders are summed apart, so none overflows."""
        count = math.prod(x.shape[axis] for axis in self.axis)
        parts = np.divmod(x, count, dtype=np.uint64 if x.dtype.kind == "u" else np.int64)
        quotients, remainders = (np.sum(part, self.axis, keepdims=self.keepdims) for part in parts)
        floor = quotients + remainders // count
        return floor + ((floor < 0) & (remainders % count != 0))


class RunningSum(Glue):
    """The sum of each element and those before it along an axis, or their `product`.

    `exclusive` leaves the element itself out.
    """

    axis: int = 0
    exclusive: bool = False
    reverse: bool = False
    product: bool = False

    def result(self, x: TensorSpec) -> TensorSpec:
        as_axis(as_scalar("axis", self.axis), x.ndim)
        return like(x, x.shape)

    def compute(self, x: Array, out: Array) -> None:
        axis, step = as_scalar("axis", self.axis), -1 if self.reverse else 1
        x, out = (np.moveaxis(array, axis, 0)[::step] for array in (x, out))
        if self.exclusive:
            out[:1] = self.product
            x, out = x[:-1], out[1:]
        out[...] = (np.cumprod if self.product else np.cumsum)(x, 0, _accumulator(x))


class Softmax(Kernel):
    """exp(x) over its sum along `axis`, or the `log` of that. `trailing` adds all later axes."""

    axis: int = -1
    log: bool = False
    trailing: bool = False

    def axes(self, rank: int) -> Shape:
        axis = as_axis(self.axis, rank)
        return tuple(range(axis, rank if self.trailing else axis + 1))

    def operation(self, *inputs: Any, out: Any = None) -> Operation:
        (x,) = inputs
        return softmax.Softmax(x, self.axes(x.ndim), log=bool(self.log), out=out)


def _accumulator(x: Array) -> np.dtype[Any]:
    """The type for taking elements one at a time, where a narrow total would stall or overflow."""
    return FLOAT64 if is_float(x.dtype) else x.dtype
