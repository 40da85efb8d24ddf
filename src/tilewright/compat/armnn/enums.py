"""Arm NN's enumerations. PyArmNN spells a member as `PoolingAlgorithm_Max`."""

from enum import IntEnum

__all__ = [
    "ActivationFunction_Abs",
    "ActivationFunction_BoundedReLu",
    "ActivationFunction_Elu",
    "ActivationFunction_HardSwish",
    "ActivationFunction_LeakyReLu",
    "ActivationFunction_Linear",
    "ActivationFunction_ReLu",
    "ActivationFunction_Sigmoid",
    "ActivationFunction_SoftReLu",
    "ActivationFunction_Sqrt",
    "ActivationFunction_Square",
    "ActivationFunction_TanH",
    "ArgMinMaxFunction_Max",
    "ArgMinMaxFunction_Min",
    "ComparisonOperation_Equal",
    "ComparisonOperation_Greater",
    "ComparisonOperation_GreaterOrEqual",
    "ComparisonOperation_Less",
    "ComparisonOperation_LessOrEqual",
    "ComparisonOperation_NotEqual",
    "DataLayout_NCHW",
    "DataLayout_NHWC",
    "DataType_Boolean",
    "DataType_Float16",
    "DataType_Float32",
    "DataType_QAsymmS8",
    "DataType_QAsymmU8",
    "DataType_QSymmS8",
    "DataType_QSymmS16",
    "DataType_Signed32",
    "NormalizationAlgorithmChannel_Across",
    "NormalizationAlgorithmChannel_Within",
    "NormalizationAlgorithmMethod_LocalBrightness",
    "NormalizationAlgorithmMethod_LocalContrast",
    "OutputShapeRounding_Ceiling",
    "OutputShapeRounding_Floor",
    "PaddingMethod_Exclude",
    "PaddingMethod_IgnoreValue",
    "PaddingMode_Constant",
    "PaddingMode_Reflect",
    "PaddingMode_Symmetric",
    "PoolingAlgorithm_Average",
    "PoolingAlgorithm_L2",
    "PoolingAlgorithm_Max",
    "ResizeMethod_Bilinear",
    "ResizeMethod_NearestNeighbor",
    "UnaryOperation_Abs",
    "UnaryOperation_Exp",
    "UnaryOperation_Neg",
    "UnaryOperation_Rsqrt",
    "UnaryOperation_Sqrt",
]


class Enumeration(IntEnum):
    """An enumeration whose members print as plain numbers, as in PyArmNN."""

    __repr__ = int.__repr__


class ActivationFunction(Enumeration):
    Sigmoid = 0
    TanH = 1
    Linear = 2
    ReLu = 3
    BoundedReLu = 4
    SoftReLu = 5
    LeakyReLu = 6
    Abs = 7
    Sqrt = 8
    Square = 9
    Elu = 10
    HardSwish = 11


class ArgMinMaxFunction(Enumeration):
    Min = 0
    Max = 1


class ComparisonOperation(Enumeration):
    Equal = 0
    Greater = 1
    GreaterOrEqual = 2
    Less = 3
    LessOrEqual = 4
    NotEqual = 5


class DataLayout(Enumeration):
    NCHW = 1
    NHWC = 2


class DataType(Enumeration):
    Float16 = 0
    Float32 = 1
    QAsymmU8 = 2
    Signed32 = 3
    Boolean = 4
    QSymmS16 = 5
    QSymmS8 = 7
    QAsymmS8 = 8


class NormalizationAlgorithmChannel(Enumeration):
    Across = 0
    Within = 1


class NormalizationAlgorithmMethod(Enumeration):
    LocalBrightness = 0
    LocalContrast = 1


class OutputShapeRounding(Enumeration):
    Floor = 0
    Ceiling = 1


class PaddingMethod(Enumeration):
    IgnoreValue = 0  # the padding counts toward an average's divisor
    Exclude = 1


class PaddingMode(Enumeration):
    Constant = 0
    Reflect = 1
    Symmetric = 2


class PoolingAlgorithm(Enumeration):
    Max = 0
    Average = 1
    L2 = 2


class ResizeMethod(Enumeration):
    Bilinear = 0
    NearestNeighbor = 1


class UnaryOperation(Enumeration):
    Abs = 0
    Exp = 1
    Sqrt = 2
    Rsqrt = 3
    Neg = 4


ActivationFunction_Sigmoid = ActivationFunction.Sigmoid
ActivationFunction_TanH = ActivationFunction.TanH
ActivationFunction_Linear = ActivationFunction.Linear
ActivationFunction_ReLu = ActivationFunction.ReLu
ActivationFunction_BoundedReLu = ActivationFunction.BoundedReLu
ActivationFunction_SoftReLu = ActivationFunction.SoftReLu
ActivationFunction_LeakyReLu = ActivationFunction.LeakyReLu
ActivationFunction_Abs = ActivationFunction.Abs
ActivationFunction_Sqrt = ActivationFunction.Sqrt
ActivationFunction_Square = ActivationFunction.Square
ActivationFunction_Elu = ActivationFunction.Elu
ActivationFunction_HardSwish = ActivationFunction.HardSwish

ArgMinMaxFunction_Min = ArgMinMaxFunction.Min
ArgMinMaxFunction_Max = ArgMinMaxFunction.Max

ComparisonOperation_Equal = ComparisonOperation.Equal
ComparisonOperation_Greater = ComparisonOperation.Greater
ComparisonOperation_GreaterOrEqual = ComparisonOperation.GreaterOrEqual
ComparisonOperation_Less = ComparisonOperation.Less
ComparisonOperation_LessOrEqual = ComparisonOperation.LessOrEqual
ComparisonOperation_NotEqual = ComparisonOperation.NotEqual

DataLayout_NCHW = DataLayout.NCHW
DataLayout_NHWC = DataLayout.NHWC

DataType_Float16 = DataType.Float16
DataType_Float32 = DataType.Float32
DataType_QAsymmU8 = DataType.QAsymmU8
DataType_Signed32 = DataType.Signed32
DataType_Boolean = DataType.Boolean
DataType_QSymmS16 = DataType.QSymmS16
DataType_QSymmS8 = DataType.QSymmS8
DataType_QAsymmS8 = DataType.QAsymmS8

NormalizationAlgorithmChannel_Across = NormalizationAlgorithmChannel.Across
NormalizationAlgorithmChannel_Within = NormalizationAlgorithmChannel.Within

NormalizationAlgorithmMethod_LocalBrightness = NormalizationAlgorithmMethod.LocalBrightness
NormalizationAlgorithmMethod_LocalContrast = NormalizationAlgorithmMethod.LocalContrast

OutputShapeRounding_Floor = OutputShapeRounding.Floor
OutputShapeRounding_Ceiling = OutputShapeRounding.Ceiling

PaddingMethod_IgnoreValue = PaddingMethod.IgnoreValue
PaddingMethod_Exclude = PaddingMethod.Exclude

PaddingMode_Constant = PaddingMode.Constant
PaddingMode_Reflect = PaddingMode.Reflect
PaddingMode_Symmetric = PaddingMode.Symmetric

PoolingAlgorithm_Max = PoolingAlgorithm.Max
PoolingAlgorithm_Average = PoolingAlgorithm.Average
PoolingAlgorithm_L2 = PoolingAlgorithm.L2

ResizeMethod_Bilinear = ResizeMethod.Bilinear
ResizeMethod_NearestNeighbor = ResizeMethod.NearestNeighbor

UnaryOperation_Abs = UnaryOperation.Abs
UnaryOperation_Exp = UnaryOperation.Exp
UnaryOperation_Sqrt = UnaryOperation.Sqrt
UnaryOperation_Rsqrt = UnaryOperation.Rsqrt
UnaryOperation_Neg = UnaryOperation.Neg
