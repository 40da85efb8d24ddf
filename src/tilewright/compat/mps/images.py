"""Images, and how kernels read and write their pixels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, Protocol, Self

import numpy as np

from tilewright.compat._members import member
from tilewright.compat.mps.devices import MTLCommandBuffer, MTLDevice, instance, sole
from tilewright.compat.mps.encoding import Data, Encoder
from tilewright.compat.mps.enums import (
    MPSDataLayout,
    MPSImageEdgeMode,
    MPSImageFeatureChannelFormat,
)
from tilewright.compat.mps.regions import positive
from tilewright.compat.mps.resources import Resource, numbers_in
from tilewright.errors import DTypeError, ShapeError
from tilewright.operations.elements import FLOAT32, FLOAT64, DType, as_dtype, is_float
from tilewright.operations.intake import Array
from tilewright.operations.pad import Pad
from tilewright.operations.parameters import integer
from tilewright.operations.pytorch import mark_written
from tilewright.operations.quantization import Quantized, bare
from tilewright.operations.specs import Shape, TensorSpec
from tilewright.operations.windows import Pads, flat
from tilewright.runtime.arrays import aligned_bytes
from tilewright.runtime.primitive import writable

PADDING_MODES = {MPSImageEdgeMode.zero: "zeros", MPSImageEdgeMode.clamp: "edge"}

_FORMATS = {
    "uint8": MPSImageFeatureChannelFormat.unorm8,
    "uint16": MPSImageFeatureChannelFormat.unorm16,
    "float16": MPSImageFeatureChannelFormat.float16,
    "float32": MPSImageFeatureChannelFormat.float32,
}
_TYPES = {channel_format: np.dtype(name) for name, channel_format in _FORMATS.items()}
_TO_FOUR_AXES: dict[int, Any] = {2: np.s_[None, ..., None], 3: np.s_[None], 4: np.s_[...]}
_TYPE_NAMES = (*_FORMATS, "bfloat16", "float64")


@dataclass
class MPSImageDescriptor:
    channel_format: MPSImageFeatureChannelFormat | str | DType  # a type for those that Metal lacks
    width: int = 1
    height: int = 1
    feature_channels: int = 1
    number_of_images: int = 1

    @classmethod
    def _like(cls, shape: Shape, dtype: DType) -> MPSImageDescriptor:
        count, height, width, channels = shape
        return cls(_format_of(dtype) or dtype, width, height, channels, count)

    def _form(self) -> tuple[Shape, DType]:
        """The (N, H, W, C) shape and the type."""
        if not isinstance(dtype := self.channel_format, np.dtype):
            dtype = _TYPES[member(MPSImageFeatureChannelFormat, "channel_format", dtype)]
        return (
            positive("MPSImageDescriptor: number_of_images", self.number_of_images),
            positive("MPSImageDescriptor: height", self.height),
            positive("MPSImageDescriptor: width", self.width),
            positive("MPSImageDescriptor: feature_channels", self.feature_channels),
        ), dtype


class MPSImageAllocator(Protocol):
    """What makes the destinations that a kernel is not given."""

    def image(
        self, command_buffer: MTLCommandBuffer, descriptor: MPSImageDescriptor, kernel: Any
    ) -> MPSImage: ...


class _Allocator:
    def image(
        self, command_buffer: MTLCommandBuffer, descriptor: MPSImageDescriptor, kernel: Any
    ) -> MPSImage:
        return MPSImage(command_buffer.device, descriptor)


class MPSImage(Resource):
    """`MPSImage(array)` views an (N, H, W, C), (H, W, C) or (H, W) array, without a copy.

    `MPSImage(device, image_descriptor)` is a new (N, H, W, C) one, of zeros. As in Metal, uint8
    and uint16 pixels stand for numbers from 0 to 1.
    """

    label: str | None = None

    def __init__(
        self,
        source: Any = None,
        image_descriptor: MPSImageDescriptor | None = None,
        *,
        device: MTLDevice | None = None,
    ) -> None:
        if source is None or device is not None:
            source = sole("MPSImage", source=source, device=device)
        if image_descriptor is not None or isinstance(source, MTLDevice):
            instance(MTLDevice, "MPSImage: what precedes a descriptor", source)
            descriptor = instance(MPSImageDescriptor, "MPSImage: descriptor", image_descriptor)
            source = new_pixels(*descriptor._form())
        super().__init__(source)
        array = self._array
        check_pixel_type(array.dtype)
        if array.ndim not in _TO_FOUR_AXES:
            raise ShapeError(
                f"MPSImage: the array has shape {array.shape}, but must be (N, H, W, C), "
                "(H, W, C) or (H, W)"
            )
        self._pixels: Array = array[_TO_FOUR_AXES[array.ndim]]
        self._shape, self._dtype, self._rank = self._pixels.shape, array.dtype, array.ndim

    @staticmethod
    def default_allocator() -> MPSImageAllocator:
        return _Allocator()

    @property
    def number_of_images(self) -> int:
        return int(self._shape[0])

    @property
    def height(self) -> int:
        return int(self._shape[1])

    @property
    def width(self) -> int:
        return int(self._shape[2])

    @property
    def feature_channels(self) -> int:
        return int(self._shape[3])

    @property
    def feature_channel_format(self) -> MPSImageFeatureChannelFormat | None:
        """The format of the pixels, or None for bfloat16 and float64, which Metal lacks."""
        return _format_of(self._dtype)

    @property
    def texture(self) -> Self:
        """The image itself, which goes wherever MPS takes a texture."""
        return self

    def batch_representation(self) -> list[MPSImage]:
        """A view of each of the images."""
        views = [MPSImage(pixels) for pixels in self._host_pixels()[:, None]]
        for view in views:
            view._lender = self
        return views

    def read_bytes(self, data_layout: MPSDataLayout | str, image_index: int = 0) -> Array:
        """A copy of one image, as (H, W, C) or (C, H, W)."""
        return self._laid_out(data_layout, image_index).copy()

    def write_bytes(
        self, data: Any, data_layout: MPSDataLayout | str, image_index: int = 0
    ) -> None:
        """Fill one image from bytes, or from an array of its type that is flat or has its shape."""
        target = writable("write_bytes: the image", self._laid_out(data_layout, image_index))
        values = numbers_in("write_bytes: data", data, self._dtype, target.shape)
        if values.dtype != self._dtype and not (is_float(values.dtype) and is_float(self._dtype)):
            raise DTypeError(f"write_bytes: data has type {values.dtype}, the image {self._dtype}")
        mark_written(self)
        target[...] = values

    def _laid_out(self, data_layout: Any, image_index: Any) -> Array:
        layout = member(MPSDataLayout, "data_layout", data_layout)
        if (index := integer("image_index", image_index, least=0)) >= self.number_of_images:
            raise ShapeError(f"image_index is {index}, but there are {self.number_of_images}")
        image: Array = self._host_pixels()[index]
        return image.transpose(2, 0, 1) if layout else image

    def _host_pixels(self) -> Array:
        pixels: Array = self.array[_TO_FOUR_AXES[self._rank]]
        return pixels

    def _to_read(self, name: str, command_buffer: MTLCommandBuffer) -> Array:
        """The (N, H, W, C) pixels, for a kernel that is being encoded."""
        return self._pixels

    def _to_write(self, name: str, command_buffer: MTLCommandBuffer) -> Array:
        command_buffer._written.append(self)
        return writable(name, self._pixels)


@cache
def check_pixel_type(dtype: DType) -> None:
    if dtype.name not in _TYPE_NAMES:
        raise DTypeError(
            f"MPSImage: the array has type {dtype}, but must have a float type, "
            "or uint8 or uint16 for numbers from 0 to 1"
        )


def _format_of(dtype: DType) -> MPSImageFeatureChannelFormat | None:
    return _FORMATS.get(dtype.name)


@lru_cache(maxsize=256)
def bytes_of(shape: Shape, dtype: DType) -> int:
    """The size of an image. It raises for one that is too large."""
    return TensorSpec(shape, dtype).nbytes


def new_pixels(shape: Shape, dtype: DType, make: Callable[..., Array] = np.zeros) -> Array:
    return np.ndarray(shape, dtype, aligned_bytes(bytes_of(shape, dtype), make))


def image_like(source: MPSImage, pixels: Array) -> MPSImage:
    """An image of (N, H, W, C) pixels, without the axes of one element that `source` lacks too."""
    if source._rank == 4 or len(pixels) != 1:
        return MPSImage(pixels)
    return MPSImage(pixels[0, ..., 0] if (source._rank, pixels.shape[3]) == (2, 1) else pixels[0])


def precision(*arrays: Data) -> DType:
    """The type to compute in, so that no array loses anything."""
    types = {as_dtype("an image", a.dtype) if is_float(a.dtype) else FLOAT32 for a in arrays}
    return types.pop() if len(types) == 1 else FLOAT64 if FLOAT64 in types else FLOAT32


def values_in(pixels: Array) -> Data:
    """The same memory, as the numbers that the pixels stand for."""
    return Quantized(pixels, 1 / np.iinfo(pixels.dtype).max) if pixels.dtype.kind == "u" else pixels


def read(encoder: Encoder, pixels: Array, dtype: DType) -> Data:
    """The pixels as an input that makes an operation compute in `dtype`. Integers need no copy."""
    is_widened_in_registers = pixels.dtype.kind == "u" and dtype == FLOAT32
    return (
        values_in(pixels) if is_widened_in_registers else encoder.as_type(values_in(pixels), dtype)
    )


def margins(first: Sequence[int], sizes: Sequence[int], shape: Shape) -> Pads:
    """The widths that pad or crop an image to so many rows and columns, from a first (y, x)."""
    axes = zip(first, sizes, shape[1:3], strict=True)
    return (0, 0), *((-at, at + wanted - size) for at, wanted, size in axes), (0, 0)


def region(
    encoder: Encoder,
    pixels: Array,
    first: Sequence[int],
    sizes: Sequence[int],
    edge_mode: MPSImageEdgeMode,
) -> Array:
    """So many rows and columns from a first (y, x): a view or, if some lie outside, a copy."""
    widths = margins(first, sizes, pixels.shape)
    if max(flat(widths)) <= 0:
        (y, x), (height, width) = first, sizes
        return pixels[:, y : y + height, x : x + width]
    values = values_in(pixels)
    (padded,) = encoder.add(Pad(values, widths, mode=PADDING_MODES[edge_mode]), values)
    copy: Array = bare(padded)
    return copy
