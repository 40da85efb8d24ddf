"""The sum, the difference, the product and the quotient of two images."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import numpy as np

from tilewright import post
from tilewright.compat.mps import images
from tilewright.compat.mps.encoding import Data, Encoder, view_of
from tilewright.compat.mps.enums import MPSImageEdgeMode
from tilewright.compat.mps.image_kernels import (
    BinaryKernel,
    MPSBinaryImageKernel,
    MPSCNNBinaryKernel,
)
from tilewright.compat.mps.regions import MPSOffset, MTLSize, as_size, crop
from tilewright.compat.mps.settings import FLT_MAX, Setting
from tilewright.errors import ArgumentError, ShapeError
from tilewright.operations.elementwise import Elementwise
from tilewright.operations.intake import Array
from tilewright.operations.operation import Operation
from tilewright.operations.parameters import integer, real
from tilewright.operations.post_ops import PostOp
from tilewright.operations.specs import Shape, TensorSpec

_SIDES = ("primary", "secondary")


def _stride(name: str, value: Any) -> int:
    if (stride := integer(name, value)) not in (0, 1):
        raise ArgumentError(f"{name} must be 1, or 0 to broadcast; got {stride}")
    return stride


def _strides(name: str, value: Any) -> MTLSize:
    return MTLSize(*(_stride(f"each part of {name}", n) for n in as_size(name, value)))


class _Arithmetic(BinaryKernel):
    """(primary_scale * x) op (secondary_scale * y) + bias, limited to a range."""

    primary_scale = Setting(real, 1.0)
    secondary_scale = Setting(real, 1.0)
    bias = Setting(real, 0.0)
    minimum_value = Setting(real, -FLT_MAX)
    maximum_value = Setting(real, FLT_MAX)

    def _steps(self, side: str) -> tuple[int, int, int]:
        """A source's strides along rows, columns and channels. With 0 it is broadcast."""
        raise NotImplementedError

    def _sample(self) -> Operation:
        return Elementwise(TensorSpec((4,)), post.add(TensorSpec((4,))))

    def _extent(self, axis: int, *sources: Array) -> int:
        """The result's size along an axis: that of the first source that is not broadcast."""
        pairs = zip(_SIDES, sources, strict=True)
        return next((x.shape[axis] for side, x in pairs if self._steps(side)[axis - 1]), 1)

    def _result_shape(self, *sources: Array) -> Shape:
        count = self.clip_rect.origin.z + max(1, len(sources[0]) - self.primary_offset.z)
        return count, self._extent(1, *sources), self._extent(2, *sources)

    def _result_channels(self, *sources: Array) -> int:
        return self._extent(3, *sources)

    def _add(self, encoder: Encoder, destination: Array, *sources: Any) -> None:
        if not (target := crop(destination, self.clip_rect)).size:
            return
        x, y = map(partial(self._operand, encoder, target), _SIDES, sources)
        if x.shape != target.shape:
            x = view_of(x, partial(np.broadcast_to, shape=target.shape))
        formula = self._formula(images.values_in(y))
        encoder.map(images.values_in(x), *formula, into=images.values_in(target))

    def _operand(self, encoder: Encoder, target: Array, side: str, source: Array) -> Array:
        """The part of a source under the target, with one element along each broadcast axis."""
        offset: MPSOffset = getattr(self, f"{side}_offset")
        edge_mode: MPSImageEdgeMode = getattr(self, f"{side}_edge_mode")
        axes = zip(target.shape[1:], self._steps(side), strict=True)
        *sizes, channels = (size if step else 1 for size, step in axes)
        if source.shape[3] < channels:
            raise ShapeError(
                f"{self._name}: the {side} source has {source.shape[3]} channels, but needs "
                f"{channels}. To broadcast one, set its stride along the channels to 0."
            )
        part = self._images(f"the {side} source", source[..., :channels], offset.z, len(target))
        return images.region(encoder, part, (offset.y, offset.x), sizes, edge_mode)

    def _formula(self, y: Data) -> list[PostOp]:
        scale, then = self.secondary_scale, 1.0
        if self._kind == "multiply":
            combined, then = post.multiply(y), scale
        elif self._kind == "divide":
            combined, then = post.divide(y), 1 / scale if scale else math.inf
        else:
            combined = post.add(y, scale if self._kind == "add" else -scale)
        steps = post.linear(self.primary_scale), combined, post.linear(then, self.bias)
        needed = (step for step in steps if step is combined or step != post.linear())
        return [*needed, post.clip(self.minimum_value, self.maximum_value)]


class MPSCNNArithmetic(_Arithmetic, MPSCNNBinaryKernel):
    """The base of the arithmetic on feature maps."""

    primary_stride_in_pixels_x = Setting(_stride, 1)
    primary_stride_in_pixels_y = Setting(_stride, 1)
    primary_stride_in_feature_channels = Setting(_stride, 1)
    secondary_stride_in_pixels_x = Setting(_stride, 1)
    secondary_stride_in_pixels_y = Setting(_stride, 1)
    secondary_stride_in_feature_channels = Setting(_stride, 1)

    def _steps(self, side: str) -> tuple[int, int, int]:
        axes = "pixels_y", "pixels_x", "feature_channels"
        rows, columns, channels = (getattr(self, f"{side}_stride_in_{axis}") for axis in axes)
        return rows, columns, channels


class MPSImageArithmetic(_Arithmetic, MPSBinaryImageKernel):
    """The base of the arithmetic on textures. The depth of a stride is along the channels."""

    primary_stride_in_pixels = Setting(_strides, MTLSize(1, 1, 1))
    secondary_stride_in_pixels = Setting(_strides, MTLSize(1, 1, 1))

    def _steps(self, side: str) -> tuple[int, int, int]:
        width, height, depth = getattr(self, f"{side}_stride_in_pixels")
        return height, width, depth


class MPSCNNAdd(MPSCNNArithmetic):
    _kind = "add"


class MPSCNNSubtract(MPSCNNArithmetic):
    _kind = "subtract"


class MPSCNNMultiply(MPSCNNArithmetic):
    _kind = "multiply"


class MPSCNNDivide(MPSCNNArithmetic):
    _kind = "divide"


class MPSImageAdd(MPSImageArithmetic):
    _kind = "add"


class MPSImageSubtract(MPSImageArithmetic):
    _kind = "subtract"


class MPSImageMultiply(MPSImageArithmetic):
    _kind = "multiply"


class MPSImageDivide(MPSImageArithmetic):
    _kind = "divide"
