"""Pooling and its gradient, cut along every axis."""

from __future__ import annotations

import math
from itertools import product
from typing import Any

import tilewright as tw
from tilewright.interop.dask.boxes import Box, grid_of, moved_positions, shape_of, slices_in
from tilewright.interop.dask.calls import (
    Tensors,
    block_for,
    call,
    finest_grid,
    finished,
    in_one_block,
    map_calls,
    widened,
)
from tilewright.interop.dask.tasks import Block
from tilewright.interop.dask.windows import Adaptive, Sliding
from tilewright.operations.intake import Array
from tilewright.operations.pooling import Pooling
from tilewright.operations.quantization import bare


def forward(operation: Pooling, tensors: Tensors) -> list[Any]:
    if operation.geometry.repeats_data and operation.geometry.padding_mode != "edge":
        return in_one_block(operation, tensors)
    if _is_reduction(operation):
        return _as_reduction(operation, tensors)
    layout, axes = operation.geometry.layout, _axis_maps(operation)

    def block(y_box: Box) -> Block:
        batch, channels, *outputs = layout.logical(y_box, range(1))
        inputs = [along.read_by(part) for along, part in zip(axes, outputs, strict=True)]
        reads = {"x": layout.physical((batch, channels, *inputs))}
        placement = _placement(operation, inputs, outputs)
        return block_for(operation, y_box, reads, plane=tuple(inputs), **placement)

    batch, channels, *space = layout.logical(grid_of(bare(tensors["x"]).chunks), ())
    space = [along.output_cuts(cuts) for along, cuts in zip(axes, space, strict=True)]
    grid = layout.physical((batch, channels, *space))
    return map_calls(operation, tensors, map(block, product(*grid)), grid, _pool)


def backward(operation: Pooling, tensors: Tensors) -> list[Any]:
    """The gradient for x. A block redoes every window that reaches it, and keeps its own part."""
    geometry, layout, axes = operation.geometry, operation.geometry.layout, _axis_maps(operation)
    if operation.geometry.repeats_data and operation.geometry.padding_mode != "edge":
        return in_one_block(operation, tensors)
    if _is_reduction(operation) and (geometry.kind == "average" or "indices" not in tensors):
        x = tensors.get("x", geometry.x_shape)
        return [tw.reduce_backward(tensors["dy"], x, *_reduction(operation))]

    def block(dx_box: Box) -> Block:
        batch, channels, *own = layout.logical(dx_box, range(1))
        outputs = [along.readers_of(part) for along, part in zip(axes, own, strict=True)]
        inputs = [
            _hull(along.read_by(readers), part)
            for along, readers, part in zip(axes, outputs, own, strict=True)
        ]
        x_box, y_box = (layout.physical((batch, channels, *parts)) for parts in (inputs, outputs))
        keywords = {"plane": tuple(inputs), "kept": slices_in(dx_box, x_box)}
        keywords |= _placement(operation, inputs, outputs)
        shape = {} if "x" in tensors else {"x": shape_of(x_box)}
        return Block({"x": x_box, "dy": y_box, "indices": y_box}, keywords | shape)

    gradients = [tensor for name, tensor in tensors.items() if name != "x"]
    batch, channels, *space = layout.logical(finest_grid(gradients, geometry.y_shape), ())
    space = [along.input_cuts(cuts) for along, cuts in zip(axes, space, strict=True)]
    grid = layout.physical((batch, channels, *space))
    if "x" in tensors and bare(tensors["x"]).npartitions >= math.prod(map(len, grid)):
        grid = tuple(grid_of(bare(tensors["x"]).chunks))
    return map_calls(operation, tensors, map(block, product(*grid)), grid, _pool_backward)


def _pool(operation: Pooling, arrays: Tensors, plane: Box, **changes: Any) -> list[Array]:
    y, *indices = call(operation, arrays, **changes)
    return [y, *(moved_positions(local, plane, _plane(operation)) for local in indices)]


def _pool_backward(
    operation: Pooling, arrays: Tensors, plane: Box, kept: tuple[slice, ...], **changes: Any
) -> list[Array]:
    if "indices" in arrays:
        changes["indices"] = moved_positions(arrays["indices"], _plane(operation), plane)
    (dx,) = call(operation, arrays, **changes)
    return [dx if dx[kept].size == dx.size else dx[kept].copy(order="K")]


def _plane(operation: Pooling) -> Box:
    return tuple(range(axis.size) for axis in operation.geometry.axes)


def _hull(first: range, second: range) -> range:
    return range(min(first.start, second.start), max(first.stop, second.stop))


def _axis_maps(operation: Pooling) -> list[Sliding | Adaptive]:
    along = Adaptive if operation.geometry.is_fitted else Sliding
    return [along(axis) for axis in operation.geometry.axes]


def _placement(operation: Pooling, inputs: list[range], outputs: list[range]) -> dict[str, Any]:
    """The keywords that put just these windows over just these inputs."""
    if operation.geometry.is_fitted:
        return {"output_size": tuple(map(len, outputs))}
    pads, counted = [], []
    for axis, x, y in zip(operation.geometry.axes, inputs, outputs, strict=True):
        pads.append((Sliding(axis).padding_between(x, y)[0], min(0, axis.stop - x.stop)))
        counted.append((axis.counted[0] + x.start, axis.counted[1] + max(0, axis.stop - x.stop)))
    return {
        "padding": tuple(pads),
        "windows": tuple(map(len, outputs)),
        "divisor_padding": tuple(counted),
    }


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
