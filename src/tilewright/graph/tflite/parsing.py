"""From the bytes of a TFLite file to plain data, whose indices and sizes are checked.

FlatBuffers checks nothing as it reads, and lets any number of tables share one long vector. So all
that is read counts against an allowance that follows from the file's length.
"""

from __future__ import annotations

import math
import re
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import tflite

from tilewright.errors import FormatError, UnsupportedError
from tilewright.graph.limits import MOST_LAYERS
from tilewright.graph.tflite.sparse import Level, Sparsity, densified
from tilewright.operations.elements import DType
from tilewright.operations.intake import Array
from tilewright.operations.specs import Shape

_VERSION = 3
_MOST_AXES = 32
_MOST_TABLES = 10 * MOST_LAYERS
_MOST_READINGS = 8  # of each byte, on average
_PLAIN_TYPES = "bool float16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64"


def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if not name.startswith("_")}


_OPERATORS, _OPTIONS = _names(tflite.BuiltinOperator), _names(tflite.BuiltinOptions)
_TYPES = {code: name.lower() for code, name in _names(tflite.TensorType).items()}
_INDEX_VECTORS = _names(tflite.SparseIndexVector)


class Quantization(NamedTuple):
    """real = (integer - zero_point) * scale, with one of each, or one for each place on `axis`."""

    scales: Array
    zero_points: Array
    axis: int


@dataclass(frozen=True)
class Tensor:
    """A tensor as the file declares it."""

    name: str  # which may be empty, or that of another tensor
    type: str  # such as "float32" or "string"
    shape: Shape
    open_shape: tuple[int | None, ...]  # with None for each size that may vary
    quantization: Quantization | None
    is_variable: bool
    data: Array | None  # the bytes of a constant
    sparsity: Sparsity | None

    @property
    def dtype(self) -> DType:
        if self.type not in _PLAIN_TYPES.split():
            raise UnsupportedError(f"type {self.type}")
        return np.dtype(self.type)

    def array(self) -> Array:
        """The elements of a constant."""
        data, dtype = np.empty(0, np.uint8) if self.data is None else self.data, self.dtype
        count = data.size // dtype.itemsize if self.sparsity else math.prod(self.shape)
        if data.size < count * dtype.itemsize:
            raise FormatError(
                f"tensor {self.name!r} of {dtype}{list(self.shape)} has only {data.size:,} bytes"
            )
        stored = data[: count * dtype.itemsize].view(dtype.newbyteorder("<"))
        # Kernels take a boolean's byte to be 0 or 1.
        values = data[:count] != 0 if dtype.kind == "b" else np.require(stored, dtype, "A")
        if self.sparsity:
            return densified(values, self.shape, self.sparsity)
        return values.reshape(self.shape)


class Operator(NamedTuple):
    """One use of an operator. Its tensors are indices, with -1 for an input that is left out."""

    kind: str  # such as "CONV_2D"
    inputs: Sequence[int]
    outputs: Sequence[int]
    options: Mapping[str, Any]  # by their names in the schema, such as "stride_h"


class Subgraph(NamedTuple):
    """Tensors, and operators in the order in which they run."""

    name: str
    tensors: Sequence[Tensor]
    inputs: Sequence[int]
    outputs: Sequence[int]
    operators: Sequence[Operator]


class File(NamedTuple):
    """What a TFLite file holds. Its first subgraph is the model."""

    subgraphs: Sequence[Subgraph]
    description: str


def parse(data: bytes) -> File:
    """The contents of a file, whose constants are views of `data`. Damage raises `FormatError`."""
    if not tflite.Model.ModelBufferHasIdentifier(data, 0):
        raise FormatError("it is no TFLite model")
    try:
        return _Reader(data).file()
    except FormatError:
        raise
    except (struct.error, TypeError, ValueError, OverflowError):
        raise FormatError("it is truncated or damaged: a part lies outside the file") from None


class _Reader:
    def __init__(self, data: bytes) -> None:
        self._data, self._model = data, tflite.Model.GetRootAs(data)
        self._bytes_left, self._tables_left = _MOST_READINGS * len(data), _MOST_TABLES

    def file(self) -> File:
        model = self._model
        if model.Version() != _VERSION:
            raise FormatError(f"it has schema version {model.Version()}, not {_VERSION}")
        self._kinds = self._each(model, "OperatorCodes", self._kind)
        self._buffers = self._each(model, "Buffers", self._buffer)
        if not (subgraphs := self._each(model, "Subgraphs", self._subgraph)):
            raise FormatError("it has no subgraph")
        return File(subgraphs, self._text(model.Description()))

    def _kind(self, code: Any) -> str:
        # Old files have only the field of one byte, which holds 127 for any later operator.
        number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
        if number == tflite.BuiltinOperator.CUSTOM:
            return f"custom operator {self._text(code.CustomCode())[:100]!r}"
        return _OPERATORS.get(number, f"built-in operator number {number}")

    def _buffer(self, buffer: Any) -> Array | None:
        if buffer.Offset() > 1:  # a large file keeps its weights after the FlatBuffer
            return np.frombuffer(self._data, np.uint8, buffer.Size(), buffer.Offset())
        return buffer.DataAsNumpy() if buffer.DataLength() else None

    def _subgraph(self, source: Any) -> Subgraph:
        if (count := source.OperatorsLength()) > MOST_LAYERS:
            raise FormatError(f"it has {count:,} operators, over {MOST_LAYERS:,}")
        tensors = self._each(source, "Tensors", self._tensor)
        inputs, outputs = (self._vector(source, side).tolist() for side in ("Inputs", "Outputs"))
        operators = self._each(source, "Operators", self._operator)
        read = [index for operator in operators for index in operator.inputs if index != -1]
        written = [index for operator in operators for index in operator.outputs]
        for index in (*inputs, *outputs, *read, *written):
            entry("tensor", tensors, index)
        return Subgraph(self._text(source.Name()), tensors, inputs, outputs, operators)

    def _tensor(self, source: Any) -> Tensor:
        name, shape = self._text(source.Name()), self._vector(source, "Shape")
        if shape.size > _MOST_AXES or (shape < 0).any():
            raise FormatError(f"tensor {name!r} cannot have shape {shape[:_MOST_AXES].tolist()}")
        sizes, signature = tuple(shape.tolist()), self._vector(source, "ShapeSignature").tolist()
        marks = signature if len(signature) == len(sizes) else sizes
        kind = _TYPES.get(source.Type(), f"number {source.Type()}")
        return Tensor(
            name,
            kind,
            sizes,
            tuple(None if mark < 0 else size for size, mark in zip(sizes, marks, strict=True)),
            self._quantization(source.Quantization()) if "int" in kind else None,
            source.IsVariable(),
            entry("buffer", self._buffers, source.Buffer()) if source.Buffer() else None,
            self._sparsity(source.Sparsity()),
        )

    def _quantization(self, source: Any) -> Quantization | None:
        if source is None or not (scales := self._vector(source, "Scale")).any():
            return None
        return Quantization(scales, self._vector(source, "ZeroPoint"), source.QuantizedDimension())

    def _sparsity(self, source: Any) -> Sparsity | None:
        if source is None:
            return None
        order, blocked = (self._vector(source, name) for name in ("TraversalOrder", "BlockMap"))
        levels = self._each(source, "DimMetadata", self._level)
        return Sparsity(order.tolist(), blocked.tolist(), levels)

    def _level(self, source: Any) -> Level:
        if source.Format() == tflite.DimensionType.DENSE:
            return Level(source.DenseSize())
        vectors = (
            _member(_INDEX_VECTORS, source.ArraySegmentsType(), source.ArraySegments()),
            _member(_INDEX_VECTORS, source.ArrayIndicesType(), source.ArrayIndices()),
        )
        if None in vectors:
            raise FormatError("it is damaged: a sparse tensor lacks its indices")
        return Level(0, *(self._vector(each, "Values").astype(np.int64) for each in vectors))

    def _operator(self, source: Any) -> Operator:
        kind = entry("operator code", self._kinds, source.OpcodeIndex())
        inputs, outputs = (self._vector(source, side).tolist() for side in ("Inputs", "Outputs"))
        table = _member(_OPTIONS, source.BuiltinOptionsType(), source.BuiltinOptions())
        options = {
            name: self._vector(table, field).tolist() if is_vector else getattr(table, field)()
            for name, field, is_vector in (_fields(type(table).__name__) if table else ())
        }
        return Operator(kind, inputs, outputs, options)

    def _each(self, table: Any, field: str, read: Callable[[Any], Any]) -> list[Any]:
        count = getattr(table, f"{field}Length")()
        self._spend(4 * count, tables=count)
        return [read(getattr(table, field)(index)) for index in range(count)]

    def _vector(self, table: Any, field: str) -> Array:
        found = getattr(table, f"{field}AsNumpy")()
        vector = found if isinstance(found, np.ndarray) else np.empty(0, np.int32)
        self._spend(vector.nbytes)
        return vector

    def _text(self, text: bytes | None) -> str:
        self._spend(len(text or b""))
        return (text or b"").decode(errors="replace")

    def _spend(self, size: int, tables: int = 0) -> None:
        self._bytes_left -= size
        self._tables_left -= tables
        if self._bytes_left < 0:
            raise FormatError("it is damaged: its parts are far longer than the file")
        if self._tables_left < 0:
            raise FormatError(f"it has over {_MOST_TABLES:,} tensors, buffers and operators")


def entry(what: str, entries: Sequence[Any], index: int) -> Any:
    """The entry of one of a file's lists at an index that the file gives."""
    if not 0 <= index < len(entries):
        raise FormatError(f"it is damaged: it refers to {what} {index}, but has {len(entries)}")
    return entries[index]


def _member(union: Mapping[int, str], code: int, place: Any) -> Any:
    """The table that a union holds, or None if it has none that the schema knows."""
    if place is None or not hasattr(tflite, union.get(code, "")):
        return None
    table = getattr(tflite, union[code])()
    table.Init(place.Bytes, place.Pos)
    return table


@cache
def _fields(table: str) -> list[tuple[str, str, bool]]:
    """Each field's name in the schema, its accessor, and whether it is a vector."""
    members = vars(getattr(tflite, table))
    others = re.compile(r"_|Init$|GetRootAs|.*(Identifier|AsNumpy|Length|IsNone)$")
    return [
        (re.sub(r"(?<=.)([A-Z])", r"_\1", field).lower(), field, f"{field}AsNumpy" in members)
        for field in members
        if not others.match(field)
    ]
