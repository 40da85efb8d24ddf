"""bfloat16 through DLPack, which NumPy refuses: it is given the same bits as uint16."""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.operations.elements import bfloat16
from tilewright.operations.pytorch import resolved

UNSIGNED, BFLOAT = 1, 4  # DLPack's codes for kinds of type
# Where the type lies in each kind of capsule: past any header, the data, the device and the rank.
_TYPE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 32 + 20}

capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Relabelled:
    def __init__(self, source: Any) -> None:
        self._source, self.is_bfloat16 = source, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._source.__dlpack__(**options)
        if (name := capsule_name(capsule)) in _TYPE_OFFSETS:
            address = capsule_pointer(capsule, name) + _TYPE_OFFSETS[name]
            kind_and_bits = (ctypes.c_uint8 * 2).from_address(address)
            if tuple(kind_and_bits) == (BFLOAT, 16):
                kind_and_bits[0], self.is_bfloat16 = UNSIGNED, True
        return capsule


def from_dlpack(source: Any) -> NDArray[Any]:
    """`np.from_dlpack`, for bfloat16 too."""
    relabelled: Any = _Relabelled(resolved(source))
    array = np.from_dlpack(relabelled)
    return array.view(bfloat16()) if relabelled.is_bfloat16 else array
