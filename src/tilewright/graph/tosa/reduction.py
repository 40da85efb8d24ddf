"""Reductions, which TOSA takes one axis at a time."""

from __future__ import annotations

import math

import numpy as np

from tilewright.errors import UnsupportedError
from tilewright.graph.layers.base import resized
from tilewright.graph.layers.reduction import ReduceKernel
from tilewright.graph.tosa import mlir
from tilewright.graph.tosa.tensors import Tensor, cast, elementwise, inverse, where, widened
from tilewright.operations.elements import range_of
from tilewright.operations.reduction import EXTREMES, POSITIONS, as_axes
from tilewright.operations.specs import Shape


def lower_reduce(layer: ReduceKernel, x: Tensor) -> Tensor:
    kind, axes = layer.kind, as_axes("reduce", layer.axis, x.shape)
    if kind in POSITIONS:
        y = _position(widened(x), kind, axes)
    elif kind == "mean":
        y = averaged(x, axes) if x.dtype.kind == "f" else _integer_mean(x, axes)
    elif kind == "product" and x.dtype.kind != "f":
        raise UnsupportedError("TOSA has no product of integers along an axis")
    else:
        y = reduced(cast(x, np.float32) if x.dtype.kind == "f" else widened(x), kind, axes)
    sizes = enumerate(x.shape)
    return y.reshape([1 if i in axes else n for i, n in sizes if layer.keepdims or i not in axes])


def averaged(x: Tensor, axes: Shape) -> Tensor:
    count = math.prod(x.shape[axis] for axis in axes)
    return reduced(cast(x, np.float32), "sum", axes) * (1 / max(count, 1))


def _integer_mean(x: Tensor, axes: Shape) -> Tensor:
    """The mean, rounded toward zero. Quotients and remainders are summed apart, to fit 32 bits."""
    count = math.prod(x.shape[axis] for axis in axes)
    if count * min(count - 1, max(map(abs, range_of(x.dtype)))) >= 1 << 31:
        raise UnsupportedError(f"a mean of {count:,} {x.dtype} could overflow TOSA's 32 bits")

    def divided(dividend: Tensor) -> tuple[Tensor, Tensor]:
        quotient = elementwise("intdiv", dividend, count)
        return quotient, dividend - quotient * count

    quotients, remainders = (reduced(part, "sum", axes) for part in divided(widened(x)))
    carry, rest = divided(remainders)
    mean = quotients + carry
    if_positive, if_negative = where(rest < 0, mean - 1, mean), where(rest > 0, mean + 1, mean)
    return where(mean > 0, if_positive, where(mean < 0, if_negative, mean))


def reduced(x: Tensor, kind: str, axes: Shape) -> Tensor:
    """Reduce a tensor along some axes, which stay with size 1."""
    y, rules = x.transpose(x.order), {"nan_mode": mlir.nan_mode()} if kind in EXTREMES else {}
    for place in map(x.order.index, axes):
        shape = resized(y.shape, place, 1)
        y = y.apply(f"reduce_{kind}", shape, dtype=None, axis=f"{place} : i32", **rules)
    return y.transpose(inverse(x.order))


def _position(x: Tensor, kind: str, axes: Shape) -> Tensor:
    """The argmin or argmax along some axes, as a one-dimensional tensor."""
    if x.dtype.kind != "f":  # TOSA's argmax takes no 32-bit integers
        x = cast(elementwise("equal", x, reduced(x, kind.removeprefix("arg"), axes)), np.int8)
    elif kind == "argmin":
        x = -x
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    rows, columns = (math.prod(x.shape[axis] for axis in group) for group in (kept, axes))
    table = x.transpose((*kept, *axes)).reshape((rows, columns))
    return table.apply("argmax", (rows,), dtype=np.int32, axis="1 : i32", nan_mode=mlir.nan_mode())
