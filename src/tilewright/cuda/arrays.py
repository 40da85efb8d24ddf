"""The arrays that the engine makes on a GPU."""

from __future__ import annotations

from typing import Any, NoReturn

import numpy as np

from tilewright.cuda.device import Device
from tilewright.errors import DTypeError
from tilewright.operations.device_arrays import LEGACY_STREAM, DeviceView
from tilewright.operations.dlpack import DeviceType
from tilewright.operations.intake import Array
from tilewright.operations.parameters import show
from tilewright.operations.specs import TensorSpec, dense
from tilewright.runtime.arrays import allocator, copy_as, lies_as, placement, view_as

_NO_WAITING = -1  # in place of a stream: the consumer sees to the order itself


class DeviceArray(DeviceView):
    """A result on a GPU. `torch.from_dlpack` and `cupy.from_dlpack` take it without a copy."""

    def __init__(self, device: Device, spec: TensorSpec) -> None:
        self._device, self._spec = device, spec
        with device.driver.current():
            self._block = block = device.pool.take(spec.span * spec.dtype.itemsize)
        offset, strides = placement(spec)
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
        if stream is not None and stream != LEGACY_STREAM:
            self._block.is_on_other_streams = True
            if stream != _NO_WAITING:
                with self._device.driver.current():
                    self._device.driver.hold_back(stream)
        return self._capsule(**version)

    def __array__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise DTypeError(f"{self} is not in the host's memory: copy it there with .to_numpy()")

    def __reduce__(self) -> NoReturn:
        raise DTypeError(f"{self} cannot be pickled or copied: use .to_numpy()")

    def _copy_to(self, target: Array) -> None:
        spec, driver = self._spec, self._device.driver
        if not spec.size:
            return
        is_direct = spec == dense(spec) and lies_as(target, spec)
        memory = target if is_direct else np.empty(spec.span * spec.dtype.itemsize, np.uint8)
        with driver.current():
            driver.download(memory, self._block.address)
        if not is_direct:
            target[...] = view_as(spec, memory)


def upload(device: Device, array: Array, spec: TensorSpec) -> DeviceArray:
    """A dense copy, with the type and the memory order of the spec."""
    copy = DeviceArray(device, spec := dense(spec))
    if spec.size:
        source = array if lies_as(array, spec) else copy_as("an array", array, spec)
        with device.driver.current():
            device.driver.upload(copy._address, source)
    return copy
