"""DLPack's structures, and how NumPy is brought to import the tensors that it would refuse.

NumPy unwraps every capsule, since a capsule's destructor has to be native code.
"""

from __future__ import annotations

import ctypes
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.operations.elements import bfloat16
from tilewright.operations.pytorch import resolved

UNSIGNED, BFLOAT = 1, 4  # DLPack's codes for kinds of type
_READ_ONLY = 1  # among the flags of a versioned capsule

capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class DeviceType(IntEnum):
    CPU = 1
    CUDA = 2
    CUDA_MANAGED = 13


GPU_TYPES = (DeviceType.CUDA, DeviceType.CUDA_MANAGED)


class _Tensor(ctypes.Structure):
    """The leading fields of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _Versioned(ctypes.Structure):
    """A DLManagedTensorVersioned."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def contents(capsule: Any) -> tuple[_Tensor, int]:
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


class Imported:
    """Another library's tensor as a NumPy `array`, which keeps the memory alive.

    While NumPy reads the capsule, bfloat16 is labelled as uint16. A `stream` says that the tensor
    lies on a GPU, and is made to wait for its values. The capsule is then labelled as the host's,
    and `array` must never be read.
    """

    def __init__(self, source: Any, stream: int | None = None) -> None:
        self._source, self._stream = resolved(source), stream
        exporter: Any = self
        array = np.from_dlpack(exporter)
        tensor = self._tensor
        tensor.device_type, tensor.device, tensor.code = self._labels  # for the owner's deleter
        self.array: NDArray[Any] = array.view(bfloat16()) if tensor.code == BFLOAT else array
        self.device: int = tensor.device

    def __dlpack__(self, **options: Any) -> Any:
        if self._stream is not None:
            version = {key: options[key] for key in options.keys() & {"max_version"}}
            options = {"stream": self._stream, **version}
        capsule = self._source.__dlpack__(**options)
        self._tensor, flags = tensor, _ = contents(capsule)
        self._labels = tensor.device_type, tensor.device, tensor.code
        self.is_writable = not flags & _READ_ONLY
        if self._stream is not None:
            if tensor.device_type not in GPU_TYPES:
                raise BufferError(f"it claims a GPU, but exports device type {tensor.device_type}")
            tensor.device_type, tensor.device = DeviceType.CPU, 0
        if (tensor.code, tensor.bits) == (BFLOAT, 16):
            tensor.code = UNSIGNED
        return capsule
