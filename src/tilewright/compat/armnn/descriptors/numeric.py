"""The parameters of products, norms, reductions, elementwise layers and detection."""

# The calls in these classes make dataclass fields, not shared defaults.
# ruff: noqa: RUF009

from __future__ import annotations

from dataclasses import dataclass

from tilewright.compat.armnn.descriptors.base import BaseDescriptor
from tilewright.compat.armnn.enums import (
    ActivationFunction,
    ArgMinMaxFunction,
    ComparisonOperation,
    DataLayout,
    NormalizationAlgorithmChannel,
    NormalizationAlgorithmMethod,
    UnaryOperation,
)
from tilewright.compat.armnn.structs import (
    as_uint32,
    boolean,
    enumerated,
    floating,
    list_of,
    signed,
    unsigned,
)


@dataclass(kw_only=True)
class FullyConnectedDescriptor(BaseDescriptor):
    """A product with weights [I, O] or, if transposed, [O, I]. All axes but the first make I."""

    m_BiasEnabled: bool = boolean()
    m_TransposeWeightMatrix: bool = boolean()
    m_ConstantWeights: bool = boolean(True)  # of 24.02; the network itself shows whether they are

    def _stringified(self) -> dict[str, str]:
        return {k: text for k, text in super()._stringified().items() if k != "ConstantWeights"}


@dataclass(kw_only=True)
class BatchNormalizationDescriptor(BaseDescriptor):
    """gamma * (x - mean) / sqrt(variance + m_Eps) + beta, for each channel."""

    m_Eps: float = floating(1e-4)
    m_DataLayout: DataLayout = enumerated(DataLayout.NCHW)


@dataclass
class MeanDescriptor(BaseDescriptor):
    """The mean over some axes or, with none listed, over all."""

    m_Axis: list[int] = list_of(as_uint32)
    m_KeepDims: bool = boolean()


@dataclass
class ActivationDescriptor(BaseDescriptor):
    """A function and its numbers. `BoundedReLu` limits its input to [`m_B`, `m_A`]."""

    m_Function: ActivationFunction = enumerated(ActivationFunction.Sigmoid)
    m_A: float = floating()
    m_B: float = floating()


@dataclass(kw_only=True)
class InstanceNormalizationDescriptor(BaseDescriptor):
    """m_Gamma * (x - mean) / sqrt(variance + m_Eps) + m_Beta, for each plane."""

    m_Gamma: float = floating(1.0)
    m_Beta: float = floating()
    m_Eps: float = floating(1e-12)
    m_DataLayout: DataLayout = enumerated(DataLayout.NCHW)


@dataclass(kw_only=True)
class L2NormalizationDescriptor(BaseDescriptor):
    """x / sqrt(max(the sum of squares over the channels, m_Eps))"""

    m_Eps: float = floating(1e-12)
    m_DataLayout: DataLayout = enumerated(DataLayout.NCHW)


@dataclass(kw_only=True)
class NormalizationDescriptor(BaseDescriptor):
    """x / (m_K + m_Alpha * the sum of squares within m_NormSize // 2 places) ** m_Beta"""

    m_NormChannelType: NormalizationAlgorithmChannel = enumerated(
        NormalizationAlgorithmChannel.Across
    )
    m_NormMethodType: NormalizationAlgorithmMethod = enumerated(
        NormalizationAlgorithmMethod.LocalBrightness
    )
    m_NormSize: int = unsigned()
    m_Alpha: float = floating()
    m_Beta: float = floating()
    m_K: float = floating()
    m_DataLayout: DataLayout = enumerated(DataLayout.NCHW)


@dataclass(kw_only=True)
class SoftmaxDescriptor(BaseDescriptor):
    """The softmax of m_Beta * x, or its logarithm."""

    m_Beta: float = floating(1.0)
    m_Axis: int = signed(-1)


@dataclass(kw_only=True)
class ArgMinMaxDescriptor(BaseDescriptor):
    """The position of the first extreme along an axis."""

    m_Function: ArgMinMaxFunction = enumerated(ArgMinMaxFunction.Min)
    m_Axis: int = signed(-1)


@dataclass
class ComparisonDescriptor(BaseDescriptor):
    """A comparison of two inputs that broadcast."""

    m_Operation: ComparisonOperation = enumerated(ComparisonOperation.Equal)


@dataclass
class ElementwiseUnaryDescriptor(BaseDescriptor):
    """A function of each element."""

    m_Operation: UnaryOperation = enumerated(UnaryOperation.Abs)


@dataclass
class FillDescriptor(BaseDescriptor):
    """The real number that fills the result."""

    m_Value: float = floating()


@dataclass(kw_only=True)
class DetectionPostProcessDescriptor(BaseDescriptor):
    """The end of an SSD detector: boxes are decoded against anchors, and overlaps suppressed."""

    m_MaxDetections: int = unsigned()
    m_MaxClassesPerDetection: int = unsigned(1)
    m_DetectionsPerClass: int = unsigned(1)
    m_NmsScoreThreshold: float = floating()
    m_NmsIouThreshold: float = floating()
    m_NumClasses: int = unsigned()
    m_UseRegularNms: bool = boolean()
    m_ScaleX: float = floating()
    m_ScaleY: float = floating()
    m_ScaleW: float = floating()
    m_ScaleH: float = floating()

    def _stringified(self) -> dict[str, str]:
        return {k: text for k, text in super()._stringified().items() if "Scale" not in k} | {
            "Scale(X,Y)": f"({self.m_ScaleX:g},{self.m_ScaleY:g})",
            "Scale(W,H)": f"({self.m_ScaleW:g},{self.m_ScaleH:g})",
        }
