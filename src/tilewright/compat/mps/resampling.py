"""Upsampling by whole factors, its gradient, and the image scalers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.compat.mps import images
from tilewright.compat.mps.devices import MTLDevice
from tilewright.compat.mps.encoding import Data, Encoder
from tilewright.compat.mps.enums import MPSImageEdgeMode
from tilewright.compat.mps.gradients import Given, MPSCNNGradientKernel
from tilewright.compat.mps.image_kernels import MPSUnaryImageKernel
from tilewright.compat.mps.regions import MPSOffset, crop, positive
from tilewright.compat.mps.settings import Setting
from tilewright.compat.mps.windows import ForwardKernel, Window
from tilewright.errors import ArgumentError
from tilewright.operations.intake import Array
from tilewright.operations.operation import Operation
from tilewright.operations.parameters import LARGEST_INTEGER, flag, is_sequence, real, show
from tilewright.operations.quantization import bare
from tilewright.operations.resize import Resize, ResizeBackward
from tilewright.operations.resize.geometry import ResizeOptions
from tilewright.operations.specs import Shape, TensorSpec
from tilewright.operations.windows import flat

_SAMPLE = TensorSpec((1, 2, 2, 4))


def _resizable(encoder: Encoder, source: Array, target: Array) -> Data:
    """The source in a type whose resizing loses nothing, since that keeps integers as they are."""
    values = images.values_in(source)
    if source.dtype == target.dtype:
        return values
    return encoder.as_type(values, images.precision(source, target))


class _Upsampling(Window):
    """Result o is pixel offset * factor + o of the whole source's enlargement."""

    scale_factor_x = Setting(positive, 1, fixed=True)
    scale_factor_y = Setting(positive, 1, fixed=True)
    align_corners = Setting(flag, False, fixed=True)

    def __init__(
        self,
        device: MTLDevice,
        integer_scale_factor_x: int,
        integer_scale_factor_y: int,
        align_corners: bool = False,
    ) -> None:
        super().__init__(device)
        self._assign(
            scale_factor_x=integer_scale_factor_x,
            scale_factor_y=integer_scale_factor_y,
            align_corners=align_corners,
        )
        if self.align_corners and self._kind == "nearest":
            raise ArgumentError(f"{self._name} cannot align corners; only bilinear upsampling can")

    def _enlarged(self, pair: Sequence[int]) -> tuple[int, int]:
        return pair[0] * self.scale_factor_y, pair[1] * self.scale_factor_x

    def _options(self) -> ResizeOptions:
        if self._kind == "nearest":
            return {"mode": "nearest", "layout": "nhwc", "index_arithmetic": "exact"}
        return {"mode": "linear", "layout": "nhwc", "align_corners": self.align_corners}


class MPSCNNUpsampling(_Upsampling, ForwardKernel):
    """The base of the kernels that enlarge an image by whole factors."""

    def _sample(self) -> Operation:
        return Resize(_SAMPLE, 4, **self._options())

    def _gradient_settings(self) -> dict[str, Any]:
        return super()._gradient_settings() | {"align_corners": self.align_corners}

    def _result_sizes(self, sizes: Sequence[int]) -> Sequence[int]:
        return self._enlarged(sizes)

    def _fill(self, encoder: Encoder, target: Array, source: Array, *constants: Any) -> None:
        x, result = _resizable(encoder, source, target), images.values_in(target)
        sizes, first = self._enlarged(x.shape[1:3]), self._enlarged(self.offset[1::-1])
        operation = Resize(x, sizes, **self._options())
        if sizes == target.shape[1:3] and not any(first):
            encoder.add(operation, x, into=[result])
        else:
            whole = bare(encoder.add(operation, x)[0])
            part = images.region(encoder, whole, first, target.shape[1:3], self.edge_mode)
            encoder.map(images.values_in(part), into=result)


class MPSCNNUpsamplingNearest(MPSCNNUpsampling):
    _kind = "nearest"


class MPSCNNUpsamplingBilinear(MPSCNNUpsampling):
    _kind = "linear"


class MPSCNNUpsamplingGradient(_Upsampling, MPSCNNGradientKernel):
    """The base of the gradients of upsampling."""

    def _sample(self) -> Operation:
        return ResizeBackward(_SAMPLE, (1, 1, 1, 4), **self._options())

    def _gradient(self, encoder: Encoder, into: Data | None, given: Given, *constants: Any) -> Data:
        dy, (count, *sizes, channels) = images.read(encoder, given.dy, given.dtype), given.x.shape
        (top, left), (rows, columns) = self._enlarged(self.offset[1::-1]), given.skipped
        whole = count, *self._enlarged(sizes), channels
        widths = images.margins((top + rows, left + columns), dy.shape[1:3], whole)
        if any(flat(widths)):
            dy = self._folded(encoder, dy, widths, None)
        return encoder.add(ResizeBackward(dy, given.x.shape, **self._options()), dy, into=[into])[0]


class MPSCNNUpsamplingNearestGradient(MPSCNNUpsamplingGradient):
    _kind = "nearest"


class MPSCNNUpsamplingBilinearGradient(MPSCNNUpsamplingGradient):
    _kind = "linear"


class MPSScaleTransform(NamedTuple):
    """A place in the source, times the scale, plus the translation, is one in `clip_rect`."""

    scale_x: float = 1.0
    scale_y: float = 1.0
    translate_x: float = 0.0
    translate_y: float = 0.0


def _as_transform(name: str, value: Any) -> MPSScaleTransform | None:
    if value is None:
        return None
    if not is_sequence(value) or len(value) != 4:
        raise ArgumentError(f"{name} must be an MPSScaleTransform or None, got {show(value)}")
    transform = MPSScaleTransform(*(real(f"each part of {name}", number) for number in value))
    if not all(map(math.isfinite, transform)) or min(transform[:2]) <= 0:
        raise ArgumentError(f"{name} must be finite, with positive scales; got {transform}")
    return transform


class MPSImageScale(MPSUnaryImageKernel):
    """The base of the scalers. Without a transform, the source is fitted to the destination.

    As with textures, channels that the destination lacks are dropped.
    """

    scale_transform = Setting(_as_transform, None)

    def _sample(self) -> Operation:
        return Resize(_SAMPLE, 4, mode=self._kind, layout="nhwc")

    def _result_shape(self, *sources: Array) -> Shape:
        if (transform := self.scale_transform) is None:
            raise ArgumentError(f"{self._name} needs a destination, or else a scale_transform")
        scales = zip(sources[0].shape[1:3], transform[1::-1], strict=True)
        sizes = (max(1, round(min(size * scale, LARGEST_INTEGER))) for size, scale in scales)
        return self._image_count(sources[0]), *sizes

    def _add_whole(self, encoder: Encoder, destination: Array, *arrays: Any) -> None:
        super()._add_whole(encoder, destination, arrays[0][..., : destination.shape[3]])

    def _add(self, encoder: Encoder, destination: Array, *sources: Any) -> None:
        if not (target := crop(destination, self.clip_rect)).size:
            return
        source = self._images("the source", sources[0], self.offset.z, len(target))
        (height, width), (rows, columns) = source.shape[1:3], destination.shape[1:3]
        fitting = MPSScaleTransform(columns / max(width, 1), rows / max(height, 1))
        transform, offset = self.scale_transform or fitting, self.offset
        if self.edge_mode is MPSImageEdgeMode.zero and _reads_outside(
            self._resize(source, target, transform, offset)
        ):
            # Resizing repeats the edge, so one row of zeros stands for all.
            source = images.region(
                encoder, source, (-1, -1), (height + 2, width + 2), self.edge_mode
            )
            offset = MPSOffset(offset.x + 1, offset.y + 1)
        x = _resizable(encoder, source, target)
        encoder.add(self._resize(x, target, transform, offset), x, into=[images.values_in(target)])

    def _resize(
        self, x: Data, target: Array, transform: MPSScaleTransform, offset: MPSOffset
    ) -> Resize:
        scales, shifts, region = transform[1::-1], transform[:1:-1], []
        for axis, scale, shift, at in zip((1, 2), scales, shifts, offset[1::-1], strict=True):
            centres = 0.5, target.shape[axis] - 0.5  # of the first result and the last
            places = (at + (centre - shift) / scale - 0.5 for centre in centres)
            region.append([place / max(x.shape[axis] - 1, 1) for place in places])
        return Resize(
            x,
            target.shape[1:3],
            mode=self._kind,
            layout="nhwc",
            coordinates="tf_crop_and_resize",
            region=region,
            scales=scales,
            antialias=self._kind != "linear",
            exclude_outside=False,
        )


def _reads_outside(resize: Resize) -> bool:
    for axis in resize.geometry.axes:
        places, reach = axis.places(), resize.geometry.filter.reach(axis)
        if axis.size == 1 or places[0] - reach < -1 or places[-1] + reach > axis.size:
            return True
    return False


class MPSImageBilinearScale(MPSImageScale):
    """Each result is made of the four nearest pixels, however much the image shrinks."""

    _kind = "linear"


class MPSImageLanczosScale(MPSImageScale):
    """A Lanczos filter of three lobes, which is stretched where the image shrinks."""

    _kind = "lanczos"
