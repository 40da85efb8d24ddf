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
from tilewright.operations.elements import FLOAT64, is_float
from tilewright.operations.intake import Array
from tilewright.operations.parameters import integer
from tilewright.operations.specs import TensorSpec
from tilewright.runtime.arrays import view_as


@dataclass
class MPSMatrixDescriptor:
    rows: int
    columns: int
    row_bytes: int | None = None  # by default, rows have no gaps between them
    data_type: MPSDataType | str = MPSDataType.float32

    def _spec(self) -> TensorSpec:
        dtype = np.dtype(member(MPSDataType, "data_type", self.data_type).name)
        shape = positive("rows", self.rows), positive("columns", self.columns)
        least = shape[1] * dtype.itemsize
        step = least if self.row_bytes is None else integer("row_bytes", self.row_bytes, least)
        if step % dtype.itemsize:
            raise ArgumentError(f"row_bytes must be a multiple of {dtype.itemsize}, got {step}")
        return TensorSpec(shape, dtype, strides=(step // dtype.itemsize, 1))


@dataclass
class MPSVectorDescriptor:
    length: int
    data_type: MPSDataType | str = MPSDataType.float32

    def _spec(self) -> TensorSpec:
        dtype = member(MPSDataType, "data_type", self.data_type).name
        return TensorSpec((positive("length", self.length),), dtype)


class _Numbers(Resource):
    _rank: ClassVar[int]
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
            source = _placed(name, spec, source, integer(f"{name}: offset", offset, least=0))
        super().__init__(source)
        array = self._array
        if not is_float(array.dtype) or array.itemsize > FLOAT64.itemsize:
            raise DTypeError(f"{name}: the array must have a float type, got {array.dtype}")
        if array.ndim != self._rank:
            raise ShapeError(f"{name}: the array must be {self._rank}-D, got shape {array.shape}")

    @property
    def data_type(self) -> MPSDataType | None:
        """The type of the elements, or None for bfloat16 and float64, which MPS lacks."""
        return MPSDataType.__members__.get(self._array.dtype.name)


class MPSMatrix(_Numbers):
    """`MPSMatrix(array)` views a 2-D array, and `MPSMatrix(buffer, descriptor, offset=0)` a buffer.

    `MPSMatrix(device, descriptor)` is a new one, of zeros.
    """

    _rank, _descriptor = 2, MPSMatrixDescriptor

    @property
    def rows(self) -> int:
        return int(self._array.shape[0])

    @property
    def columns(self) -> int:
        return int(self._array.shape[1])

    @property
    def row_bytes(self) -> int:
        return self._array.strides[0] if self.rows > 1 else self.columns * self._array.itemsize


class MPSVector(_Numbers):
    """Like `MPSMatrix`, with one axis."""

    _rank, _descriptor = 1, MPSVectorDescriptor

    @property
    def length(self) -> int:
        return len(self._array)


def _placed(name: str, spec: TensorSpec, place: Any, offset: int) -> Array:
    end = offset + spec.span * spec.dtype.itemsize
    if isinstance(place, MTLDevice):
        place = place.make_buffer(end)
    buffer = instance(MTLBuffer, f"{name}: what precedes a descriptor", place)
    if end > buffer.length:
        raise ShapeError(
            f"{name}: shape {spec.shape} at offset {offset} needs {end} bytes, "
            f"but the buffer has {buffer.length}"
        )
    return view_as(spec, buffer.contents()[offset:])
