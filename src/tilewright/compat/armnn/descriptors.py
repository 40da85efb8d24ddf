"""The parameters of layers. They compare by value, pickle, and go through `tw.dumps`."""

# The calls in these classes make dataclass fields, not shared defaults.
# ruff: noqa: RUF009

from __future__ import annotations

from dataclasses import asdict, dataclass, fields
from functools import partial
from typing import Any

from tilewright.compat.armnn.enums import (
    ActivationFunction,
    DataLayout,
    OutputShapeRounding,
    PaddingMethod,
    PaddingMode,
    PoolingAlgorithm,
)
from tilewright.compat.armnn.errors import expect
from tilewright.compat.armnn.structs import (
    Struct,
    as_pair,
    as_uint32,
    boolean,
    enumerated,
    floating,
    list_of,
    unsigned,
)
from tilewright.errors import FormatError
from tilewright.planning.saving import register


@dataclass
class BaseDescriptor(Struct):
    """The base of all descriptors."""

    def IsNull(self) -> bool:
        """Whether this stands for a layer with no parameters. It does not depend on the members."""
        return False

    def _stringified(self) -> dict[str, str]:
        return {}


@dataclass
class NullDescriptor(BaseDescriptor):
    """What `GetParameters` gives for a layer that has none."""

    def IsNull(self) -> bool:
        return True


@dataclass(kw_only=True)
class Pooling2dDescriptor(BaseDescriptor):
    """Max, average or L2 pooling. With both strides 0, each whole plane is one window."""

    m_PoolType: PoolingAlgorithm = enumerated(PoolingAlgorithm.Max)
    m_PadLeft: int = unsigned()
    m_PadRight: int = unsigned()
    m_PadTop: int = unsigned()
    m_PadBottom: int = unsigned()
    m_PoolWidth: int = unsigned()
    m_PoolHeight: int = unsigned()
    m_StrideX: int = unsigned()
    m_StrideY: int = unsigned()
    m_OutputShapeRounding: OutputShapeRounding = enumerated(OutputShapeRounding.Floor)
    m_PaddingMethod: PaddingMethod = enumerated(PaddingMethod.Exclude)
    m_DataLayout: DataLayout = enumerated(DataLayout.NCHW)

    def _stringified(self) -> dict[str, str]:
        return {
            "Type": self.m_PoolType.name,
            "Padding(T,L,B,R)": _padding(self),
            "(Width,Height)": f"({self.m_PoolWidth},{self.m_PoolHeight})",
            "Stride(X,Y)": f"({self.m_StrideX},{self.m_StrideY})",
            "OutputShapeRounding": self.m_OutputShapeRounding.name,
            "PaddingMethod": self.m_PaddingMethod.name,
            "DataLayout": self.m_DataLayout.name,
        }


@dataclass(kw_only=True)
class ConvolutionDescriptor(BaseDescriptor):
    """What plain and depthwise convolutions share."""

    m_PadLeft: int = unsigned()
    m_PadRight: int = unsigned()
    m_PadTop: int = unsigned()
    m_PadBottom: int = unsigned()
    m_StrideX: int = unsigned()
    m_StrideY: int = unsigned()
    m_DilationX: int = unsigned(1)
    m_DilationY: int = unsigned(1)
    m_BiasEnabled: bool = boolean()
    m_DataLayout: DataLayout = enumerated(DataLayout.NCHW)

    def _stringified(self) -> dict[str, str]:
        return {
            "Padding(T,L,B,R)": _padding(self),
            "Stride(X,Y)": f"({self.m_StrideX},{self.m_StrideY})",
            "Dilation(X,Y)": f"({self.m_DilationX},{self.m_DilationY})",
            "BiasEnabled": str(self.m_BiasEnabled).lower(),
            "DataLayout": self.m_DataLayout.name,
        }


@dataclass(kw_only=True)
class Convolution2dDescriptor(ConvolutionDescriptor):
    """A convolution. Its weights are [O, I, H, W] for NCHW data, and [O, H, W, I] for NHWC."""


@dataclass(kw_only=True)
class DepthwiseConvolution2dDescriptor(ConvolutionDescriptor):
    """A depthwise convolution: M filters on each of I channels, with weights [M, I, H, W]."""


@dataclass
class PadDescriptor(BaseDescriptor):
    """A (before, after) pair for each axis. For quantised data, the value is the stored integer."""

    m_PadList: list[tuple[int, int]] = list_of(as_pair)
    m_PadValue: float = floating()
    m_PaddingMode: PaddingMode = enumerated(PaddingMode.Constant)

    def _stringified(self) -> dict[str, str]:
        parameters = {
            "PadList": ",".join(f"[{before},{after}]" for before, after in self.m_PadList),
            "PadValue": f"{self.m_PadValue:f}",
        }
        if self.m_PaddingMode != PaddingMode.Constant:
            parameters["PaddingMode"] = self.m_PaddingMode.name
        return parameters


@dataclass(kw_only=True)
class BatchNormalizationDescriptor(BaseDescriptor):
    """gamma * (x - mean) / sqrt(variance + m_Eps) + beta, for each channel."""

    m_Eps: float = floating(1e-4)
    m_DataLayout: DataLayout = enumerated(DataLayout.NCHW)

    def _stringified(self) -> dict[str, str]:
        return {"Eps": f"{self.m_Eps:f}", "DataLayout": self.m_DataLayout.name}


@dataclass
class MeanDescriptor(BaseDescriptor):
    """The mean over some axes or, with none listed, over all."""

    m_Axis: list[int] = list_of(as_uint32)
    m_KeepDims: bool = boolean()

    def _stringified(self) -> dict[str, str]:
        return {"Axis": ",".join(map(str, self.m_Axis)), "KeepDims": str(self.m_KeepDims).lower()}


@dataclass
class ActivationDescriptor(BaseDescriptor):
    """A function and its numbers. `BoundedReLu` limits its input to [`m_B`, `m_A`]."""

    m_Function: ActivationFunction = enumerated(ActivationFunction.Sigmoid)
    m_A: float = floating()
    m_B: float = floating()

    def _stringified(self) -> dict[str, str]:
        return {"Function": self.m_Function.name, "A": f"{self.m_A:f}", "B": f"{self.m_B:f}"}


def StringifyLayerParameters(descriptor: BaseDescriptor) -> dict[str, str]:
    """The keys and the text that Arm NN prints for a descriptor, in its order."""
    return expect("descriptor", descriptor, BaseDescriptor)._stringified()


def _padding(window: Pooling2dDescriptor | ConvolutionDescriptor) -> str:
    return f"({window.m_PadTop},{window.m_PadLeft},{window.m_PadBottom},{window.m_PadRight})"


def _restored(kind: type[BaseDescriptor], /, **members: Any) -> BaseDescriptor:
    if missing := [declared.name for declared in fields(kind) if declared.name not in members]:
        raise FormatError(f"it lacks {', '.join(missing)}")
    return kind(**members)


for _kind in (
    ActivationDescriptor,
    BatchNormalizationDescriptor,
    Convolution2dDescriptor,
    DepthwiseConvolution2dDescriptor,
    MeanDescriptor,
    NullDescriptor,
    PadDescriptor,
    Pooling2dDescriptor,
):
    register(f"armnn.{_kind.__name__}", _kind, asdict, partial(_restored, _kind))
