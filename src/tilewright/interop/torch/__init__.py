"""The primitives as PyTorch operators, and a switch that moves a model's layers over to them.

The functions take and return CPU tensors of a floating-point type, with channels first, and work
under autograd and `torch.compile`. Their keywords mean what they do in the NumPy functions.
"""

from tilewright.interop.torch._attention import attention
from tilewright.interop.torch._convolution import conv, conv_transpose
from tilewright.interop.torch._elementwise import elementwise, pad
from tilewright.interop.torch._modules import convert, revert
from tilewright.interop.torch._normalization import batch_norm, group_norm, layer_norm
from tilewright.interop.torch._pooling import pool
from tilewright.interop.torch._reduction import moments, reduce
from tilewright.interop.torch._resize import resize
from tilewright.interop.torch._softmax import softmax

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
    "resize",
    "revert",
    "softmax",
]
