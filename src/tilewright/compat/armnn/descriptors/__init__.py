"""The parameters of layers. They compare by value, pickle, and go through `tw.dumps`."""

from tilewright.compat.armnn.descriptors.base import (
    BaseDescriptor,
    NullDescriptor,
    StringifyLayerParameters,
)
from tilewright.compat.armnn.descriptors.movement import (
    BatchToSpaceNdDescriptor,
    GatherDescriptor,
    PadDescriptor,
    PermuteDescriptor,
    ReshapeDescriptor,
    SliceDescriptor,
    SpaceToBatchNdDescriptor,
    SpaceToDepthDescriptor,
    StackDescriptor,
    StridedSliceDescriptor,
    TransposeDescriptor,
)
from tilewright.compat.armnn.descriptors.numeric import (
    ActivationDescriptor,
    ArgMinMaxDescriptor,
    BatchNormalizationDescriptor,
    ComparisonDescriptor,
    DetectionPostProcessDescriptor,
    ElementwiseUnaryDescriptor,
    FillDescriptor,
    FullyConnectedDescriptor,
    InstanceNormalizationDescriptor,
    L2NormalizationDescriptor,
    MeanDescriptor,
    NormalizationDescriptor,
    SoftmaxDescriptor,
)
from tilewright.compat.armnn.descriptors.views import (
    ConcatDescriptor,
    CreateDescriptorForConcatenation,
    SplitterDescriptor,
)
from tilewright.compat.armnn.descriptors.windows import (
    Convolution2dDescriptor,
    DepthwiseConvolution2dDescriptor,
    Pooling2dDescriptor,
    ResizeDescriptor,
    TransposeConvolution2dDescriptor,
)
from tilewright.planning.saving import register

__all__ = [
    "ActivationDescriptor",
    "ArgMinMaxDescriptor",
    "BaseDescriptor",
    "BatchNormalizationDescriptor",
    "BatchToSpaceNdDescriptor",
    "ComparisonDescriptor",
    "ConcatDescriptor",
    "Convolution2dDescriptor",
    "CreateDescriptorForConcatenation",
    "DepthToSpaceDescriptor",
    "DepthwiseConvolution2dDescriptor",
    "DetectionPostProcessDescriptor",
    "ElementwiseUnaryDescriptor",
    "FillDescriptor",
    "FullyConnectedDescriptor",
    "GatherDescriptor",
    "InstanceNormalizationDescriptor",
    "L2NormalizationDescriptor",
    "LogSoftmaxDescriptor",
    "MeanDescriptor",
    "NormalizationDescriptor",
    "NullDescriptor",
    "PadDescriptor",
    "PermuteDescriptor",
    "Pooling2dDescriptor",
    "ReshapeDescriptor",
    "ResizeDescriptor",
    "SliceDescriptor",
    "SoftmaxDescriptor",
    "SpaceToBatchNdDescriptor",
    "SpaceToDepthDescriptor",
    "SplitterDescriptor",
    "StackDescriptor",
    "StridedSliceDescriptor",
    "StringifyLayerParameters",
    "TransposeConvolution2dDescriptor",
    "TransposeDescriptor",
]

DepthToSpaceDescriptor = SpaceToDepthDescriptor
LogSoftmaxDescriptor = SoftmaxDescriptor

for _kind in map(globals().__getitem__, __all__):
    if isinstance(_kind, type) and issubclass(_kind, BaseDescriptor) and _kind != BaseDescriptor:
        register(f"armnn.{_kind.__name__}", _kind, _kind._saved, _kind._restored)
