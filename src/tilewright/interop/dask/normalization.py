"""Batch normalization and its gradient: one pass for the sums, and one that applies them."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import product
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.interop.dask.boxes import Grid
from tilewright.interop.dask.calls import Tensors, as_type, block_for, call, finest_grid
from tilewright.interop.dask.reduction import mean_and_squares
from tilewright.interop.dask.tasks import Block, Result, map_boxes
from tilewright.interop.dask.trees import per_block, total
from tilewright.operations.intake import Array
from tilewright.operations.normalization import Normalization

_VECTORS = ("scale", "shift", "mean", "variance", "dscale", "dshift")


def forward(operation: Normalization, tensors: Tensors) -> list[Any]:
    if operation.training:
        mean, squares = (
            r.squeeze(operation.axes) for r in mean_and_squares(tensors["x"], operation.axes)
        )
        tensors = {**tensors, "mean": mean, "variance": squares / operation.count}
    dtype = operation.outputs["used_mean"].dtype
    used = [tw.elementwise(tensors[name], dtype=dtype) for name in ("mean", "variance")]
    return [_apply(operation, _normalize, tensors), *used]


def backward(operation: Normalization, tensors: Tensors) -> list[Any]:
    grid = finest_grid(tensors.values(), operation.x_shape)
    result = Result(per_block(grid, operation.axes), operation.outputs["dscale"].dtype)
    blocks, function = _blocks(operation, grid), partial(_sums, operation)
    dscale, dshift = (
        tw.elementwise(total(shares, operation.axes).squeeze(operation.axes), dtype=result.dtype)
        for shares in map_boxes(f"{operation.name}_sums", function, tensors, blocks, [result] * 2)
    )
    if operation.training:
        tensors = {**tensors, "dscale": dscale, "dshift": dshift}
    return [_apply(operation, _gradient, tensors), dscale, dshift]


def _apply(operation: Normalization, function: Any, tensors: Tensors) -> Any:
    grid = finest_grid(tensors.values(), operation.x_shape)
    result = Result(grid, next(iter(operation.outputs.values())).dtype)
    blocks = _blocks(operation, grid)
    return map_boxes(operation.name, partial(function, operation), tensors, blocks, [result])[0]


def _blocks(operation: Normalization, grid: Grid) -> Iterator[Block]:
    for box in product(*grid):
        vectors = dict.fromkeys(_VECTORS, (box[operation.axis],))
        yield block_for(operation, box, {"x": box, "dy": box, **vectors})


def _normalize(operation: Normalization, arrays: Tensors, **changes: Any) -> list[Array]:
    return call(operation, arrays, **changes)[:1]


def _sums(operation: Normalization, arrays: Tensors) -> list[Array]:
    _, *sums = call(operation, arrays, training=False)
    return [np.expand_dims(vector, operation.axes) for vector in sums]


def _gradient(operation: Normalization, arrays: Tensors) -> list[Array]:
    """One block of dx. The batch's statistics add a term linear in x, itself a batch norm."""
    if not operation.training:
        return call(operation, arrays)[:1]
    dy = as_type(arrays["dy"], operation.compute_type)
    direct, *_ = call(operation, arrays, dy=dy, training=False)
    statistics = {name: arrays[name] for name in ("mean", "variance")}
    variance, scale = (
        tw.elementwise(vector, dtype=np.float64)
        for vector in (arrays["variance"], arrays.get("scale", 1.0))
    )
    with np.errstate(all="ignore"):
        factor = -scale / np.sqrt(variance + operation.epsilon) / operation.count
        line = {"scale": factor * arrays["dscale"], "shift": factor * arrays["dshift"]}
    dx = tw.batch_norm(
        tw.elementwise(arrays["x"], dtype=direct.dtype),
        **statistics,
        **line,
        epsilon=operation.epsilon,
        axis=operation.axis,
        post_ops=tw.post.add(direct),
    ).y
    return [as_type(dx, operation.outputs["dx"].dtype)]
