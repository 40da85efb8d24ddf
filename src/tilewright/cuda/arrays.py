"""The arrays that the engine makes on a GPU."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NoReturn

import numpy as np

from tilewright.cuda.device import Device
from tilewright.cuda.driver import Driver
from tilewright.errors import DTypeError
from tilewright.operations.device_arrays import DeviceView, as_stream
from tilewright.operations.dlpack import DeviceType
from tilewright.operations.intake import Array
from tilewright.operations.parameters import show
from tilewright.operations.specs import TensorSpec, dense
from tilewright.runtime.arrays import allocator, copy_as, lies_as, memory_of, placement, view_as

_NO_WAITING = -1  # in place of a stream: the consumer sees to the order itself


class DeviceArray(DeviceView):
    """A result on a GPU. `torch.from_dlpack` and `cupy.from_dlpack` take it without a copy."""

    def __init__(self, device: Device, spec: TensorSpec) -> None:
        self._device, self._spec = device, spec
        size, offset, strides = _room(spec)
        self._block = block = device.pool.take(size)
        ordinal, address = device.driver.ordinal, block.address + offset
        super().__init__(ordinal, address, spec.shape, strides, spec.dtype, block)

    def to_numpy(self) -> Array:
        """A copy in the host's memory."""
        array = allocator(dense(self._spec))()
        self._copy_to(array)
        return array

    def __dlpack_device__(self) -> tuple[DeviceType, int]:
        return DeviceType.CUDA, self._ordinal

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """A DLPack capsule. The consumer's `stream` is made to wait for the values."""
        version: dict[str, Any] = {} if max_version is None else {"max_version": max_version}
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            if dl_device[0] != DeviceType.CPU or copy is False:
                raise BufferError(f"{self} cannot be shared with DLPack's device {dl_device}")
            return self.to_numpy().__dlpack__(**version)
        if copy:
            raise BufferError(f"{self} is exported only as it is: let the consumer copy it")
        if stream is not None and (type(stream) is not int or stream == 0 or stream < _NO_WAITING):
            raise ValueError(f"stream must be None, -1 or a positive integer, got {show(stream)}")
        self._block.borrowers.add(stream := as_stream(stream))
        if stream != _NO_WAITING:
            with self._device.driver as driver:
                driver.hold_back(stream)
        return self._capsule(**version)

    def __array__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise DTypeError(f"{self} is not in the host's memory: copy it there with .to_numpy()")

    def __reduce__(self) -> NoReturn:
        raise DTypeError(f"{self} cannot be pickled or copied: use .to_numpy()")

    def _copy_to(self, target: Array) -> None:
        if self._spec.size:
            with self._device.driver as driver:
                copy_out(driver, target, self._address, self._spec)


@lru_cache(maxsize=1024)
def _room(spec: TensorSpec) -> tuple[int, int, tuple[int, ...]]:
    """The span of an array, the offset of its first element and its strides, in bytes."""
    return spec.span * spec.dtype.itemsize, *placement(spec)


def upload(device: Device, array: Array, spec: TensorSpec) -> DeviceArray:
    """A dense copy, with the type and the memory order of the spec."""
    copy = DeviceArray(device, spec := dense(spec))
    if spec.size:
        source = array if lies_as(array, spec) else copy_as("an array", array, spec)
        with device.driver:
            copy_in(device.driver, copy._address, source)
    return copy


def copy_in(driver: Driver, address: int, array: Array) -> None:
    """Copy an array, gaps and all, so that its first element comes to an address."""
    memory, first = memory_of(array)
    driver.upload(address - first, memory)


def copy_out(driver: Driver, target: Array, address: int, spec: TensorSpec) -> None:
    """Fill an array from one that lies as the spec says, with its first element at an address."""
    first = placement(spec)[0]
    if not first and spec.span == spec.size and lies_as(target, spec):
        driver.download(target, address)
    else:
        driver.download(
            memory := np.empty(spec.span * spec.dtype.itemsize, np.uint8), address - first
        )
        target[...] = view_as(spec, memory)
