"""What is known of a tensor without its data."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.compat.armnn.enums import DataType
from tilewright.compat.armnn.errors import InvalidArgumentException, WrongTypeError, expect
from tilewright.compat.armnn.structs import as_float32, as_int32, as_list, as_member, as_uint32
from tilewright.operations.parameters import flag, show

NUMPY_TYPES: Mapping[DataType, np.dtype[Any]] = {
    DataType.Float16: np.dtype(np.float16),
    DataType.Float32: np.dtype(np.float32),
    DataType.QAsymmU8: np.dtype(np.uint8),
    DataType.Signed32: np.dtype(np.int32),
    DataType.Boolean: np.dtype(np.bool_),
    DataType.QSymmS16: np.dtype(np.int16),
    DataType.QSymmS8: np.dtype(np.int8),
    DataType.QAsymmS8: np.dtype(np.int8),
}
QUANTIZED = (DataType.QAsymmU8, DataType.QAsymmS8, DataType.QSymmS8, DataType.QSymmS16)


class TensorShape:
    """The sizes of 1 to 5 axes. With no argument, a shape that is not known yet."""

    def __init__(self, dimensions: TensorShape | Sequence[int] | None = None) -> None:
        self._sizes: list[int] = []
        if isinstance(dimensions, TensorShape):
            self._sizes = list(dimensions)
        elif dimensions is not None:
            self._sizes = as_list("a TensorShape", dimensions, _as_size)
            if not self._sizes:
                raise InvalidArgumentException("a TensorShape needs an axis: a scalar is (1,)")

    def GetNumDimensions(self) -> int:
        return len(self._sizes)

    def GetNumElements(self) -> int:
        return math.prod(self._sizes) if self._sizes else 0

    def __iter__(self) -> Iterator[int]:
        return iter(self._sizes)

    def __getitem__(self, i: int) -> int:
        return self._sizes[checked_index("dimension", i, len(self._sizes))]

    def __setitem__(self, i: int, val: int) -> None:
        self._sizes[checked_index("dimension", i, len(self._sizes))] = as_uint32("a size", val)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TensorShape) and self._sizes == other._sizes

    def __repr__(self) -> str:
        return (
            f"TensorShape{{Shape({', '.join(map(str, self))}), "
            f"NumDimensions: {self.GetNumDimensions()}, NumElements: {self.GetNumElements()}}}"
        )


class TensorInfo:
    """A shape and a type. A quantised integer q stands for (q - offset) * scale.

    `TensorInfo(other)` is a copy, and `TensorInfo()` has no shape yet.
    """

    def __init__(
        self,
        shape: TensorShape | TensorInfo | Sequence[int] | None = None,
        dataType: DataType | None = None,
        quantizationScale: float = 0.0,
        quantizationOffset: int = 0,
        isConstant: bool = False,
    ) -> None:
        if isinstance(shape, TensorInfo):
            dataType, quantizationScale, quantizationOffset = shape._type_space()
            isConstant, shape = shape.IsConstant(), shape.GetShape()
        elif shape is None:
            dataType, quantizationScale = DataType.Float32, 1.0
        if dataType is None:
            raise WrongTypeError("a TensorInfo needs a type, such as DataType_Float32")
        self._shape = TensorShape(shape)
        self.SetDataType(dataType)
        self.SetQuantizationScale(quantizationScale)
        self.SetQuantizationOffset(quantizationOffset)
        self.SetConstant(isConstant)

    def GetShape(self) -> TensorShape:
        return self._shape

    def SetShape(self, newShape: TensorShape | Sequence[int]) -> None:
        self._shape = TensorShape(newShape)

    def GetNumDimensions(self) -> int:
        return self._shape.GetNumDimensions()

    def GetNumElements(self) -> int:
        return self._shape.GetNumElements()

    def GetNumBytes(self) -> int:
        return self.GetNumElements() * self._dtype.itemsize

    def GetDataType(self) -> DataType:
        return self._type

    def SetDataType(self, type: DataType) -> None:
        self._type = as_member(DataType, "the data type", type)

    def GetQuantizationScale(self) -> float:
        return self._scale

    def SetQuantizationScale(self, scale: float) -> None:
        self._scale = as_float32("the quantisation scale", scale)

    def GetQuantizationOffset(self) -> int:
        return self._offset

    def SetQuantizationOffset(self, offset: int) -> None:
        self._offset = as_int32("the quantisation offset", offset)

    def IsQuantized(self) -> bool:
        return self._type in QUANTIZED

    def IsConstant(self) -> bool:
        return self._is_constant

    def SetConstant(self, IsConstant: bool = True) -> None:
        """Set the mark that Arm NN 24.02 demands of a `ConstTensor`. Nothing here demands it."""
        self._is_constant = flag("isConstant", IsConstant)

    def IsTypeSpaceMatch(self, other: TensorInfo) -> bool:
        """Whether the types agree and, if quantised, the scales and the offsets too."""
        if self._type != expect("other", other, TensorInfo)._type:
            return False
        return not self.IsQuantized() or self._type_space() == other._type_space()

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TensorInfo):
            return NotImplemented
        return self._shape == other._shape and self._type_space() == other._type_space()

    def __copy__(self) -> TensorInfo:
        return TensorInfo(self)

    def __repr__(self) -> str:
        return (
            f"TensorInfo{{DataType: {self._type}, IsQuantized: {self.IsQuantized():d}, "
            f"QuantizationScale: {self._scale:f}, QuantizationOffset: {self._offset}, "
            f"NumDimensions: {self.GetNumDimensions()}, NumElements: {self.GetNumElements()}}}"
        )

    @property
    def _sizes(self) -> tuple[int, ...]:
        return tuple(self._shape._sizes)

    @property
    def _dtype(self) -> np.dtype[Any]:
        return NUMPY_TYPES[self._type]

    def _type_space(self) -> tuple[DataType, float, int]:
        return self._type, self._scale, self._offset


class PermutationVector:
    """The numbers from 0 to some rank, in any order."""

    def __init__(self, dimMappings: PermutationVector | Sequence[int]) -> None:
        given = list(dimMappings) if isinstance(dimMappings, PermutationVector) else dimMappings
        self._axes: list[int] = as_list("a PermutationVector", given, _as_size)
        if sorted(self._axes) != list(range(len(self._axes))):
            raise InvalidArgumentException(
                f"a PermutationVector must hold each of 0 to {len(self._axes) - 1} once, "
                f"got {self._axes}"
            )

    def GetSize(self) -> int:
        return len(self._axes)

    def IsInverse(self, other: PermutationVector) -> bool:
        return expect("other", other, PermutationVector)._axes == self._inverse()

    def __iter__(self) -> Iterator[int]:
        return iter(self._axes)

    def __getitem__(self, i: int) -> int:
        return self._axes[checked_index("dimension", i, len(self._axes))]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PermutationVector) and self._axes == other._axes

    def __repr__(self) -> str:
        return f"PermutationVector({tuple(self._axes)})"

    def _inverse(self) -> list[int]:
        return [self._axes.index(axis) for axis in range(len(self._axes))]


def _as_size(name: str, value: Any) -> int:
    """PyArmNN takes whatever `int` does, such as the float that `width / 2` gives."""
    try:
        number = int(value)
    except (TypeError, ValueError, OverflowError):
        raise WrongTypeError(f"{name} must be a number, got {show(value)}") from None
    return as_uint32(name, number)


def checked_index(what: str, index: Any, count: int) -> int:
    number = as_int32(f"a {what} index", index)
    if not 0 <= number < count:
        raise InvalidArgumentException(f"Invalid {what} index: {number} (there are {count})")
    return number


def copy_of_info(name: str, info: Any) -> TensorInfo:
    return TensorInfo(expect(name, info, TensorInfo))
