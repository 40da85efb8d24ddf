"""Neural-network primitives for NumPy arrays, on vector kernels generated at run time."""

from tilewright import post
from tilewright._version import __version__
from tilewright.engines.planning import plan, plans
from tilewright.engines.settings import get_threads, set_flush_denormals, set_threads
from tilewright.errors import (
    ArgumentError,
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
from tilewright.operations.convolution import (
    Conv,
    ConvBackwardData,
    ConvBackwardWeights,
    ConvTranspose,
)
from tilewright.operations.operation import Operation
from tilewright.operations.specs import TensorSpec
from tilewright.runtime.plan import Plan
from tilewright.runtime.primitive import Primitive

__all__ = [
    "ArgumentError",
    "Conv",
    "ConvBackwardData",
    "ConvBackwardWeights",
    "ConvTranspose",
    "DTypeError",
    "Error",
    "FormatError",
    "Operation",
    "Plan",
    "Primitive",
    "ShapeError",
    "TensorSpec",
    "UnsupportedError",
    "__version__",
    "conv",
    "conv_backward_data",
    "conv_backward_weights",
    "conv_transpose",
    "get_threads",
    "plan",
    "plans",
    "post",
    "set_flush_denormals",
    "set_threads",
]
