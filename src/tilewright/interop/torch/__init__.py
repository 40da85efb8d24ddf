"""Tilewright in PyTorch: a switch for whole models, and the primitives as operators.

The functions take and return CPU tensors of a floating-point type, with channels first, and work
under autograd and `torch.compile`. Their keywords mean what they do in the NumPy functions.
"""

from tilewright.interop.torch._core.memory import release_memory
from tilewright.interop.torch._modules import convert, revert
from tilewright.interop.torch._ops import flops as _flops
from tilewright.interop.torch._ops.attention import attention
from tilewright.interop.torch._ops.convolution import conv, conv_transpose
from tilewright.interop.torch._ops.elementwise import elementwise, pad
from tilewright.interop.torch._ops.normalization import batch_norm, group_norm, layer_norm
from tilewright.interop.torch._ops.pooling import pool
from tilewright.interop.torch._ops.reduction import moments, reduce
from tilewright.interop.torch._ops.resize import resize
from tilewright.interop.torch._ops.softmax import softmax
from tilewright.interop.torch._report import report

__all__ = [
    "attention",
    "batch_norm",
    "conv",
    "conv_transpose",
    "convert",
    "elementwise",
    "group_norm",
    "layer_norm",
    "moments",
    "pad",
    "pool",
    "reduce",
    "release_memory",
    "report",
    "resize",
    "revert",
    "softmax",
]


def _register_backend() -> None:
    """Name the backend where no entry point does. Importing PyTorch's compiler takes seconds."""
    from importlib.metadata import entry_points

    if not entry_points(group="torch_dynamo_backends", name="tilewright"):
        from torch._dynamo import register_backend

        from tilewright.interop.torch._backend import compile_graph

        register_backend(compile_graph, "tilewright")


_flops.register()
_register_backend()
