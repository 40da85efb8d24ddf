"""Images that live only within one command buffer, and share its memory."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from tilewright.compat.mps.devices import MTLCommandBuffer, instance
from tilewright.compat.mps.images import (
    MPSImage,
    MPSImageAllocator,
    MPSImageDescriptor,
    bytes_of,
    check_pixel_type,
)
from tilewright.errors import ArgumentError
from tilewright.operations.intake import Array
from tilewright.operations.parameters import integer


class MPSTemporaryImage(MPSImage):
    """An image that only kernels can read, and only `read_count` times.

    It gets its memory when a kernel first writes it. Pixels that none writes are undefined.
    """

    def __init__(
        self, command_buffer: MTLCommandBuffer, image_descriptor: MPSImageDescriptor
    ) -> None:
        instance(MTLCommandBuffer, "MPSTemporaryImage: command_buffer", command_buffer)
        instance(MPSImageDescriptor, "MPSTemporaryImage: image_descriptor", image_descriptor)
        command_buffer._require_open("MPSTemporaryImage")
        (self._shape, self._dtype), self._rank = image_descriptor._form(), 4
        check_pixel_type(self._dtype)
        self._bytes = bytes_of(self._shape, self._dtype)
        self._command_buffer, self._read_count = command_buffer, 1
        self._block: Array | None = None
        command_buffer._temporaries.append(self)

    @staticmethod
    def default_allocator() -> MPSImageAllocator:
        return _Allocator()

    @staticmethod
    def prefetch_storage(
        command_buffer: MTLCommandBuffer, image_descriptor_list: Iterable[MPSImageDescriptor]
    ) -> None:
        """Take a hint that is not needed: a queue keeps the memory from one buffer for the next."""

    @property
    def read_count(self) -> int:
        """How many more kernels may read the image. At 0, other images may take its memory."""
        return self._read_count

    @read_count.setter
    def read_count(self, value: int) -> None:
        count = integer("MPSTemporaryImage.read_count", value, least=0)
        if count and not self._read_count:
            raise ArgumentError(f"{self} is gone, so its read_count cannot rise from 0 to {count}")
        self._read_count = count
        if not count and self._block is not None:
            self._command_buffer._own_heap().give_back(self._block)
            self._block = None
            del self._pixels

    @property
    def array(self) -> Array:
        raise ArgumentError(f"only kernels can use {self}; keep a result in an MPSImage")

    def _to_read(self, name: str, command_buffer: MTLCommandBuffer) -> Array:
        self._require_alive(name, command_buffer)
        if self._block is None:
            raise ArgumentError(f"{name} is {self}, which no kernel has written")
        command_buffer._being_read[self] = None
        return self._pixels

    def _to_write(self, name: str, command_buffer: MTLCommandBuffer) -> Array:
        self._require_alive(name, command_buffer)
        if self._block is None:
            self._block = command_buffer._own_heap().take(self._bytes)
            self._pixels = np.ndarray(self._shape, self._dtype, self._block)
        return self._pixels

    def _require_alive(self, name: str, command_buffer: MTLCommandBuffer) -> None:
        if command_buffer is not self._command_buffer:
            raise ArgumentError(f"{name} is {self}, which belongs to another command buffer")
        if not self._read_count:
            raise ArgumentError(
                f"{name} is {self}, whose read_count has reached 0. Before its first use, set "
                "read_count to the number of kernels that read it."
            )

    def __repr__(self) -> str:
        label = "" if self.label is None else f" {self.label!r}"
        return f"<MPSTemporaryImage{label} of shape {self._shape} and type {self._dtype}>"


class _Allocator:
    def image(
        self, command_buffer: MTLCommandBuffer, descriptor: MPSImageDescriptor, kernel: Any
    ) -> MPSImage:
        return MPSTemporaryImage(command_buffer, descriptor)
