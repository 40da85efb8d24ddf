"""PyArmNN on Tilewright: `import tilewright.compat.armnn as ann` in place of `pyarmnn`."""

from tilewright.compat.armnn import android, enums
from tilewright.compat.armnn.backends import (
    BackendId,
    GetILayerSupportByBackendId,
    IDeviceSpec,
    LayerSupportHandle,
)
from tilewright.compat.armnn.descriptors import (
    ActivationDescriptor,
    BaseDescriptor,
    BatchNormalizationDescriptor,
    Convolution2dDescriptor,
    DepthwiseConvolution2dDescriptor,
    MeanDescriptor,
    NullDescriptor,
    PadDescriptor,
    Pooling2dDescriptor,
    StringifyLayerParameters,
)
from tilewright.compat.armnn.enums import *  # noqa: F403
from tilewright.compat.armnn.errors import InvalidArgumentException, LayerValidationException
from tilewright.compat.armnn.infos import TensorInfo, TensorShape
from tilewright.compat.armnn.network import INetwork
from tilewright.compat.armnn.optimizer import IOptimizedNetwork, Optimize, OptimizerOptions
from tilewright.compat.armnn.pooling import (
    CreatePool2dAttributes,
    InferPooling2dOutputShape,
    Pool2dAttributes,
    ValidatePooling2d,
)
from tilewright.compat.armnn.quantization import dequantize, quantize
from tilewright.compat.armnn.runtime import CreationOptions, INetworkProperties, IRuntime
from tilewright.compat.armnn.slots import IConnectableLayer, IInputSlot, IOutputSlot
from tilewright.compat.armnn.tensors import (
    ConstTensor,
    Tensor,
    make_input_tensors,
    make_output_tensors,
    workload_tensors_to_ndarray,
)
from tilewright.compat.armnn.version import (
    ARMNN_VERSION,
    GetMajorVersion,
    GetMinorVersion,
    GetVersion,
)

__all__ = [
    "ARMNN_VERSION",
    "ActivationDescriptor",
    "BackendId",
    "BaseDescriptor",
    "BatchNormalizationDescriptor",
    "ConstTensor",
    "Convolution2dDescriptor",
    "CreatePool2dAttributes",
    "CreationOptions",
    "DepthwiseConvolution2dDescriptor",
    "GetILayerSupportByBackendId",
    "GetMajorVersion",
    "GetMinorVersion",
    "GetVersion",
    "IConnectableLayer",
    "IDeviceSpec",
    "IInputSlot",
    "INetwork",
    "INetworkProperties",
    "IOptimizedNetwork",
    "IOutputSlot",
    "IRuntime",
    "InferPooling2dOutputShape",
    "InvalidArgumentException",
    "LayerSupportHandle",
    "LayerValidationException",
    "MeanDescriptor",
    "NullDescriptor",
    "Optimize",
    "OptimizerOptions",
    "PadDescriptor",
    "Pool2dAttributes",
    "Pooling2dDescriptor",
    "StringifyLayerParameters",
    "Tensor",
    "TensorInfo",
    "TensorShape",
    "ValidatePooling2d",
    "android",
    "dequantize",
    "make_input_tensors",
    "make_output_tensors",
    "quantize",
    "workload_tensors_to_ndarray",
]
__all__ += enums.__all__
__version__ = __arm_ml_version__ = ARMNN_VERSION
