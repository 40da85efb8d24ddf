"""The parameters of layers that slide a window over images, or resize them."""

# The calls in these classes make dataclass fields, not shared defaults.
# ruff: noqa: RUF009

from __future__ import annotations

from dataclasses import dataclass

from tilewright.compat.armnn.descriptors.base import BaseDescriptor, stringified
from tilewright.compat.armnn.enums import (
    DataLayout,
    OutputShapeRounding,
    PaddingMethod,
    PoolingAlgorithm,
    ResizeMethod,
)
from tilewright.compat.armnn.structs import (
    as_uint32,
    boolean,
    enumerated,
    list_of,
    unsigned,
)


@dataclass(kw_only=True)
class Window(BaseDescriptor):
    """The pads and the strides that poolings and convolutions share."""

    m_PadLeft: int = unsigned()
    m_PadRight: int = unsigned()
    m_PadTop: int = unsigned()
    m_PadBottom: int = unsigned()
    m_StrideX: int = unsigned()
    m_StrideY: int = unsigned()

    @property
    def _padding(self) -> str:
        return f"({self.m_PadTop},{self.m_PadLeft},{self.m_PadBottom},{self.m_PadRight})"

    @property
    def _strides(self) -> str:
        return f"({self.m_StrideX},{self.m_StrideY})"


@dataclass(kw_only=True)
class Pooling2dDescriptor(Window):
    """Max, average or L2 pooling. With both strides 0, each whole plane is one window."""

    m_PoolType: PoolingAlgorithm = enumerated(PoolingAlgorithm.Max)
    m_PoolWidth: int = unsigned()
    m_PoolHeight: int = unsigned()
    m_OutputShapeRounding: OutputShapeRounding = enumerated(OutputShapeRounding.Floor)
    m_PaddingMethod: PaddingMethod = enumerated(PaddingMethod.Exclude)
    m_DataLayout: DataLayout = enumerated(DataLayout.NCHW)

    def _stringified(self) -> dict[str, str]:
        return {
            "Type": self.m_PoolType.name,
            "Padding(T,L,B,R)": self._padding,
            "(Width,Height)": f"({self.m_PoolWidth},{self.m_PoolHeight})",
            "Stride(X,Y)": self._strides,
            "OutputShapeRounding": self.m_OutputShapeRounding.name,
            "PaddingMethod": self.m_PaddingMethod.name,
            "DataLayout": self.m_DataLayout.name,
        }


@dataclass(kw_only=True)
class ConvolutionDescriptor(Window):
    """What plain and depthwise convolutions share."""

    m_DilationX: int = unsigned(1)
    m_DilationY: int = unsigned(1)
    m_BiasEnabled: bool = boolean()
    m_DataLayout: DataLayout = enumerated(DataLayout.NCHW)

    def _stringified(self) -> dict[str, str]:
        return {
            "Padding(T,L,B,R)": self._padding,
            "Stride(X,Y)": self._strides,
            "Dilation(X,Y)": f"({self.m_DilationX},{self.m_DilationY})",
            "BiasEnabled": str(self.m_BiasEnabled).lower(),
            "DataLayout": self.m_DataLayout.name,
        }


@dataclass(kw_only=True)
class Convolution2dDescriptor(ConvolutionDescriptor):
    """A convolution. Its weights are [O, I, H, W] for NCHW data, and [O, H, W, I] for NHWC."""


@dataclass(kw_only=True)
class DepthwiseConvolution2dDescriptor(ConvolutionDescriptor):
    """A depthwise convolution: M filters on each of I channels.

    Its weights are [M, I, H, W] as an argument, and [1, H, W, I * M] on an input slot.
    """


@dataclass(kw_only=True)
class TransposeConvolution2dDescriptor(Window):
    """A transposed convolution, with weights as for a plain one. The pads crop its result."""

    m_BiasEnabled: bool = boolean()
    m_DataLayout: DataLayout = enumerated(DataLayout.NCHW)
    m_OutputShapeEnabled: bool = boolean()
    m_OutputShape: list[int] = list_of(as_uint32)

    def _stringified(self) -> dict[str, str]:
        return {
            "Padding(T,L,B,R)": self._padding,
            "Stride(X,Y)": self._strides,
            "BiasEnabled": stringified(self.m_BiasEnabled),
            "DataLayout": self.m_DataLayout.name,
        }


@dataclass(kw_only=True)
class ResizeDescriptor(BaseDescriptor):
    """Images at another height and width."""

    m_TargetWidth: int = unsigned()
    m_TargetHeight: int = unsigned()
    m_Method: ResizeMethod = enumerated(ResizeMethod.NearestNeighbor)
    m_DataLayout: DataLayout = enumerated(DataLayout.NCHW)
    m_AlignCorners: bool = boolean()
    m_HalfPixelCenters: bool = boolean()

    def _stringified(self) -> dict[str, str]:
        return {
            "TargetWidth": str(self.m_TargetWidth),
            "TargetHeight": str(self.m_TargetHeight),
            "ResizeMethod": self.m_Method.name.replace("Neighbor", "Neighbour"),
            "DataLayout": self.m_DataLayout.name,
            "AlignCorners": f"{self.m_AlignCorners:d}",
            "HalfPixelCenters": f"{self.m_HalfPixelCenters:d}",
        }
