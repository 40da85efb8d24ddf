"""The parameters of layers that only move elements."""

# The calls in these classes make dataclass fields, not shared defaults.
# ruff: noqa: RUF009

from __future__ import annotations

from dataclasses import dataclass

from tilewright.compat.armnn.descriptors.base import BaseDescriptor, shaped
from tilewright.compat.armnn.enums import (
    DataLayout,
    PaddingMode,
)
from tilewright.compat.armnn.infos import PermutationVector, TensorShape, checked_index
from tilewright.compat.armnn.structs import (
    as_int32,
    as_pair,
    as_uint32,
    enumerated,
    floating,
    list_of,
    member,
    signed,
    unsigned,
)


@dataclass
class PadDescriptor(BaseDescriptor):
    """A (before, after) pair for each axis. For quantised data, the value is the stored integer."""

    m_PadList: list[tuple[int, int]] = list_of(as_pair)
    m_PadValue: float = floating()
    m_PaddingMode: PaddingMode = enumerated(PaddingMode.Constant)

    def _stringified(self) -> dict[str, str]:
        parameters = super()._stringified()
        if self.m_PaddingMode == PaddingMode.Constant:  # 20.08 has no other
            del parameters["PaddingMode"]
        return parameters


@dataclass
class ReshapeDescriptor(BaseDescriptor):
    """The same elements in another shape."""

    m_TargetShape: TensorShape = shaped()


@dataclass
class PermutationDescriptor(BaseDescriptor):
    """What permutes and transposes share."""

    m_DimMappings: PermutationVector = member(lambda _, axes: PermutationVector(axes), ())


@dataclass
class PermuteDescriptor(PermutationDescriptor):
    """Axis i of the input becomes axis `m_DimMappings[i]` of the result."""


@dataclass
class TransposeDescriptor(PermutationDescriptor):
    """Axis i of the result is axis `m_DimMappings[i]` of the input."""


@dataclass
class SliceDescriptor(BaseDescriptor):
    """A box: where it begins along each axis, and its size."""

    m_Begin: list[int] = list_of(as_uint32)
    m_Size: list[int] = list_of(as_uint32)


@dataclass
class StridedSliceDescriptor(BaseDescriptor):
    """begin:end:stride along each axis. Bit i of a mask is for axis i."""

    m_Begin: list[int] = list_of(as_int32)
    m_End: list[int] = list_of(as_int32)
    m_Stride: list[int] = list_of(as_int32)
    m_BeginMask: int = signed()
    m_EndMask: int = signed()
    m_ShrinkAxisMask: int = signed()
    m_EllipsisMask: int = signed()
    m_NewAxisMask: int = signed()
    m_DataLayout: DataLayout = enumerated(DataLayout.NCHW)

    def GetStartForAxis(self, inputShape: TensorShape, axis: int) -> int:
        """The first index that is taken, which always lies within the axis."""
        size, start, _, stride = self._along(inputShape, axis)
        if self.m_BeginMask >> axis & 1:
            return 0 if stride > 0 else size - 1
        return max(0, min(start + size if start < 0 else start, size - 1))

    def GetStopForAxis(self, inputShape: TensorShape, axis: int, startForAxis: int) -> int:
        """The index at which the slice stops short. It is -1 if it runs back past the first."""
        size, _, stop, stride = self._along(inputShape, axis)
        if self.m_ShrinkAxisMask >> axis & 1:
            return startForAxis + 1
        least, most = (0, size) if stride > 0 else (-1, size - 1)
        if self.m_EndMask >> axis & 1:
            return most if stride > 0 else least
        return max(least, min(stop + size if stop < 0 else stop, most))

    def _along(self, shape: TensorShape, axis: int) -> list[int]:
        columns = list(TensorShape(shape)), self.m_Begin, self.m_End, self.m_Stride
        return [column[checked_index("dimension", axis, len(column))] for column in columns]


@dataclass
class GatherDescriptor(BaseDescriptor):
    """The axis along which indices pick."""

    m_Axis: int = signed()


@dataclass
class StackDescriptor(BaseDescriptor):
    """Inputs of one shape, joined along a new axis."""

    m_Axis: int = unsigned()
    m_NumInputs: int = unsigned()
    m_InputShape: TensorShape = shaped()


@dataclass
class SpaceToDepthDescriptor(BaseDescriptor):
    """Squares of pixels as channels, or the reverse."""

    m_BlockSize: int = unsigned(1)
    m_DataLayout: DataLayout = enumerated(DataLayout.NHWC)


@dataclass
class SpaceToBatchNdDescriptor(BaseDescriptor):
    """Pads images with zeros, and makes an image of each cell of their blocks."""

    m_BlockShape: list[int] = list_of(as_uint32, (1, 1))
    m_PadList: list[tuple[int, int]] = list_of(as_pair, ((0, 0), (0, 0)))
    m_DataLayout: DataLayout = enumerated(DataLayout.NCHW)


@dataclass
class BatchToSpaceNdDescriptor(BaseDescriptor):
    """The inverse of `SpaceToBatchNdDescriptor`."""

    m_BlockShape: list[int] = list_of(as_uint32, (1, 1))
    m_Crops: list[tuple[int, int]] = list_of(as_pair, ((0, 0), (0, 0)))
    m_DataLayout: DataLayout = enumerated(DataLayout.NCHW)
