"""Images, and how kernels read and write their pixels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from tilewright.compat._members import member
from tilewright.compat.mps.devices import MTLDevice, instance, sole
from tilewright.compat.mps.encoding import Data, Encoder
from tilewright.compat.mps.enums import MPSImageFeatureChannelFormat
from tilewright.compat.mps.regions import positive
from tilewright.compat.mps.resources import Resource
from tilewright.errors import DTypeError, ShapeError
from tilewright.operations.elements import FLOAT32, FLOAT64, DType, as_dtype, is_float
from tilewright.operations.intake import Array
from tilewright.operations.quantization import Quantized
from tilewright.operations.specs import TensorSpec

_FORMATS = {"uint8": "unorm8", "uint16": "unorm16", "float16": "float16", "float32": "float32"}
_TYPES = {channel_format: dtype for dtype, channel_format in _FORMATS.items()}
_TO_FOUR_AXES: dict[int, Any] = {2: np.s_[None, ..., None], 3: np.s_[None], 4: np.s_[...]}


@dataclass
class MPSImageDescriptor:
    channel_format: MPSImageFeatureChannelFormat | str
    width: int
    height: int
    feature_channels: int
    number_of_images: int = 1

    def _spec(self) -> TensorSpec:
        kind = member(MPSImageFeatureChannelFormat, "channel_format", self.channel_format)
        names = ("number_of_images", "height", "width", "feature_channels")
        shape = [positive(f"MPSImageDescriptor: {name}", getattr(self, name)) for name in names]
        return TensorSpec(shape, _TYPES[kind.name])


class MPSImage(Resource):
    """`MPSImage(array)` views an (N, H, W, C), (H, W, C) or (H, W) array, without a copy.

    `MPSImage(device, image_descriptor)` is a new (N, H, W, C) one, of zeros. As in Metal, uint8
    and uint16 pixels stand for numbers from 0 to 1.
    """

    def __init__(
        self,
        source: Any = None,
        image_descriptor: MPSImageDescriptor | None = None,
        *,
        device: MTLDevice | None = None,
    ) -> None:
        source = sole("MPSImage", source=source, device=device)
        if image_descriptor is not None or isinstance(source, MTLDevice):
            instance(MTLDevice, "MPSImage: what precedes a descriptor", source)
            spec = instance(MPSImageDescriptor, "MPSImage: descriptor", image_descriptor)._spec()
            source = np.zeros(spec.shape, spec.dtype)
        super().__init__(source)
        array = self._array
        self.label: str | None = None
        if array.dtype.name not in (*_FORMATS, "bfloat16", "float64"):
            raise DTypeError(
                f"MPSImage: the array has type {array.dtype}, but must have a float type, "
                "or uint8 or uint16 for numbers from 0 to 1"
            )
        if array.ndim not in _TO_FOUR_AXES:
            raise ShapeError(
                f"MPSImage: the array has shape {array.shape}, but must be (N, H, W, C), "
                "(H, W, C) or (H, W)"
            )
        self._pixels = array[_TO_FOUR_AXES[array.ndim]]

    @property
    def number_of_images(self) -> int:
        return int(self._pixels.shape[0])

    @property
    def height(self) -> int:
        return int(self._pixels.shape[1])

    @property
    def width(self) -> int:
        return int(self._pixels.shape[2])

    @property
    def feature_channels(self) -> int:
        return int(self._pixels.shape[3])

    @property
    def feature_channel_format(self) -> MPSImageFeatureChannelFormat | None:
        """The format of the pixels, or None for bfloat16 and float64, which Metal lacks."""
        name = _FORMATS.get(self._array.dtype.name)
        return None if name is None else MPSImageFeatureChannelFormat[name]


def new_image(shape: tuple[int, ...], dtype: DType, like: MPSImage) -> MPSImage:
    """Zeros of an (N, H, W, C) shape, without the axes of one element that `like` lacks too."""
    pixels = np.zeros(TensorSpec(shape, dtype).shape, dtype)
    if like.array.ndim == 4 or shape[0] != 1:
        return MPSImage(pixels)
    return MPSImage(pixels[0, ..., 0] if (like.array.ndim, shape[3]) == (2, 1) else pixels[0])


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
