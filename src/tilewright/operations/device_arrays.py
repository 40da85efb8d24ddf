"""Arrays in a GPU's memory, as DLPack or the CUDA array interface hands them over.

NumPy makes and unwraps the capsules, since their destructors have to be native code. It is told
that the memory is the host's, and the arrays that it makes on the way are never read.
"""

from __future__ import annotations

import ctypes
import importlib
from enum import IntEnum
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import ArgumentError, DTypeError
from tilewright.operations.dlpack import BFLOAT, UNSIGNED, capsule_name, capsule_pointer
from tilewright.operations.elements import DType, bfloat16, is_bfloat16
from tilewright.operations.pytorch import exporting, is_negated, resolved

# All of Tilewright's work is on CUDA's legacy default stream. This is both DLPack's number for it
# and the driver's handle.
LEGACY_STREAM = 1
_READ_ONLY = 1  # among the flags of a versioned capsule


class DeviceType(IntEnum):
    CPU = 1
    CUDA = 2
    CUDA_MANAGED = 13


class _Tensor(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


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
    ) -> None:
        self.shape, self.strides, self.dtype = shape, strides, dtype  # the strides are in bytes
        self._ordinal, self._address = ordinal, address
        self._owner, self._is_writable = owner, is_writable
        self._stream = stream  # another one, on which work on the array may be pending

    @property
    def device(self) -> str:
        """The name of its engine, such as "cuda:0"."""
        return f"cuda:{self._ordinal}"

    def _overlaps(self, other: DeviceView, *, exactly: bool = False) -> bool:
        """Whether they share an element or, by default, a range of addresses."""
        test: Any = np.shares_memory if exactly else np.may_share_memory
        return bool(test(self._phantom(), other._phantom()))

    def _capsule(self, **options: Any) -> Any:
        capsule = self._phantom().__dlpack__(**options)
        tensor, _ = _contents(capsule)
        tensor.device_type, tensor.device = DeviceType.CUDA, self._ordinal
        if is_bfloat16(self.dtype):
            tensor.code = BFLOAT
        return capsule

    def _phantom(self) -> NDArray[Any]:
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


def gpu_of(value: Any) -> int | None:
    """The number of the GPU that an array lies on, if it does."""
    if type(value) is np.ndarray:
        return None
    if isinstance(value, DeviceView):
        return value._ordinal
    if (interface := _array_interface(value)) is not None:
        return _gpu_at(interface["data"][0])
    try:
        kind, ordinal = value.__dlpack_device__()
    except (AttributeError, TypeError, ValueError, BufferError, RuntimeError):
        return None  # reading it as an array of the host's will say what is wrong
    return int(ordinal) if kind in (DeviceType.CUDA, DeviceType.CUDA_MANAGED) else None


def borrow(name: str, value: Any) -> DeviceView:
    """Another library's array, to read."""
    if isinstance(value, DeviceView):
        return value
    try:
        if (interface := _array_interface(value)) is not None:
            return _view_by_interface(value, interface)
        with exporting(value):
            return _Loan(resolved(value)).view()
    except (TypeError, ValueError, LookupError, BufferError, RuntimeError) as error:
        raise DTypeError(f"{name} ({type(value).__name__}) cannot be read: {error}") from error


def borrow_writable(name: str, value: Any) -> DeviceView:
    """Another library's array, to write."""
    if is_negated(value):
        raise DTypeError(f"{name} must be an array to write in, got a negated view of a tensor")
    if not (view := borrow(name, value))._is_writable:
        raise ArgumentError(f"{name} is read-only")
    return view


def _gpu_at(address: int) -> int:
    """The interface names no GPU, so the driver is asked. An empty array may have no address."""
    return importlib.import_module("tilewright.cuda.driver").gpu_at(address) if address else 0


def _array_interface(value: Any) -> Any:
    """The CUDA array interface of an array that has no DLPack, or else None."""
    if hasattr(value, "__dlpack__"):
        return None
    return getattr(value, "__cuda_array_interface__", None)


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
    phantom = np.asarray(SimpleNamespace(__array_interface__=layout))
    _check_alignment(phantom)
    ordinal, place = _gpu_at(address), (address, phantom.shape, phantom.strides)
    other_stream = None if stream == LEGACY_STREAM else stream
    return DeviceView(ordinal, *place, dtype, value, not is_read_only, other_stream)


def _check_alignment(phantom: NDArray[Any]) -> None:
    if not phantom.size:
        return
    if (address := phantom.ctypes.data) % phantom.itemsize:
        raise BufferError(f"its address {address:#x} is no multiple of an element's size")
    pairs = zip(phantom.shape, phantom.strides, strict=True)
    if any(size > 1 and stride % phantom.itemsize for size, stride in pairs):
        raise BufferError(f"its strides {phantom.strides} are no multiples of an element's size")


class _Loan:
    """Shows NumPy a GPU's capsule as one of the host's, and holds what NumPy makes of it.

    The lender makes our stream wait for the array's values.
    """

    def __init__(self, source: Any) -> None:
        self._source = source

    def view(self) -> DeviceView:
        disguised: Any = self
        self._array = np.from_dlpack(disguised)
        tensor = self._tensor
        tensor.device_type, tensor.device, tensor.code = self._labels  # for the lender's deleter
        dtype = bfloat16() if tensor.code == BFLOAT else self._array.dtype
        address, shape, strides = self._array.ctypes.data, self._array.shape, self._array.strides
        _check_alignment(self._array)
        return DeviceView(tensor.device, address, shape, strides, dtype, self, self._is_writable)

    def __dlpack__(self, **options: Any) -> Any:
        version = {key: options[key] for key in options.keys() & {"max_version"}}
        capsule = self._source.__dlpack__(stream=LEGACY_STREAM, **version)
        self._tensor, flags = tensor, _ = _contents(capsule)
        if tensor.device_type not in (DeviceType.CUDA, DeviceType.CUDA_MANAGED):
            raise BufferError(f"it claims a GPU, but exports device type {tensor.device_type}")
        self._labels = tensor.device_type, tensor.device, tensor.code
        self._is_writable = not flags & _READ_ONLY
        tensor.device_type, tensor.device = DeviceType.CPU, 0
        if (tensor.code, tensor.bits) == (BFLOAT, 16):
            tensor.code = UNSIGNED
        return capsule


def _contents(capsule: Any) -> tuple[_Tensor, int]:
    """The tensor in a capsule, in place, and its flags."""
    name = capsule_name(capsule)
    if name == b"dltensor":
        return _Tensor.from_address(capsule_pointer(capsule, name)), 0
    if name != b"dltensor_versioned":
        raise BufferError(f"its capsule is named {name!r}, so it is used up or not DLPack's")
    managed = _Versioned.from_address(capsule_pointer(capsule, name))
    if managed.major != 1:
        raise BufferError(f"it exports version {managed.major} of DLPack, and only 1 is known")
    return managed.tensor, managed.flags
