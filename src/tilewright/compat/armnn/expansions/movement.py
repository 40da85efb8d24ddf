"""Layers that only move elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilewright.compat.armnn import descriptors
from tilewright.compat.armnn.enums import (
    DataLayout,
    PaddingMode,
)
from tilewright.compat.armnn.expansions.images import (
    written_for,
)
from tilewright.compat.armnn.infos import TensorShape
from tilewright.errors import ArgumentError, ShapeError, UnsupportedError
from tilewright.graph import layers
from tilewright.graph.layers.base import Apply
from tilewright.graph.layers.blocks import (
    BatchToSpace,
    BlocksToChannels,
    ChannelsToBlocks,
    SpaceToBatch,
)
from tilewright.graph.layers.views import Unsqueeze

_PADDING_MODES = {
    PaddingMode.Constant: "zeros",
    PaddingMode.Reflect: "reflect",
    PaddingMode.Symmetric: "symmetric",
}


def unchanged(apply: Apply, descriptor: object, x: Any) -> Any:
    return x


def pad(apply: Apply, descriptor: descriptors.PadDescriptor, x: Any) -> Any:
    widths, mode = descriptor.m_PadList, descriptor.m_PaddingMode
    if len(widths) != len(x.shape):
        raise ShapeError(f"m_PadList needs a pair for each axis of {x.shape}, got {widths}")
    if mode != PaddingMode.Constant:
        for size, pair in zip(x.shape, widths, strict=True):
            if max(pair) > (most := size - (mode == PaddingMode.Reflect)):
                raise ShapeError(
                    f"PaddingMode_{mode.name} pads an axis of {size} by at most {most}, got {pair}"
                )
    return apply(layers.Pad(widths, _PADDING_MODES[mode], descriptor.m_PadValue), x)


def reshape(apply: Apply, descriptor: descriptors.ReshapeDescriptor, x: Any) -> Any:
    if not (shape := tuple(descriptor.m_TargetShape)):
        raise ShapeError("m_TargetShape has not been set")
    return apply(layers.Reshape(shape), x)


def permute(apply: Apply, descriptor: descriptors.PermuteDescriptor, x: Any) -> Any:
    _require_each_axis(x, m_DimMappings=list(descriptor.m_DimMappings))
    return apply(layers.Transpose(descriptor.m_DimMappings._inverse()), x)


def transpose(apply: Apply, descriptor: descriptors.TransposeDescriptor, x: Any) -> Any:
    _require_each_axis(x, m_DimMappings=(axes := list(descriptor.m_DimMappings)))
    return apply(layers.Transpose(axes), x)


def plain_slice(apply: Apply, descriptor: descriptors.SliceDescriptor, x: Any) -> Any:
    return _box(apply, x, descriptor.m_Begin, descriptor.m_Size)


def strided_slice(apply: Apply, descriptor: descriptors.StridedSliceDescriptor, x: Any) -> Any:
    strides, shape = descriptor.m_Stride, TensorShape(x.shape)
    _require_each_axis(x, m_Begin=descriptor.m_Begin, m_End=descriptor.m_End, m_Stride=strides)
    if descriptor.m_EllipsisMask or descriptor.m_NewAxisMask:
        raise UnsupportedError("m_EllipsisMask and m_NewAxisMask must be 0")
    shrunk = [axis for axis in range(len(strides)) if descriptor.m_ShrinkAxisMask >> axis & 1]
    if 0 in strides or any(strides[axis] < 0 for axis in shrunk):
        raise ArgumentError(f"a stride cannot be 0, or negative where it shrinks: got {strides}")
    starts = [descriptor.GetStartForAxis(shape, axis) for axis in range(len(strides))]
    stops = [descriptor.GetStopForAxis(shape, axis, start) for axis, start in enumerate(starts)]
    ends = [stop if stop >= 0 else -size - 1 for stop, size in zip(stops, x.shape, strict=True)]
    y = apply(layers.Slice(starts, ends, steps=strides), x)
    return apply(layers.Reshape([n for i, n in enumerate(y.shape) if i not in shrunk] or [1]), y)


def splitter(apply: Apply, descriptor: descriptors.SplitterDescriptor, x: Any) -> Any:
    views = zip(descriptor.m_ViewOrigins, descriptor.m_ViewSizes, strict=True)
    return tuple(_box(apply, x, origin, sizes) for origin, sizes in views)


def concat(apply: Apply, descriptor: descriptors.ConcatDescriptor, *inputs: Any) -> Any:
    views = list(zip(descriptor.m_ViewOrigins, inputs, strict=True))
    for origin, x in views:
        _require_each_axis(x, **{"a view's origin": origin})
    y = _joined(apply, views)
    if y.shape != tuple(np.max([np.add(origin, x.shape) for origin, x in views], 0)):
        raise ShapeError(f"the views at {descriptor.m_ViewOrigins} leave gaps")
    return y


def stack(apply: Apply, descriptor: descriptors.StackDescriptor, *inputs: Any) -> Any:
    if {x.shape for x in inputs} != {shape := tuple(descriptor.m_InputShape)}:
        raise ShapeError(f"m_InputShape is {shape}, but the inputs are {[x.shape for x in inputs]}")
    axis = descriptor.m_Axis
    return apply(layers.Concat(axis), *(apply(Unsqueeze((axis,)), x) for x in inputs))


def gather(apply: Apply, descriptor: descriptors.GatherDescriptor, x: Any, indices: Any) -> Any:
    return apply(layers.Gather(descriptor.m_Axis), x, indices)


@written_for(DataLayout.NHWC)
def depth_to_space(apply: Apply, descriptor: descriptors.SpaceToDepthDescriptor, x: Any) -> Any:
    _require_blocks("the channels", x.shape[3:], [descriptor.m_BlockSize**2])
    return apply(ChannelsToBlocks(descriptor.m_BlockSize), x)


@written_for(DataLayout.NHWC)
def space_to_depth(apply: Apply, descriptor: descriptors.SpaceToDepthDescriptor, x: Any) -> Any:
    _require_blocks("the height and width", x.shape[1:3], [descriptor.m_BlockSize] * 2)
    return apply(BlocksToChannels(descriptor.m_BlockSize), x)


@written_for(DataLayout.NHWC)
def space_to_batch(
    apply: Apply, descriptor: descriptors.SpaceToBatchNdDescriptor, x: Any, *, zero: int
) -> Any:
    high, wide = _block(descriptor.m_BlockShape, descriptor.m_PadList)
    x = apply(layers.Pad(descriptor.m_PadList, value=zero, axes=(1, 2)), x)
    _require_blocks("the padded height and width", x.shape[1:3], (high, wide))
    return apply(SpaceToBatch((high, wide)), x)


@written_for(DataLayout.NHWC)
def batch_to_space(apply: Apply, descriptor: descriptors.BatchToSpaceNdDescriptor, x: Any) -> Any:
    high, wide = _block(descriptor.m_BlockShape, descriptor.m_Crops)
    _require_blocks("the images", x.shape[:1], [high * wide])
    return apply(BatchToSpace((high, wide), descriptor.m_Crops), x)


def _box(apply: Apply, x: Any, origin: Sequence[int], sizes: Sequence[int]) -> Any:
    _require_each_axis(x, **{"a box's origin": origin, "a box's shape": sizes})
    ends = [start + size for start, size in zip(origin, sizes, strict=True)]
    if any(end > size for end, size in zip(ends, x.shape, strict=True)):
        raise ShapeError(f"a box of {list(sizes)} at {list(origin)} does not lie in {x.shape}")
    return apply(layers.Slice(origin, ends), x)


def _joined(apply: Apply, views: Sequence[tuple[Sequence[int], Any]]) -> Any:
    """The views as one tensor, by parting them along an axis, and so each part again."""
    if len(views) == 1:
        return views[0][1]
    for axis in range(len(views[0][0])):
        parts, end = list[list[Any]](), 0
        for origin, x in sorted(views, key=lambda view: (view[0][axis], view[1].shape[axis])):
            if not parts or origin[axis] >= end:
                parts.append([])
            parts[-1].append((origin, x))
            end = max(end, origin[axis] + x.shape[axis])
        if len(parts) > 1:
            return apply(layers.Concat(axis), *(_joined(apply, part) for part in parts))
    raise ShapeError(f"the views at {[origin for origin, _ in views]} overlap or interlock")


def _block(shape: Sequence[int], pairs: Sequence[Any]) -> Sequence[int]:
    if len(shape) != 2 or len(pairs) != 2:
        raise ShapeError(f"the block {shape} and the edges {pairs} must each be for 2 axes")
    return shape


def _require_blocks(what: str, sizes: Sequence[int], blocks: Sequence[int]) -> None:
    if not all(block and size % block == 0 for size, block in zip(sizes, blocks, strict=True)):
        raise ShapeError(f"{what}, {list(sizes)}, do not divide into blocks of {list(blocks)}")


def _require_each_axis(x: Any, **members: Sequence[int]) -> None:
    for name, numbers in members.items():
        if len(numbers) != len(x.shape):
            raise ShapeError(f"{name} needs a number for each axis of {x.shape}, got {numbers}")
