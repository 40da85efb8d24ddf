"""Arrays in a GPU's memory, as DLPack or the CUDA array interface hands them over.

NumPy does the arithmetic on addresses and makes the capsules. For that it is given a stand-in: an
array that claims the memory as the host's, and is never read.
"""

from __future__ import annotations

import sys
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright import hooks
from tilewright.errors import ArgumentError, DTypeError
from tilewright.operations.dlpack import BFLOAT, GPU_TYPES, DeviceType, Imported, contents
from tilewright.operations.elements import DType, is_bfloat16
from tilewright.operations.pytorch import (
    current_stream,
    exporting,
    is_negated,
    is_on_gpu,
    plain_float_type,
)

# CUDA's default streams. These are both DLPack's numbers for them and the driver's handles.
LEGACY_STREAM, _PER_THREAD_STREAM = 1, 2


class DeviceView:
    """Where an array lies on a GPU. It keeps `owner`, and so the memory, alive."""

    def __init__(
        self,
        ordinal: int,
        address: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...],
        dtype: DType,
        owner: object,
        is_writable: bool = True,
        stream: int | None = None,
        may_be_reused: bool = False,
    ) -> None:
        self.shape, self.strides, self.dtype = shape, strides, dtype  # the strides are in bytes
        self._ordinal, self._address = ordinal, address
        self._owner, self._is_writable = owner, is_writable
        self._stream = stream  # on which its values become ready; None for Tilewright's own
        # Whether its lender may, once the call returns, touch the memory from some other stream.
        self._may_be_reused = may_be_reused

    @property
    def device(self) -> str:
        """The name of the array's engine, such as "cuda:0"."""
        return f"cuda:{self._ordinal}"

    def _may_overlap(self, other: DeviceView) -> bool:
        return np.may_share_memory(self._stand_in(), other._stand_in())

    def _capsule(self, **options: Any) -> Any:
        capsule = self._stand_in().__dlpack__(**options)
        tensor, _ = contents(capsule)
        tensor.device_type, tensor.device = DeviceType.CUDA, self._ordinal
        if is_bfloat16(self.dtype):
            tensor.code = BFLOAT
        return capsule

    def _stand_in(self) -> NDArray[Any]:
        interface = {
            "version": 3,
            "data": (self._address or self.dtype.itemsize, not self._is_writable),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": "u2" if is_bfloat16(self.dtype) else self.dtype.str,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, view=self))

    def __repr__(self) -> str:
        return f"<{self.dtype} array of shape {self.shape} on {self.device}>"


def as_stream(handle: int | None) -> int:
    """A stream that any thread can name. A thread's own default one is ordered with the legacy."""
    return LEGACY_STREAM if not handle or handle == _PER_THREAD_STREAM else handle


def gpu_of(value: Any) -> int | None:
    """The number of the GPU that an array lies on, if it does."""
    if type(value) is np.ndarray:
        return None
    if isinstance(value, DeviceView):
        return value._ordinal
    if is_on_gpu(value):
        return int(value.get_device())
    if (interface := _array_interface(value)) is not None:
        return _gpu_at(interface["data"][0])
    try:
        kind, ordinal = value.__dlpack_device__()
    except (AttributeError, TypeError, ValueError, BufferError, RuntimeError):
        return None  # reading it as an array of the host's will say what is wrong
    return int(ordinal) if kind in GPU_TYPES else None


def borrow(name: str, value: Any) -> DeviceView:
    """A view of another library's array on a GPU, for reading."""
    if isinstance(value, DeviceView):
        return value
    if (view := _view_of_plain_tensor(value)) is not None:
        return view
    try:
        if (interface := _array_interface(value)) is not None:
            return _view_by_interface(value, interface)
        with exporting(value):
            return _view_by_dlpack(value)
    except (TypeError, ValueError, LookupError, BufferError, RuntimeError) as error:
        raise DTypeError(f"{name} ({type(value).__name__}) cannot be read: {error}") from error


def borrow_writable(name: str, value: Any) -> DeviceView:
    """A view of another library's array on a GPU, for writing."""
    if is_negated(value):
        raise DTypeError(f"{name} must be an array to write in, got a negated view of a tensor")
    if not (view := borrow(name, value))._is_writable:
        raise ArgumentError(f"{name} is read-only")
    return view


def _gpu_at(address: int) -> int:
    """The number of the GPU that holds an address, or 0 for an empty array that has none."""
    return hooks.gpu_at(address) if address else 0


def _array_interface(value: Any) -> Any:
    """The CUDA array interface of an array that has no DLPack, or else None."""
    if hasattr(value, "__dlpack__"):
        return None
    return getattr(value, "__cuda_array_interface__", None)


def _view_of_plain_tensor(value: Any) -> DeviceView | None:
    """A view of a tensor of floats, without the cost of DLPack."""
    if (dtype := plain_float_type(value)) is None or not value.is_cuda:
        return None
    address, size = value.data_ptr(), dtype.itemsize
    if address % size:
        return None
    strides = tuple([stride * size for stride in value.stride()])
    stream = as_stream(current_stream(ordinal := value.get_device()))
    return DeviceView(ordinal, address, tuple(value.shape), strides, dtype, value, True, stream)


def _view_by_dlpack(value: Any) -> DeviceView:
    current = _current_stream_of(value)
    imported = Imported(value, stream := as_stream(current))
    _check_alignment(array := imported.array)
    place = imported.device, array.ctypes.data, array.shape, array.strides
    may_be_reused = current is None or is_negated(value)  # whose copy dies with the view
    return DeviceView(*place, array.dtype, imported, imported.is_writable, stream, may_be_reused)


def _current_stream_of(value: Any) -> int | None:
    """The stream that orders both the work and the memory of an array's library, if it has one."""
    if is_on_gpu(value):
        return current_stream(value.get_device())
    if isinstance(value, getattr(sys.modules.get("cupy"), "ndarray", ())):
        return int(sys.modules["cupy"].cuda.get_current_stream(gpu_of(value)).ptr)
    return None


def _view_by_interface(value: Any, interface: dict[str, Any]) -> DeviceView:
    if interface.get("mask") is not None:
        raise BufferError("it has a mask, which means nothing here")
    (address, is_read_only), dtype = interface["data"], np.dtype(interface["typestr"])
    if not dtype.isnative:
        raise BufferError(f"its type {dtype.str} is byte-swapped")
    if (stream := interface.get("stream")) is not None and (type(stream) is not int or stream < 1):
        raise BufferError(f"its stream is {stream!r}, but must be None or a positive integer")
    layout = {key: interface.get(key) for key in ("shape", "strides", "typestr")}
    layout |= {"version": 3, "data": (address or dtype.itemsize, True)}
    stand_in = np.asarray(SimpleNamespace(__array_interface__=layout))
    _check_alignment(stand_in)
    ordinal, place = _gpu_at(address), (address, stand_in.shape, stand_in.strides)
    return DeviceView(ordinal, *place, dtype, value, not is_read_only, as_stream(stream), True)


def _check_alignment(stand_in: NDArray[Any]) -> None:
    if not stand_in.size:
        return
    if (address := stand_in.ctypes.data) % stand_in.itemsize:
        raise BufferError(f"its address {address:#x} is no multiple of an element's size")
    pairs = zip(stand_in.shape, stand_in.strides, strict=True)
    if any(size > 1 and stride % stand_in.itemsize for size, stride in pairs):
        raise BufferError(f"its strides {stand_in.strides} are no multiples of an element's size")
