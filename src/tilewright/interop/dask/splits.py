"""Along which axes each operation that runs `blockwise` may be cut."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tilewright.interop.dask.blockwise import Split
from tilewright.interop.dask.boxes import Box, replaced
from tilewright.interop.dask.calls import Tensors
from tilewright.operations.attention import DotProductAttention
from tilewright.operations.matmul import Matmul
from tilewright.operations.operation import Operation
from tilewright.operations.reduction import Reduction
from tilewright.operations.resize import Resizing
from tilewright.operations.sample_norms import PER_CHANNEL, STATISTICS, SampleNorm


def elementwise(operation: Operation) -> Split:
    return Split(operation.inputs["x"].shape)


def matmul(operation: Matmul) -> Split:
    """The work's axes are the depth, which stays whole, and then those of the result."""
    sizes, (a, b) = operation.sizes, (operation.inputs[name].ndim for name in "ab")
    units = (1, *operation.outputs["y"].shape)
    batch, rows = 1 + len(sizes.batch), 1 + len(sizes.batch) + len(sizes.rows)
    axes = {
        "a": (*range(rows + 1 - a, rows), 0),
        "b": (*range(batch + 2 - b, batch), 0, *range(rows, len(units))),
    }
    return Split(units, axes)


def softmax(operation: Reduction) -> Split:
    return Split(operation._reduced_shape(keepdims=True))


def layer_norm(operation: SampleNorm) -> Split:
    kept, specs = operation.kept, operation._specs
    axes = {name: kept for name in STATISTICS if name in specs and specs[name].ndim == len(kept)}
    axes |= dict.fromkeys(PER_CHANNEL, operation.axes)
    return Split(operation._reduced_shape(keepdims=True), axes)


def group_norm(operation: SampleNorm) -> Split:
    """Along the channels, a unit is a group."""
    axis, within = operation.channel_axes
    units = operation._reduced_shape(keepdims=True)
    axes = dict.fromkeys(STATISTICS, operation.kept) | dict.fromkeys(PER_CHANNEL, (axis,))
    return Split(units[:within] + units[within + 1 :], axes, _own_groups)


def _own_groups(operation: SampleNorm, box: Box, arrays: Tensors) -> dict[str, Any]:
    return {"groups": len(box[operation.channel_axes[0]])}


def attention(operation: DotProductAttention) -> Split:
    """The work's axes are those of the scores. If k has several heads, each is a unit."""
    sizes, specs = operation.sizes, operation._specs
    units = (*sizes.rows, 1)
    if (shared := math.prod(specs["k"].shape[-3:-2])) > 1:
        units = replaced(units, len(units) - 3, shared)
    keys = len(units) - 1
    axes = {
        name: (*range(len(units) - specs[name].ndim, keys - 1), keys, keys)
        for name in specs.keys() & {"k", "v", "dk", "dv"}
    }
    return Split(units, axes | {"log_sum": tuple(range(keys))}, _own_diagonal)


def _own_diagonal(operation: DotProductAttention, box: Box, arrays: Tensors) -> dict[str, Any]:
    """`causal` counts from a call's first query, so a later block says the same by a mask."""
    queries, keys, mask = box[-2], operation.sizes.keys, arrays.get("mask")
    if not (operation.causal and queries.start):
        return {}
    diagonals = np.arange(1 - queries.stop, keys - queries.start) <= 0
    is_seen = sliding_window_view(diagonals, keys)[::-1]
    if mask is not None:
        is_seen = np.where(is_seen, mask, mask.dtype.type(mask.dtype != bool and -np.inf))
    return {"causal": False, "mask": is_seen}


def resize(operation: Resizing) -> Split:
    resized = {axis.number for axis in operation.geometry.axes}
    units = tuple(1 if i in resized else n for i, n in enumerate(operation.geometry.x_shape))
    return Split(units, changes=_own_x_shape if "dx" in operation.outputs else None)


def _own_x_shape(operation: Resizing, box: Box, arrays: Tensors) -> dict[str, Any]:
    sizes = {axis.number: axis.size for axis in operation.geometry.axes}
    return {"x_shape": tuple(sizes.get(axis, len(units)) for axis, units in enumerate(box))}
