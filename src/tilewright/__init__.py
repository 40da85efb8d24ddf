"""Neural-network primitives for NumPy arrays, on vector kernels generated at run time."""

from tilewright import _deferred, post
from tilewright._deferred import load_model
from tilewright._version import __version__
from tilewright.errors import (
    ArgumentError,
    DeviceError,
    DTypeError,
    Error,
    FormatError,
    ShapeError,
    UnsupportedError,
)
from tilewright.functions.convolution import (
    conv,
    conv_backward_data,
    conv_backward_weights,
    conv_transpose,
)
from tilewright.functions.elementwise import elementwise, elementwise_backward
from tilewright.functions.matmul import matmul, matmul_backward
from tilewright.functions.normalization import RunningStatistics, batch_norm, batch_norm_backward
from tilewright.functions.pad import pad, pad_backward
from tilewright.functions.pooling import pool, pool_backward
from tilewright.functions.reduction import moments, reduce, reduce_backward
from tilewright.operations.convolution import (
    Conv,
    ConvBackwardData,
    ConvBackwardWeights,
    ConvTranspose,
)
from tilewright.operations.elementwise import Elementwise, ElementwiseBackward
from tilewright.operations.matmul import Matmul, MatmulBackward
from tilewright.operations.normalization import BatchNorm, BatchNormBackward
from tilewright.operations.operation import Operation
from tilewright.operations.pad import Pad, PadBackward
from tilewright.operations.pooling import Pool, PoolBackward
from tilewright.operations.quantization import Quantized
from tilewright.operations.reduction import Moments, Reduce, ReduceBackward
from tilewright.operations.specs import TensorSpec
from tilewright.planning import limiting as _limiting
from tilewright.planning.plans import plan, plans
from tilewright.planning.saving import dumps, loads
from tilewright.planning.settings import get_threads, set_flush_denormals, set_tf32, set_threads
from tilewright.runtime.plan import Plan
from tilewright.runtime.primitive import Primitive

__all__ = [
    "ArgumentError",
    "BatchNorm",
    "BatchNormBackward",
    "Conv",
    "ConvBackwardData",
    "ConvBackwardWeights",
    "ConvTranspose",
    "DTypeError",
    "DeviceError",
    "Elementwise",
    "ElementwiseBackward",
    "Error",
    "FormatError",
    "Matmul",
    "MatmulBackward",
    "Moments",
    "Operation",
    "Pad",
    "PadBackward",
    "Plan",
    "Pool",
    "PoolBackward",
    "Primitive",
    "Quantized",
    "Reduce",
    "ReduceBackward",
    "RunningStatistics",
    "ShapeError",
    "TensorSpec",
    "UnsupportedError",
    "__version__",
    "batch_norm",
    "batch_norm_backward",
    "conv",
    "conv_backward_data",
    "conv_backward_weights",
    "conv_transpose",
    "dumps",
    "elementwise",
    "elementwise_backward",
    "get_threads",
    "load_model",
    "loads",
    "matmul",
    "matmul_backward",
    "moments",
    "pad",
    "pad_backward",
    "plan",
    "plans",
    "pool",
    "pool_backward",
    "post",
    "reduce",
    "reduce_backward",
    "set_flush_denormals",
    "set_tf32",
    "set_threads",
]

_deferred.set_hooks()
_limiting.offer_to_threadpoolctl()
