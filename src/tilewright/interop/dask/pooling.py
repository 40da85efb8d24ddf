"""Pooling and its gradient, cut along every axis."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import dask.array as da
import numpy as np

import tilewright as tw
from tilewright.interop.dask.boxes import Box, Kept, grid_of, moved_positions, shape_of
from tilewright.interop.dask.calls import (
    Tensors,
    block_for,
    call,
    finest_grid,
    finished,
    map_calls,
    widened,
)
from tilewright.interop.dask.tasks import Block
from tilewright.interop.dask.windows import Adaptive, Share, Sliding
from tilewright.operations.intake import Array
from tilewright.operations.pooling import Pooling
from tilewright.operations.quantization import Quantized, bare, with_scale

_WINDOWED = frozenset({"x", "dy", "indices"})  # unlike the operands of post-ops


def forward(operation: Pooling, tensors: Tensors) -> list[Any]:
    if _is_reduction(operation):
        return _as_reduction(operation, tensors)
    layout, axes = operation.geometry.layout, _axis_maps(operation)

    def block(y_box: Box) -> Block:
        batch, channels, *outputs = layout.logical(y_box, range(1))
        shares = tuple(along.share_of(part) for along, part in zip(axes, outputs, strict=True))
        reads = {"x": layout.physical((batch, channels, *(s.inputs.run for s in shares)))}
        return block_for(operation, y_box, reads, shares=shares)

    batch, channels, *space = layout.logical(grid_of(bare(tensors["x"]).chunks), ())
    space = [along.output_cuts(cuts) for along, cuts in zip(axes, space, strict=True)]
    grid = layout.physical((batch, channels, *space))
    blocks = list(map(block, product(*grid)))
    return map_calls(operation, _continued(tensors, blocks), blocks, grid, _pool)


def backward(operation: Pooling, tensors: Tensors) -> list[Any]:
    """The gradient for x. A block redoes every window that reaches it, and keeps its own part."""
    geometry, layout, axes = operation.geometry, operation.geometry.layout, _axis_maps(operation)
    if _is_reduction(operation) and (geometry.kind == "average" or "indices" not in tensors):
        x = tensors.get("x", geometry.x_shape)
        return [tw.reduce_backward(tensors["dy"], x, *_reduction(operation))]

    def block(dx_box: Box) -> Block:
        batch, channels, *own = layout.logical(dx_box, range(1))
        shares = tuple(a.share_for_gradient(part) for a, part in zip(axes, own, strict=True))
        x_box = layout.physical((batch, channels, *(s.inputs.run for s in shares)))
        y_box = layout.physical((batch, channels, *(s.outputs.run for s in shares)))
        starts = (s.inputs.place(part.start) for s, part in zip(shares, own, strict=True))
        kept = (slice(start, start + len(part)) for start, part in zip(starts, own, strict=True))
        keywords = {"shares": shares, "kept": layout.physical((slice(None), slice(None), *kept))}
        shape = {} if "x" in tensors else {"x": shape_of(x_box)}
        return Block({"x": x_box, "dy": y_box, "indices": y_box}, keywords | shape)

    gradients = [tensor for name, tensor in tensors.items() if name != "x"]
    batch, channels, *space = layout.logical(finest_grid(gradients, geometry.y_shape), ())
    space = [along.input_cuts(cuts) for along, cuts in zip(axes, space, strict=True)]
    grid = layout.physical((batch, channels, *space))
    if "x" in tensors and bare(tensors["x"]).npartitions >= math.prod(map(len, grid)):
        grid = tuple(grid_of(bare(tensors["x"]).chunks))
    blocks = list(map(block, product(*grid)))
    return map_calls(operation, _continued(tensors, blocks), blocks, grid, _pool_backward)


def _pool(
    operation: Pooling, arrays: Tensors, shares: Sequence[Share], **changes: Any
) -> list[Array]:
    arrays = _in_order(operation, arrays, shares)
    y, *indices = call(operation, arrays, **changes, **_placement(operation, shares))
    plane = [share.inputs for share in shares]
    return [y, *(moved_positions(local, plane, _plane(operation)) for local in indices)]


def _pool_backward(
    operation: Pooling,
    arrays: Tensors,
    shares: Sequence[Share],
    kept: tuple[slice, ...],
    **changes: Any,
) -> list[Array]:
    arrays = _in_order(operation, arrays, shares)
    if "indices" in arrays:
        plane = [share.inputs for share in shares]
        changes["indices"] = moved_positions(arrays["indices"], _plane(operation), plane)
    (dx,) = call(operation, arrays, **changes, **_placement(operation, shares))
    return [dx if dx[kept].size == dx.size else dx[kept].copy(order="K")]


def _continued(tensors: Tensors, blocks: Sequence[Block]) -> Tensors:
    """The tensors, each followed by itself along any axis whose end a block reads past."""

    def continued(name: str, tensor: Any) -> Any:
        for axis, size in enumerate(tensor.shape):
            if any(block.reads[name][axis].stop > size for block in blocks):
                tensor = _rearranged(tensor, axis, lambda a, axis: da.concatenate([a, a], axis))
        return tensor

    return {name: continued(name, t) if name in _WINDOWED else t for name, t in tensors.items()}


def _in_order(operation: Pooling, arrays: Tensors, shares: Sequence[Share]) -> Tensors:
    """A block's arrays, with the start of each axis that has a gap ahead of its end again."""
    arrays = dict(arrays)
    for axis, share in zip(operation.geometry.layout.axes[2:], shares, strict=True):
        for name in arrays.keys() & _WINDOWED:
            if gap := (share.inputs if name == "x" else share.outputs).gap:
                assert axis is not None
                arrays[name] = _rearranged(arrays[name], axis, partial(np.roll, shift=gap.start))
    return arrays


def _rearranged(tensor: Any, axis: int, move: Callable[..., Any]) -> Any:
    """A tensor whose elements are moved along an axis, along with any scales that they have."""
    quantization = tensor._quantization if isinstance(tensor, Quantized) else None
    if quantization and quantization.axis == axis:
        scales, zero_points = (
            tuple(np.asarray(move(np.array(numbers), axis=0)).tolist())
            for numbers in (quantization.scales, quantization.zero_points)
        )
        quantization = replace(quantization, scales=scales, zero_points=zero_points)
    return with_scale(move(bare(tensor), axis=axis), quantization)


def _plane(operation: Pooling) -> list[Kept]:
    return [Kept(range(axis.size)) for axis in operation.geometry.axes]


def _axis_maps(operation: Pooling) -> list[Sliding | Adaptive]:
    geometry = operation.geometry
    along = Adaptive if geometry.is_fitted else partial(Sliding, padding_mode=geometry.padding_mode)
    return [along(axis) for axis in geometry.axes]


def _placement(operation: Pooling, shares: Sequence[Share]) -> dict[str, Any]:
    """The keywords that put just a block's windows over just its inputs."""
    counts = tuple(share.outputs.size for share in shares)
    if operation.geometry.is_fitted:
        return {"output_size": counts}
    pads, counted = [], []
    for axis, ((x, _), _, before) in zip(operation.geometry.axes, shares, strict=True):
        pads.append((before, min(0, axis.stop - x.stop)))
        counted.append((axis.counted[0] + x.start, axis.counted[1] + max(0, axis.stop - x.stop)))
    return {"padding": tuple(pads), "windows": counts, "divisor_padding": tuple(counted)}


def _is_reduction(operation: Pooling) -> bool:
    """Whether a pooling is a plain global reduction, so that no task needs a whole plane."""
    geometry = operation.geometry
    is_global = operation.geometry.is_fitted and all(axis.outputs == 1 for axis in geometry.axes)
    has_plain_rules = geometry.nan == "propagate" and not geometry.has_initial
    return is_global and geometry.kind != "l2" and has_plain_rules


def _reduction(operation: Pooling) -> tuple[str, tuple[int, ...]]:
    """The kind and the axes of the reduction that equals a global pooling."""
    layout = operation.geometry.layout
    axes = layout.order(range(2, 2 + layout.rank))
    kind = operation.geometry.kind
    return "mean" if kind == "average" else kind, axes


def _as_reduction(operation: Pooling, tensors: Tensors) -> list[Any]:
    (kind, axes), x = _reduction(operation), tensors["x"]
    y = tw.reduce(widened(x), kind, axes, keepdims=True)
    y = y if "y" in operation._exact else finished(operation, y, tensors)
    if "indices" not in operation.outputs:
        return [y]
    return [y, tw.reduce(x, f"arg{kind}", axes, keepdims=True)]
