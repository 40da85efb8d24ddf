"""The kernels that reduce the rows, the columns or the channels of an image."""

from __future__ import annotations

import math
from functools import partial
from typing import Any, ClassVar

import numpy as np

from tilewright import post
from tilewright.compat.mps import images
from tilewright.compat.mps.devices import MTLDevice
from tilewright.compat.mps.encoding import Data, Encoder, view_of
from tilewright.compat.mps.image_kernels import (
    ImageKernel,
    MPSCNNBinaryKernel,
    MPSCNNKernel,
    MPSUnaryImageKernel,
)
from tilewright.compat.mps.regions import MPSRectNoClip, MTLRegion, as_region, crop
from tilewright.compat.mps.settings import Setting
from tilewright.errors import ShapeError
from tilewright.operations.intake import Array
from tilewright.operations.operation import Operation
from tilewright.operations.parameters import flag, real
from tilewright.operations.reduction import POSITIONS, Reduce
from tilewright.operations.specs import Shape, TensorSpec

# The axis of (N, H, W, C) that is reduced. A row kernel leaves one value for each row.
_COLUMN, _ROW, _CHANNELS = 1, 2, 3


class _Reduction(ImageKernel):
    _axis: ClassVar[int]

    def _regions(self, *sources: Array) -> list[Array]:
        """The parts of the sources that are read, all of one shape."""
        raise NotImplementedError

    def _reduce(self, encoder: Encoder, target: Data, *regions: Array) -> None:
        x = images.read(encoder, regions[0], images.precision(*regions, target))
        self._along(encoder, x, self._kind, target)

    def _along(self, encoder: Encoder, x: Data, kind: str, into: Data | None = None) -> Data:
        return encoder.add(Reduce(x, kind, self._axis, keepdims=True), x, into=[into])[0]

    def _sample(self) -> Operation:
        return Reduce(TensorSpec((1, 2, 2, 4)), self._kind, self._axis)

    def _result_channels(self, *sources: Array) -> int:
        return 1 if self._axis == _CHANNELS else super()._result_channels(*sources)

    def _result_type(self, *sources: Array) -> np.dtype[Any]:
        dtype = super()._result_type(*sources)  # float16 would round positions past 2048
        return np.promote_types(dtype, np.float32) if self._kind in POSITIONS else dtype

    def _result_shape(self, *sources: Array) -> Shape:
        written = self._written(self._regions(*sources)[0])
        return tuple(at + n for at, n in zip(self.clip_rect.origin[::-1], written, strict=True))

    def _written(self, region: Array) -> Shape:
        """The images, rows and columns of the result that `clip_rect` lets through."""
        sizes = [1 if axis == self._axis else region.shape[axis] for axis in range(3)]
        return tuple(map(min, sizes, self.clip_rect.size[::-1]))

    def _add(self, encoder: Encoder, destination: Array, *sources: Any) -> None:
        regions = self._regions(*sources)
        written = self._written(regions[0])
        target = crop(destination, self.clip_rect)[tuple(map(slice, written))]
        if target.shape[:3] != written:
            raise ShapeError(
                f"{self._name}: the result has (images, height, width) {written}, which does not "
                f"fit a destination of {destination.shape[:3]} from {self.clip_rect.origin}"
            )
        if target.size:
            needed = tuple(slice(None if i == self._axis else n) for i, n in enumerate(written))
            self._reduce(encoder, images.values_in(target), *(region[needed] for region in regions))

    def _region(self, name: str, source: Array) -> Array:
        region: MTLRegion = getattr(self, name)
        if not (part := crop(source, region)).size:
            raise ShapeError(
                f"{self._name}: {name} is {region}, which holds no pixel "
                f"of a source with (N, H, W, C) {source.shape}"
            )
        return part


class _UnaryReduction(_Reduction):
    clip_rect_source = Setting(as_region, MPSRectNoClip)

    def _regions(self, *sources: Array) -> list[Array]:
        return [self._region("clip_rect_source", sources[0])]


class MPSImageReduceUnary(_UnaryReduction, MPSUnaryImageKernel):
    """Reduces `clip_rect_source` to the origin of `clip_rect`. It ignores `offset`."""


class MPSNNReduceUnary(_UnaryReduction, MPSCNNKernel):
    """Reduces `clip_rect_source` to the origin of `clip_rect`. It ignores `offset`."""


class MPSImageReduceRowMin(MPSImageReduceUnary):
    _kind, _axis = "min", _ROW


class MPSImageReduceRowMax(MPSImageReduceUnary):
    _kind, _axis = "max", _ROW


class MPSImageReduceRowMean(MPSImageReduceUnary):
    _kind, _axis = "mean", _ROW


class MPSImageReduceRowSum(MPSImageReduceUnary):
    _kind, _axis = "sum", _ROW


class MPSImageReduceColumnMin(MPSImageReduceUnary):
    _kind, _axis = "min", _COLUMN


class MPSImageReduceColumnMax(MPSImageReduceUnary):
    _kind, _axis = "max", _COLUMN


class MPSImageReduceColumnMean(MPSImageReduceUnary):
    _kind, _axis = "mean", _COLUMN


class MPSImageReduceColumnSum(MPSImageReduceUnary):
    _kind, _axis = "sum", _COLUMN


class MPSNNReduceRowMin(MPSNNReduceUnary):
    _kind, _axis = "min", _ROW


class MPSNNReduceRowMax(MPSNNReduceUnary):
    _kind, _axis = "max", _ROW


class MPSNNReduceRowMean(MPSNNReduceUnary):
    _kind, _axis = "mean", _ROW


class MPSNNReduceRowSum(MPSNNReduceUnary):
    _kind, _axis = "sum", _ROW


class MPSNNReduceColumnMin(MPSNNReduceUnary):
    _kind, _axis = "min", _COLUMN


class MPSNNReduceColumnMax(MPSNNReduceUnary):
    _kind, _axis = "max", _COLUMN


class MPSNNReduceColumnMean(MPSNNReduceUnary):
    _kind, _axis = "mean", _COLUMN


class MPSNNReduceColumnSum(MPSNNReduceUnary):
    _kind, _axis = "sum", _COLUMN


class MPSNNReduceFeatureChannelsMin(MPSNNReduceUnary):
    _kind, _axis = "min", _CHANNELS


class MPSNNReduceFeatureChannelsMax(MPSNNReduceUnary):
    _kind, _axis = "max", _CHANNELS


class MPSNNReduceFeatureChannelsArgumentMin(MPSNNReduceUnary):
    _kind, _axis = "argmin", _CHANNELS


class MPSNNReduceFeatureChannelsArgumentMax(MPSNNReduceUnary):
    _kind, _axis = "argmax", _CHANNELS


class MPSNNReduceFeatureChannelsMean(MPSNNReduceUnary):
    _kind, _axis = "mean", _CHANNELS


class MPSNNReduceFeatureChannelsSum(MPSNNReduceUnary):
    _kind, _axis = "sum", _CHANNELS
    weight = Setting(real, 1.0)

    def _reduce(self, encoder: Encoder, target: Data, *regions: Array) -> None:
        if self.weight == 1:
            super()._reduce(encoder, target, *regions)
        else:
            (x,) = _read_wide(encoder, target, *regions)
            encoder.map(self._along(encoder, x, "sum"), post.linear(self.weight), into=target)


class MPSNNReduceBinary(_Reduction, MPSCNNBinaryKernel):
    """Reduces the channels of the primary source, weighted by the secondary, which broadcasts."""

    _axis = _CHANNELS
    primary_source_clip_rect = Setting(as_region, MPSRectNoClip)
    secondary_source_clip_rect = Setting(as_region, MPSRectNoClip)

    def _regions(self, *sources: Array) -> list[Array]:
        x = self._region("primary_source_clip_rect", sources[0])
        weights = self._region("secondary_source_clip_rect", sources[1])
        if any(n not in (1, size) for n, size in zip(weights.shape, x.shape, strict=True)):
            raise ShapeError(
                f"{self._name}: the weights read have (N, H, W, C) {weights.shape}, "
                f"which does not broadcast to the source's {x.shape}"
            )
        return [x, view_of(weights, partial(np.broadcast_to, shape=x.shape))]

    def _reduce(self, encoder: Encoder, target: Data, *regions: Array) -> None:
        x, weights = _read_wide(encoder, target, *regions)
        sums = self._along(encoder, encoder.map(x, post.multiply(weights)), "sum")
        divisors = self._divisors(encoder, weights)
        encoder.map(sums, *([] if divisors is None else [post.divide(divisors)]), into=target)

    def _divisors(self, encoder: Encoder, weights: Data) -> Data | None:
        raise NotImplementedError


class MPSNNReduceFeatureChannelsAndWeightsMean(MPSNNReduceBinary):
    """The sum of x * w over the sum of w."""

    _kind = "mean"

    def _divisors(self, encoder: Encoder, weights: Data) -> Data:
        return self._along(encoder, weights, "sum")


class MPSNNReduceFeatureChannelsAndWeightsSum(MPSNNReduceBinary):
    """The sum of x * w, divided if asked by the number of weights that are not zero."""

    _kind = "sum"
    do_weighted_sum_by_non_zero_weights = Setting(flag, False, fixed=True)

    def __init__(
        self, device: MTLDevice, do_weighted_sum_by_non_zero_weights: bool = False
    ) -> None:
        super().__init__(device)
        self._assign(do_weighted_sum_by_non_zero_weights=do_weighted_sum_by_non_zero_weights)

    def _divisors(self, encoder: Encoder, weights: Data) -> Data | None:
        if not self.do_weighted_sum_by_non_zero_weights:
            return None
        largest = float(np.finfo(images.precision(weights)).max)
        magnify = post.linear(largest)  # twice takes a denormal past 1
        ones = encoder.map(weights, post.abs(), magnify, magnify, post.clip(0, 1))
        return encoder.map(self._along(encoder, ones, "sum"), post.clip(1, math.inf))


def _read_wide(encoder: Encoder, target: Data, *regions: Array) -> list[Data]:
    """The regions as float32 or wider, since float16 would round or overflow between steps."""
    dtype = np.promote_types(images.precision(*regions, target), np.float32)
    return [images.read(encoder, region, dtype) for region in regions]
