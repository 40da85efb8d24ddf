"""The bases of the kernels that turn one or two images into another."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tilewright.compat._members import member
from tilewright.compat.mps import images
from tilewright.compat.mps.devices import MTLCommandBuffer, instance
from tilewright.compat.mps.encoding import Argument, Encoder
from tilewright.compat.mps.enums import MPSImageEdgeMode
from tilewright.compat.mps.images import MPSImage, MPSImageAllocator, MPSImageDescriptor
from tilewright.compat.mps.kernel import MPSKernel
from tilewright.compat.mps.regions import (
    MPSOffset,
    MPSRectNoClip,
    NSUIntegerMax,
    as_offset,
    as_region,
    crop,
    unsigned,
)
from tilewright.compat.mps.settings import Setting
from tilewright.errors import ArgumentError, ShapeError
from tilewright.operations.elements import DType
from tilewright.operations.intake import Array
from tilewright.operations.parameters import integer, show
from tilewright.operations.specs import Shape
from tilewright.planning.plans import primitives
from tilewright.runtime.residence import lodge


def _channel_offset(name: str, value: Any) -> int:
    if (offset := integer(name, value, least=0)) % 4:
        raise ArgumentError(f"{name} must be a multiple of 4, got {offset}")
    return offset


_edge_mode = partial(member, MPSImageEdgeMode)


class _Destination(NamedTuple):
    """A destination that a kernel makes itself, and the settings that go with it."""

    shape: Shape
    dtype: DType
    settings: dict[str, Any]


class ImageKernel(MPSKernel):
    """The base of the kernels on images, which see each as (N, H, W, C) of the chosen channels."""

    clip_rect = Setting(as_region, MPSRectNoClip)
    # What makes the destinations that are not given. With None they are ordinary images.
    destination_image_allocator: MPSImageAllocator | None = None

    _source_count: ClassVar[int]
    encode: Callable[..., MPSImage]

    def destination_image_descriptor(
        self, source_images: Sequence[Any], source_states: Sequence[Any] | None = None
    ) -> MPSImageDescriptor:
        """The destination that the kernel would make. It sets the offsets to suit that."""
        if not isinstance(source_images, list | tuple) or len(source_images) != self._source_count:
            raise ArgumentError(
                f"{self._name}: source_images must be a list of {self._source_count}, "
                f"got {show(source_images)}"
            )
        inputs = [MPSImage._of(f"{self._name}: a source", image) for image in source_images]
        suggested = MPSImageDescriptor._like(*self._destination(inputs))
        if (amend := self._custom_padding()) is None:
            return suggested
        chosen = amend(inputs, source_states, self, suggested)
        return instance(MPSImageDescriptor, f"{self._name}: the padding policy's result", chosen)

    # What a subclass says of itself.

    def _sources(self, *pixels: Array) -> list[Array]:
        return list(pixels)

    def _constants(self) -> Sequence[Argument]:
        """The arrays, such as weights, that `_add` gets after the sources."""
        return ()

    def _first_channel(self) -> int:
        """The index of the first channel that is written in the destination."""
        return 0

    def _result_shape(self, *sources: Array) -> Shape:
        """The images, rows and columns of a destination that the kernel makes itself."""
        raise NotImplementedError

    def _result_settings(self, *sources: Array) -> dict[str, Any]:
        """The settings that the kernel takes on when it makes a destination."""
        return {}

    def _result_channels(self, *sources: Array) -> int:
        return int(sources[0].shape[3])

    def _result_type(self, *sources: Array) -> DType:
        return images.precision(*sources)

    def _writes_all(self) -> bool:
        """Whether the kernel fills a destination that it makes."""
        return self.clip_rect == MPSRectNoClip and not self._first_channel()

    def _padding_method(self) -> Hashable:
        return None

    def _custom_padding(self) -> Callable[..., object] | None:
        """The function of a policy that amends the kernel's own choice of a destination."""
        return None

    def _add(self, encoder: Encoder, destination: Array, *sources: Any) -> None:
        raise NotImplementedError

    # How it is then encoded.

    def _encode(self, command_buffer: MTLCommandBuffer, result: Any, *given: Any) -> MPSImage:
        with self._encoding(command_buffer):
            name = f"{type(self).__name__}: a source"
            inputs = [MPSImage._of(name, image) for image in given]
            pixels = [image._to_read(name, command_buffer) for image in inputs]
            if result is None:
                result = self._new_image(command_buffer, inputs)
            name = f"{type(self).__name__}: the destination"
            destination = MPSImage._of(name, result, is_result=True)
            target = destination._to_write(name, command_buffer)
            for constant in (constants := self._constants()):
                if isinstance(constant, np.ndarray) and not constant.flags.writeable:  # its own
                    lodge(constant, self._device._engine)
            self._record(command_buffer, self._add_whole, [target], [*pixels, *constants])
        return destination

    def _add_whole(self, encoder: Encoder, destination: Array, *arrays: Any) -> None:
        pixels, constants = arrays[: self._source_count], arrays[self._source_count :]
        sources = self._sources(*pixels)
        first, count = self._first_channel(), self._result_channels(*sources)
        if destination.shape[3] < first + count:
            raise ShapeError(
                f"{self._name} writes {count} channels from channel {first}, "
                f"but the destination has {destination.shape[3]}"
            )
        self._add(encoder, destination[..., first : first + count], *sources, *constants)

    def _run(self, result: Any, *given: Any) -> Array:
        """Encode and commit, and return the destination's array."""
        command_buffer = self._new_command_buffer()
        if result is None:
            given = tuple(MPSImage._of(f"{self._name}: a source", image) for image in given)
            # A user's subclass may clip in its own `encode`.
            is_filled = "_kind" in vars(type(self)) and self._writes_all()
            result = self._new_plain_image(given, np.empty if is_filled else np.zeros)
        destination = MPSImage._of(f"{self._name}: the destination", result, is_result=True)
        self.encode(command_buffer, *given, destination)
        command_buffer.commit()
        return destination.array

    def _new_image(self, command_buffer: MTLCommandBuffer, inputs: list[MPSImage]) -> MPSImage:
        if (allocator := self.destination_image_allocator) is None:
            return self._new_plain_image(inputs, np.zeros)
        if not callable(getattr(allocator, "image", None)):
            raise ArgumentError(
                f"{self._name}.destination_image_allocator must follow MPSImageAllocator, "
                f"got {show(allocator)}"
            )
        image = allocator.image(command_buffer, self.destination_image_descriptor(inputs), self)
        return instance(MPSImage, f"{self._name}: the allocator's result", image)

    def _new_plain_image(self, inputs: Sequence[MPSImage], make: Callable[..., Array]) -> MPSImage:
        if self._custom_padding() is None:
            pixels = images.new_pixels(*self._destination(inputs), make)
        else:
            pixels = images.new_pixels(*self.destination_image_descriptor(inputs)._form())
        return images.image_like(inputs[0], pixels)

    def _destination(self, inputs: Sequence[MPSImage]) -> tuple[Shape, DType]:
        """The shape and the type of the destination to make. It sets the offsets to suit that."""
        forms = [(image._shape, image._dtype) for image in inputs]
        key = (_Destination, self._padding_method(), *self._key(), *forms)
        if (chosen := primitives.get(key)) is None:
            blanks = (np.broadcast_to(np.zeros((), dtype), shape) for shape, dtype in forms)
            sources = self._sources(*blanks)
            channels = self._first_channel() + self._result_channels(*sources)
            shape, dtype = (*self._result_shape(*sources), channels), self._result_type(*sources)
            chosen = _Destination(shape, dtype, self._result_settings(*sources))
            primitives.put(key, chosen)
        vars(self).update(chosen.settings)
        return chosen.shape, chosen.dtype

    def _encode_batch(
        self, command_buffer: MTLCommandBuffer, **columns: Sequence[Any] | None
    ) -> list[MPSImage]:
        """Call `encode` for each row of arguments, adding nothing unless all rows are right."""
        rows = self._rows(**columns)
        with self._encoding(command_buffer):
            return [self.encode(command_buffer, **row) for row in rows]

    def _rows(self, **columns: Sequence[Any] | None) -> list[dict[str, Any]]:
        """The arguments for each image of a batch, from a list for each argument that is given."""
        lists = {name: column for name, column in columns.items() if column is not None}
        lengths = {n: len(c) if isinstance(c, list | tuple) else None for n, c in lists.items()}
        if len(set(lengths.values())) != 1 or None in lengths.values():
            raise ArgumentError(f"{self._name}.encode_batch needs lists of one length: {lengths}")
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]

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
    _source_count = 1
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
        return self._run(out, source)

    def _add(self, encoder: Encoder, destination: Array, *sources: Any) -> None:
        if (target := crop(destination, self.clip_rect)).size:
            source = self._images("the source", sources[0], self.offset.z, len(target))
            self._fill(encoder, target, source, *sources[1:])

    def _fill(self, encoder: Encoder, target: Array, source: Array, *constants: Any) -> None:
        """Add the work for the pixels that `clip_rect` lets through, from as many images."""
        raise NotImplementedError

    def _image_count(self, source: Array) -> int:
        """The number of images in a destination that the kernel makes."""
        return self.clip_rect.origin.z + max(1, len(source) - self.offset.z)

    def _under(self, encoder: Encoder, target: Array, source: Array) -> Array:
        """The pixel of the source for each of the target, by `offset` and `edge_mode`."""
        first = self.offset.y, self.offset.x
        return images.region(encoder, source, first, target.shape[1:3], self.edge_mode)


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


class BinaryKernel(ImageKernel):
    _source_count = 2
    primary_offset = Setting(as_offset, MPSOffset())
    secondary_offset = Setting(as_offset, MPSOffset())
    primary_edge_mode = Setting(_edge_mode, MPSImageEdgeMode.zero)
    secondary_edge_mode = Setting(_edge_mode, MPSImageEdgeMode.zero)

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
        return self._run(out, primary, secondary)


class MPSBinaryImageKernel(BinaryKernel):
    """The base of the image filters with two sources. Images take the place of their textures."""


class MPSCNNBinaryKernel(BinaryKernel):
    """The base of the neural-network kernels with two sources."""

    primary_source_feature_channel_offset = Setting(_channel_offset, 0)
    secondary_source_feature_channel_offset = Setting(_channel_offset, 0)
    primary_source_feature_channel_max_count = Setting(unsigned, NSUIntegerMax)
    secondary_source_feature_channel_max_count = Setting(unsigned, NSUIntegerMax)
    destination_feature_channel_offset = Setting(_channel_offset, 0)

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
