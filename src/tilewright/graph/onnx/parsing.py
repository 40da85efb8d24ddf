"""From an ONNX file to its message, with the data of large tensors read straight into arrays.

Protocol Buffers would hold that data three times: in the file's bytes, the message and the arrays.
So the file's fields are walked first, and a ticket takes the place of each large `raw_data`.
Whatever the walk does not understand goes to the parser unchanged, which judges it.
"""

from __future__ import annotations

import os
from typing import Any, BinaryIO

import numpy as np
from google.protobuf.message import DecodeError

from tilewright.errors import FormatError
from tilewright.graph.onnx.messages import proto
from tilewright.operations.intake import Array

_LARGE_BYTES = 1 << 14
# Past these the rest is parsed as it is, so that no file makes the walk slow.
_MOST_FIELDS, _MOST_DEPTH = 200_000, 12
_TICKET_BYTES = 16  # random, so that no tensor's own data is taken for one
_VARINT, _SIZED = 0, 2  # wire types
_LONGEST_VARINT = 10
_DAMAGED = "it is truncated or damaged, or is no ONNX, TFLite or saved model"


def parse(file: BinaryIO, length: int) -> tuple[proto.ModelProto, dict[bytes, Array]]:
    """The model in the next `length` bytes, and the bytes that each ticket in it stands for."""
    model, walk = proto.ModelProto(), _Walk(file)
    try:
        model.ParseFromString(walk.message(model.DESCRIPTOR, length, depth=0))
    except DecodeError:
        raise FormatError(_DAMAGED) from None
    return model, walk.payloads


class _Walk:
    def __init__(self, file: BinaryIO) -> None:
        self.payloads: dict[bytes, Array] = {}
        self._file, self._budget = file, iter(range(_MOST_FIELDS))

    def message(self, kind: Any, length: int, depth: int) -> bytes:
        """The encoding of the message that comes next in the file, with tickets in it."""
        file, pieces = self._file, list[bytes]()
        for _ in self._budget:
            if length < _LARGE_BYTES or depth > _MOST_DEPTH:
                break
            head = file.read(2 * _LONGEST_VARINT)
            tag, tag_end = _varint(head, 0)
            value, head_end = _varint(head, tag_end) if tag & 7 in (_VARINT, _SIZED) else (0, 0)
            size = value if tag & 7 == _SIZED else 0
            if not head_end or head_end + size > length:
                file.seek(-len(head), os.SEEK_CUR)
                break
            file.seek(head_end - len(head), os.SEEK_CUR)
            if size < _LARGE_BYTES:
                pieces += head[:head_end], file.read(size)
            else:
                body = self._large_field(kind.fields_by_number.get(tag >> 3), size, depth)
                pieces += head[:tag_end], _encoded(len(body)), body
            length -= head_end + size
        return b"".join([*pieces, file.read(length)])

    def _large_field(self, field: Any, size: int, depth: int) -> bytes:
        if field and field.message_type:
            return self.message(field.message_type, size, depth + 1)
        if not field or field.full_name != "onnx.TensorProto.raw_data":
            return self._file.read(size)
        self.payloads[ticket := os.urandom(_TICKET_BYTES)] = data = np.empty(size, np.uint8)
        if self._file.readinto(data) != size:  # type: ignore[attr-defined]
            raise FormatError(_DAMAGED)
        return ticket


def _varint(data: bytes, start: int) -> tuple[int, int]:
    """The number that starts here, in seven bits a byte, and where it ends."""
    number = 0
    for i, byte in enumerate(data[start : start + _LONGEST_VARINT]):
        number |= (byte & 127) << 7 * i
        if byte < 128:
            return number, start + i + 1
    raise FormatError(_DAMAGED)


def _encoded(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _encoded(number >> 7)
