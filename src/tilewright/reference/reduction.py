"""Reductions, their gradient, and moments."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from tilewright.operations.intake import Array
from tilewright.operations.reduction import SUMS, Moments, Reduce, ReduceBackward, Reduction


def forward(operation: Reduce, inputs: Mapping[str, Array]) -> list[Array]:
    rows = _rows(operation, inputs["x"])
    if operation.kind == "mean":
        y = rows.sum(-1) / operation.count
    else:
        y = getattr(np, operation.kind)(rows, axis=-1)
    return [np.reshape(y, operation.outputs["y"].shape)]


def backward(operation: ReduceBackward, inputs: Mapping[str, Array]) -> list[Array]:
    shape = operation._reduced_shape(keepdims=True)
    dy = inputs["dy"].reshape(shape)
    if operation.kind in SUMS:
        share = dy / operation.count if operation.kind == "mean" else dy
        return [np.broadcast_to(share, operation.x_shape)]
    first = getattr(np, f"arg{operation.kind}")(_rows(operation, inputs["x"]), axis=-1)
    sizes = [n if axis in operation.axes else 1 for axis, n in enumerate(operation.x_shape)]
    positions = np.arange(operation.count).reshape(sizes)
    return [np.where(positions == np.reshape(first, shape), dy, 0)]


def moments(operation: Moments, inputs: Mapping[str, Array]) -> list[Array]:
    results = mean_and_variance(operation, inputs["x"], operation.ddof)
    return [np.reshape(result, operation.outputs["mean"].shape) for result in results]


def mean_and_variance(operation: Reduction, x: Array, ddof: int = 0) -> tuple[Array, Array]:
    rows = _rows(operation, x)
    mean = rows.sum(-1, keepdims=True) / operation.count
    return mean[..., 0], np.square(rows - mean).sum(-1) / max(operation.count - ddof, 0)


def _rows(operation: Reduction, x: Array) -> Array:
    """x with its kept axes first, then all the reduced ones merged into one."""
    kept = operation._reduced_shape(keepdims=False)
    return x.transpose(operation.kept + operation.axes).reshape(*kept, operation.count)
