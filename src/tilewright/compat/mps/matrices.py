"""Matrices and vectors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from tilewright.compat._members import member
from tilewright.compat.mps.devices import MTLBuffer, MTLDevice, instance, sole
from tilewright.compat.mps.enums import MPSDataType
from tilewright.compat.mps.regions import positive
from tilewright.compat.mps.resources import Resource
from tilewright.errors import ArgumentError, DTypeError, ShapeError
from tilewright.operations.elements import FLOAT64, DType, is_float
from tilewright.operations.parameters import integer
from tilewright.operations.specs import TensorSpec
from tilewright.runtime.arrays import view_as


@dataclass
class MPSMatrixDescriptor:
    rows: int
    columns: int
    row_bytes: int | None = None  # by default, rows have no gaps between them
    data_type: MPSDataType | str = MPSDataType.float32
    matrices: int = 1
    matrix_bytes: int | None = None  # likewise

    @staticmethod
    def row_bytes_for_columns(columns: int, data_type: MPSDataType | str) -> int:
        return positive("columns", columns) * _dtype(data_type).itemsize

    def _spec(self) -> TensorSpec:
        dtype = _dtype(self.data_type)
        rows, columns = positive("rows", self.rows), positive("columns", self.columns)
        row = _stride("row_bytes", self.row_bytes, columns, dtype)
        matrix = _stride("matrix_bytes", self.matrix_bytes, rows * row, dtype)
        if (count := positive("matrices", self.matrices)) == 1:
            return TensorSpec((rows, columns), dtype, strides=(row, 1))
        return TensorSpec((count, rows, columns), dtype, strides=(matrix, row, 1))


def _dtype(data_type: MPSDataType | str) -> DType:
    return np.dtype(member(MPSDataType, "data_type", data_type).name)


def _stride(name: str, given: int | None, least: int, dtype: DType) -> int:
    """A stride in elements, from one in bytes."""
    if given is None:
        return least
    if (step := integer(name, given, least * dtype.itemsize)) % dtype.itemsize:
        raise ArgumentError(f"{name} must be a multiple of {dtype.itemsize}, got {step}")
    return step // dtype.itemsize


@dataclass
class MPSVectorDescriptor:
    length: int
    data_type: MPSDataType | str = MPSDataType.float32

    def _spec(self) -> TensorSpec:
        return TensorSpec((positive("length", self.length),), _dtype(self.data_type))


class _Numbers(Resource):
    data: MTLBuffer | None = None  # the buffer, unless it views an array

    _ranks: ClassVar[tuple[int, ...]]
    _descriptor: ClassVar[type[Any]]

    def __init__(
        self,
        source: Any = None,
        descriptor: Any = None,
        offset: int = 0,
        *,
        buffer: MTLBuffer | None = None,
        device: MTLDevice | None = None,
    ) -> None:
        name = type(self).__name__
        source = sole(name, source=source, buffer=buffer, device=device)
        if descriptor is not None or isinstance(source, MTLDevice | MTLBuffer):
            spec = instance(self._descriptor, f"{name}: descriptor", descriptor)._spec()
            start = integer(f"{name}: offset", offset, least=0)
            self.data = _buffer_for(name, spec, source, start)
            source = view_as(spec, self.data.contents()[start:])
        super().__init__(source)
        array = self._array
        if not is_float(array.dtype) or array.itemsize > FLOAT64.itemsize:
            raise DTypeError(f"{name}: the array must have a float type, got {array.dtype}")
        if array.ndim not in self._ranks:
            ranks = " or ".join(f"{rank}-D" for rank in self._ranks)
            raise ShapeError(f"{name}: the array must be {ranks}, got shape {array.shape}")

    @property
    def data_type(self) -> MPSDataType | None:
        """The type of the elements, or None for bfloat16 and float64, which MPS lacks."""
        return MPSDataType.__members__.get(self._array.dtype.name)


class MPSMatrix(_Numbers):
    """`MPSMatrix(array)` views a 2-D array, and `MPSMatrix(buffer, descriptor, offset=0)` a buffer.

    `MPSMatrix(device, descriptor)` is a new one, of zeros. A 3-D array is a batch of matrices.
    """

    _ranks, _descriptor = (2, 3), MPSMatrixDescriptor

    @property
    def matrices(self) -> int:
        return len(self._array) if self._array.ndim == 3 else 1

    @property
    def rows(self) -> int:
        return int(self._array.shape[-2])

    @property
    def columns(self) -> int:
        return int(self._array.shape[-1])

    @property
    def row_bytes(self) -> int:
        return self._array.strides[-2] if self.rows > 1 else self.columns * self._array.itemsize


class MPSVector(_Numbers):
    """Like `MPSMatrix`, with one axis."""

    _ranks, _descriptor = (1,), MPSVectorDescriptor

    @property
    def length(self) -> int:
        return len(self._array)


def _buffer_for(name: str, spec: TensorSpec, place: Any, offset: int) -> MTLBuffer:
    end = offset + spec.span * spec.dtype.itemsize
    if isinstance(place, MTLDevice):
        place = place.make_buffer(end)
    buffer = instance(MTLBuffer, f"{name}: what precedes a descriptor", place)
    if end > buffer.length:
        raise ShapeError(
            f"{name}: shape {spec.shape} at offset {offset} needs {end} bytes, "
            f"but the buffer has {buffer.length}"
        )
    return buffer
