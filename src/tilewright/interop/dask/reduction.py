"""Reductions: each block is reduced by a kernel, and Dask merges their results in a tree."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import Any

import dask.array as da
import numpy as np
from dask.array.core import normalize_chunks

import tilewright as tw
from tilewright.interop.dask.boxes import (
    Box,
    Kept,
    broadcast_box,
    grid_of,
    moved_positions,
    shape_of,
)
from tilewright.interop.dask.calls import Tensors, call, finished, map_calls, widened
from tilewright.interop.dask.tasks import Block, Result, map_boxes
from tilewright.interop.dask.trees import extreme, merged, per_block, total
from tilewright.operations.elements import FLOAT64, DType, is_float
from tilewright.operations.intake import Array
from tilewright.operations.quantization import Quantized, bare
from tilewright.operations.reduction import EXTREMES, SUMS, Moments, Reduce, ReduceBackward
from tilewright.operations.specs import Shape

_POSITION = np.dtype(np.int64)
_NOWHERE = np.iinfo(_POSITION).max


def forward(operation: Reduce, tensors: Tensors) -> list[Any]:
    x, kind, axes = tensors["x"], operation.kind, operation.axes
    if kind in SUMS:
        is_counted = not (is_float(x.dtype) or isinstance(x, Quantized))
        (sums,) = _by_block(x, axes, _sum, [FLOAT64 if is_counted else operation.compute_type])
        sums = total(sums, axes) / (operation.count if kind == "mean" else 1)
        return [finished(operation, _squeezed(operation, sums), tensors)]
    if isinstance(x, Quantized) and x.axis is not None:
        x = tw.elementwise(x)  # with one scale, the integers are in the order of their numbers
    if kind not in EXTREMES:
        return [_squeezed(operation, _first_extremes(bare(x), kind.removeprefix("arg"), axes))]
    (extremes,) = _by_block(bare(x), axes, partial(_extreme, kind), [x.dtype])
    best = _squeezed(operation, extreme(extremes, kind, axes))
    if operation.outputs["y"].dtype == x.dtype and not operation._converted:
        return [best]
    best = Quantized._of(best, x._quantization) if isinstance(x, Quantized) else best
    return [finished(operation, best, tensors)]


def backward(operation: ReduceBackward, tensors: Tensors) -> list[Any]:
    axes, shape = operation.axes, operation._reduced_shape(keepdims=True)
    dy = tw.elementwise(tensors["dy"], dtype=FLOAT64)
    dy = dy / operation.count if operation.kind == "mean" else dy
    dy = finished(operation, dy, tensors)
    arrays = {"dy": dy if dy.shape == shape else da.expand_dims(dy, axes)}
    if "x" in tensors and bare(tensors["x"]).npartitions >= dy.npartitions:
        grid = grid_of(bare(tensors["x"]).chunks)
    else:
        wishes = tuple("auto" if i in axes else c for i, c in enumerate(arrays["dy"].chunks))
        grid = grid_of(normalize_chunks(wishes, operation.x_shape, dtype=dy.dtype))
    if operation.kind in EXTREMES:
        arrays["indices"] = tw.reduce(tensors["x"], f"arg{operation.kind}", axes, keepdims=True)
    blocks = (
        Block(dict.fromkeys(arrays, broadcast_box(box, shape)), {"box": box})
        for box in product(*grid)
    )
    return map_calls(operation, arrays, blocks, grid, _block_gradient)


def moments(operation: Moments, tensors: Tensors) -> list[Any]:
    mean, squares = mean_and_squares(tensors["x"], operation.axes)
    freedom = operation.count - operation.ddof
    variance = squares / freedom if freedom > 0 else da.where(squares > 0, np.inf, np.nan)
    dtype = operation.outputs["mean"].dtype
    return [tw.elementwise(_squeezed(operation, r), dtype=dtype) for r in (mean, variance)]


def mean_and_squares(x: Any, axes: Shape) -> tuple[Any, Any]:
    """The mean and the sum of squared distances from it, in float64 and with the axes kept."""
    grid = grid_of(bare(x).chunks)
    result = Result([*per_block(grid, axes), (range(3),)], FLOAT64)
    blocks = (Block({"x": box}, {"axes": axes}) for box in product(*grid))
    (parts,) = map_boxes("moments", _moments, {"x": x}, blocks, [result])
    whole = merged(parts, axes, _merge_moments)
    return whole[..., 1], whole[..., 2]


def _squeezed(operation: Reduce | Moments, result: Any) -> Any:
    return result if operation.keepdims else result.squeeze(operation.axes)


def _by_block(
    x: Any, axes: Shape, function: Callable[..., list[Array]], dtypes: Sequence[DType]
) -> list[Any]:
    grid = grid_of(bare(x).chunks)
    blocks = (Block({"x": box}, {"axes": axes, "box": box}) for box in product(*grid))
    results = [Result(per_block(grid, axes), dtype) for dtype in dtypes]
    return map_boxes("reduce", function, {"x": x}, blocks, results)


def _sum(arrays: Tensors, axes: Shape, box: Box) -> list[Array]:
    return [tw.reduce(widened(arrays["x"]), "sum", axes, keepdims=True)]


def _extreme(kind: str, arrays: Tensors, axes: Shape, box: Box) -> list[Array]:
    return [tw.reduce(arrays["x"], kind, axes, keepdims=True)]


def _extreme_and_position(
    kind: str, shape: Shape, arrays: Tensors, axes: Shape, box: Box
) -> list[Array]:
    local = tw.reduce(arrays["x"], f"arg{kind}", axes, keepdims=True)
    moved = moved_positions(local, *_reduced_parts(axes, box, shape))
    return [*_extreme(kind, arrays, axes, box), moved]


def _first_extremes(x: Any, kind: str, axes: Shape) -> Any:
    """The least position of the extreme over all blocks. NaN is an extreme, as in NumPy."""
    function = partial(_extreme_and_position, kind, x.shape)
    extremes, positions = _by_block(x, axes, function, [x.dtype, _POSITION])
    holds = (extremes == extreme(extremes, kind, axes)) | (extremes != extremes)
    return da.where(holds, positions, _NOWHERE).min(axes, keepdims=True)


def _reduced_parts(axes: Shape, box: Box, shape: Shape) -> tuple[list[Kept], list[Kept]]:
    """The ranges along the reduced axes, of the box and of the whole array."""
    return [Kept(box[axis]) for axis in axes], [Kept(range(shape[axis])) for axis in axes]


def _block_gradient(operation: ReduceBackward, arrays: Tensors, box: Box) -> list[Array]:
    dy, axes, shape = arrays["dy"], operation.axes, shape_of(box)
    if "indices" not in arrays:
        return call(operation, {"dy": dy}, x=shape, kind="sum")
    own, whole = _reduced_parts(axes, box, operation.x_shape)
    sizes = [size if axis in axes else 1 for axis, size in enumerate(shape)]
    places = np.arange(np.prod(sizes, dtype=_POSITION)).reshape(sizes)
    return [
        np.where(places == moved_positions(arrays["indices"], whole, own), dy, dy.dtype.type(0))
    ]


def _moments(arrays: Tensors, axes: Shape) -> list[Array]:
    """The count, the mean and the squares along a last axis.

    A block's mean in float32 would be too coarse to merge where it is far larger than the spread.
    """
    x = tw.elementwise(arrays["x"], dtype=FLOAT64)
    mean, variance = tw.moments(x, axes, keepdims=True)
    count = x.size // mean.size
    return [np.stack([np.full_like(mean, count), mean, variance * count], -1)]


def _merge_moments(parts: Array, axes: Shape) -> Array:
    """The blocks' moments merged along some axes, by Chan's formula."""
    counts, means, squares = np.moveaxis(parts, -1, 0)
    count = counts.sum(axes, keepdims=True)
    mean = (counts / count * means).sum(axes, keepdims=True)
    merged_squares = (squares + counts * (means - mean) ** 2).sum(axes, keepdims=True)
    return np.stack([count, mean, merged_squares], -1)
