"""PyArmNN on Tilewright: `import tilewright.compat.armnn as ann` in place of `pyarmnn`."""

from tilewright.compat.armnn import android, descriptors, enums
from tilewright.compat.armnn.backends import (
    BackendId,
    GetILayerSupportByBackendId,
    IDeviceSpec,
    LayerSupportHandle,
)
from tilewright.compat.armnn.descriptors import *  # noqa: F403
from tilewright.compat.armnn.enums import *  # noqa: F403
from tilewright.compat.armnn.errors import (
    InvalidArgumentException,
    LayerValidationException,
    ParseException,
)
from tilewright.compat.armnn.infos import PermutationVector, TensorInfo, TensorShape
from tilewright.compat.armnn.network import INetwork
from tilewright.compat.armnn.optimizer import IOptimizedNetwork, Optimize, OptimizerOptions
from tilewright.compat.armnn.parsers.onnx import IOnnxParser
from tilewright.compat.armnn.parsers.tflite import ITfLiteParser, TfLiteParserOptions
from tilewright.compat.armnn.pooling import (
    CreatePool2dAttributes,
    InferPooling2dOutputShape,
    Pool2dAttributes,
    ValidatePooling2d,
)
from tilewright.compat.armnn.profiler import IProfiler, ProfilerData, get_profiling_data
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
    "BackendId",
    "ConstTensor",
    "CreatePool2dAttributes",
    "CreationOptions",
    "GetILayerSupportByBackendId",
    "GetMajorVersion",
    "GetMinorVersion",
    "GetVersion",
    "IConnectableLayer",
    "IDeviceSpec",
    "IInputSlot",
    "INetwork",
    "INetworkProperties",
    "IOnnxParser",
    "IOptimizedNetwork",
    "IOutputSlot",
    "IProfiler",
    "IRuntime",
    "ITfLiteParser",
    "InferPooling2dOutputShape",
    "InvalidArgumentException",
    "LayerSupportHandle",
    "LayerValidationException",
    "Optimize",
    "OptimizerOptions",
    "ParseException",
    "PermutationVector",
    "Pool2dAttributes",
    "ProfilerData",
    "Tensor",
    "TensorInfo",
    "TensorShape",
    "TfLiteParserOptions",
    "ValidatePooling2d",
    "android",
    "dequantize",
    "get_profiling_data",
    "make_input_tensors",
    "make_output_tensors",
    "quantize",
    "workload_tensors_to_ndarray",
]
__all__ += descriptors.__all__
__all__ += enums.__all__
__version__ = __arm_ml_version__ = ARMNN_VERSION
