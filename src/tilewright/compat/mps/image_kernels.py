"""The bases of the kernels that turn one or two images into another."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tilewright.compat._members import member
from tilewright.compat.mps import images
from tilewright.compat.mps.devices import MTLCommandBuffer
from tilewright.compat.mps.encoding import Encoder
from tilewright.compat.mps.enums import MPSImageEdgeMode
from tilewright.compat.mps.images import MPSImage
from tilewright.compat.mps.kernel import MPSKernel, Setting
from tilewright.compat.mps.regions import (
    MPSOffset,
    MPSRectNoClip,
    NSUIntegerMax,
    as_offset,
    as_region,
    unsigned,
)
from tilewright.errors import ArgumentError, ShapeError
from tilewright.operations.intake import Array
from tilewright.operations.parameters import integer
from tilewright.operations.specs import Shape


def _channel_offset(name: str, value: Any) -> int:
    if (offset := integer(name, value, least=0)) % 4:
        raise ArgumentError(f"{name} must be a multiple of 4, got {offset}")
    return offset


_edge_mode = partial(member, MPSImageEdgeMode)


class ImageKernel(MPSKernel):
    """The base of the kernels on images, which see each as (N, H, W, C) of the chosen channels."""

    clip_rect = Setting(as_region, MPSRectNoClip)

    def _sources(self, *pixels: Array) -> list[Array]:
        return list(pixels)

    def _first_channel(self) -> int:
        """The index of the first channel that is written in the destination."""
        return 0

    def _result_shape(self, *sources: Array) -> Shape:
        """The images, rows and columns of a destination that the kernel makes itself."""
        raise NotImplementedError

    def _result_channels(self, *sources: Array) -> int:
        return int(sources[0].shape[3])

    def _result_type(self, *sources: Array) -> np.dtype[Any]:
        return images.precision(*sources)

    def _add(self, encoder: Encoder, destination: Array, *sources: Array) -> None:
        raise NotImplementedError

    def _encode(self, command_buffer: MTLCommandBuffer, result: Any, *given: Any) -> MPSImage:
        with self._encoding(command_buffer) as encoder:
            inputs = [MPSImage._of(f"{self._name}: a source", image) for image in given]
            sources = self._sources(*(image._pixels for image in inputs))
            first, count = self._first_channel(), self._result_channels(*sources)
            if result is None:
                shape = (*self._result_shape(*sources), first + count)
                result = images.new_image(shape, self._result_type(*sources), like=inputs[0])
            destination = MPSImage._of(f"{self._name}: the destination", result, is_result=True)
            if destination.feature_channels < first + count:
                raise ShapeError(
                    f"{self._name} writes {count} channels from channel {first}, "
                    f"but the destination has {destination.feature_channels}"
                )
            encoder.written.append(destination)
            self._add(encoder, destination._pixels[..., first : first + count], *sources)
        return destination

    def _encode_batch(
        self, command_buffer: MTLCommandBuffer, **columns: Sequence[Any] | None
    ) -> list[MPSImage]:
        """Call `encode` for each row of arguments, adding nothing unless all rows are right."""
        lists = {name: column for name, column in columns.items() if column is not None}
        lengths = {n: len(c) if isinstance(c, list | tuple) else None for n, c in lists.items()}
        if len(set(lengths.values())) != 1 or None in lengths.values():
            raise ArgumentError(f"{self._name}.encode_batch needs lists of one length: {lengths}")
        with self._encoding(command_buffer) as encoder:
            draft = command_buffer.command_queue.make_command_buffer()
            rows = [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
            results = [self.encode(draft, **row) for row in rows]  # type: ignore[attr-defined]
            encoder.steps, encoder.written = draft._steps, draft._written
        return results

    def _channels(self, pixels: Array, first: int, most: int) -> Array:
        chosen = pixels[..., first : first + most]
        if not chosen.shape[3]:
            raise ShapeError(
                f"{self._name}: a source has {pixels.shape[3]} channels, and at most {most} "
                f"from channel {first} leave none"
            )
        return chosen

    def _images(self, name: str, pixels: Array, first: int, count: int) -> Array:
        if first + count > len(pixels):
            raise ShapeError(
                f"{self._name}: clip_rect takes {count} images from image {first} of {name}, "
                f"which has {len(pixels)}"
            )
        return pixels[first : first + count]


class UnaryKernel(ImageKernel):
    offset = Setting(as_offset, MPSOffset())
    edge_mode = Setting(_edge_mode, MPSImageEdgeMode.zero)

    def encode(
        self, command_buffer: MTLCommandBuffer, source_image: Any, destination_image: Any = None
    ) -> MPSImage:
        """Add the work with the present settings. Returns the destination, given or new."""
        return self._encode(command_buffer, destination_image, source_image)

    def encode_batch(
        self,
        command_buffer: MTLCommandBuffer,
        source_images: Sequence[Any],
        destination_images: Sequence[Any] | None = None,
    ) -> list[MPSImage]:
        return self._encode_batch(
            command_buffer, source_image=source_images, destination_image=destination_images
        )

    def __call__(self, source: Any, *, out: Any = None) -> Array:
        """Run at once, and return the destination's array."""
        with self._at_once() as command_buffer:
            return self.encode(command_buffer, source, out).array


class MPSUnaryImageKernel(UnaryKernel):
    """The base of the image filters. Images take the place of their textures."""


class MPSCNNKernel(UnaryKernel):
    """The base of the neural-network kernels with one source."""

    source_feature_channel_offset = Setting(_channel_offset, 0)
    source_feature_channel_max_count = Setting(unsigned, NSUIntegerMax)
    destination_feature_channel_offset = Setting(_channel_offset, 0)

    def _sources(self, *pixels: Array) -> list[Array]:
        first, most = self.source_feature_channel_offset, self.source_feature_channel_max_count
        return [self._channels(pixels[0], first, most)]

    def _first_channel(self) -> int:
        return self.destination_feature_channel_offset


class MPSCNNBinaryKernel(ImageKernel):
    """The base of the neural-network kernels with two sources."""

    primary_offset = Setting(as_offset, MPSOffset())
    secondary_offset = Setting(as_offset, MPSOffset())
    primary_edge_mode = Setting(_edge_mode, MPSImageEdgeMode.zero)
    secondary_edge_mode = Setting(_edge_mode, MPSImageEdgeMode.zero)
    primary_source_feature_channel_offset = Setting(_channel_offset, 0)
    secondary_source_feature_channel_offset = Setting(_channel_offset, 0)
    primary_source_feature_channel_max_count = Setting(unsigned, NSUIntegerMax)
    secondary_source_feature_channel_max_count = Setting(unsigned, NSUIntegerMax)
    destination_feature_channel_offset = Setting(_channel_offset, 0)

    def encode(
        self,
        command_buffer: MTLCommandBuffer,
        primary_image: Any,
        secondary_image: Any,
        destination_image: Any = None,
    ) -> MPSImage:
        """Add the work with the present settings. Returns the destination, given or new."""
        return self._encode(command_buffer, destination_image, primary_image, secondary_image)

    def encode_batch(
        self,
        command_buffer: MTLCommandBuffer,
        primary_images: Sequence[Any],
        secondary_images: Sequence[Any],
        destination_images: Sequence[Any] | None = None,
    ) -> list[MPSImage]:
        return self._encode_batch(
            command_buffer,
            primary_image=primary_images,
            secondary_image=secondary_images,
            destination_image=destination_images,
        )

    def __call__(self, primary: Any, secondary: Any, *, out: Any = None) -> Array:
        """Run at once, and return the destination's array."""
        with self._at_once() as command_buffer:
            return self._encode(command_buffer, out, primary, secondary).array

    def _sources(self, *pixels: Array) -> list[Array]:
        primary = self._channels(
            pixels[0],
            self.primary_source_feature_channel_offset,
            self.primary_source_feature_channel_max_count,
        )
        secondary = self._channels(
            pixels[1],
            self.secondary_source_feature_channel_offset,
            self.secondary_source_feature_channel_max_count,
        )
        return [primary, secondary]

    def _first_channel(self) -> int:
        return self.destination_feature_channel_offset
