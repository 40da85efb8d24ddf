"""Buffers that only kernels write and read, and which therefore stay on a GPU between calls.

Such a buffer is a dense array of the host's, alone in its allocation. While it is lodged on a GPU,
it and its views only stand for places in its copy there.
"""

from __future__ import annotations

import weakref
from typing import NamedTuple

from tilewright.operations.device_arrays import DeviceView
from tilewright.operations.intake import Array
from tilewright.runtime.engine import DeviceEngine, Engine
from tilewright.runtime.overlap import allocation_of


class _Lodged(NamedTuple):
    engine: DeviceEngine
    copy: DeviceView
    start: int  # the buffer's address on the host
    lifetime: object  # of the buffer's allocation, whose end drops the entry


_lodged: dict[int, _Lodged] = {}  # by the identity of the allocation


def lodge(buffer: Array, engine: Engine) -> None:
    """Move a buffer to the memory that an engine computes in."""
    if _lodged and lodged_view(buffer, engine.name) is not None:
        return
    recall(buffer)
    if isinstance(engine, DeviceEngine) and buffer.size:
        key = id(allocation := allocation_of(buffer))
        lifetime = weakref.ref(allocation, lambda _: _lodged.pop(key, None))
        _lodged[key] = _Lodged(engine, engine.upload(buffer), buffer.ctypes.data, lifetime)


def recall(buffer: Array) -> None:
    """Move a buffer back to the host, if it is lodged."""
    if _lodged and (lodged := _lodged.get(key := id(allocation_of(buffer)))):
        if buffer.flags.writeable:
            lodged.engine.download(lodged.copy, buffer)
        _lodged.pop(key, None)


def lodged_view(array: Array, engine: str) -> DeviceView | None:
    """The place that an array stands for, if it is part of a buffer that is lodged on an engine."""
    lodged = _lodged.get(id(allocation_of(array)))
    if lodged is None or lodged.engine.name != engine:
        return None
    copy, offset = lodged.copy, array.ctypes.data - lodged.start
    place = copy._address + offset, array.shape, array.strides
    return DeviceView(copy._ordinal, *place, array.dtype, copy)
