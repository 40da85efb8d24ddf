"""Which calls of a converted model Tilewright speeds up.

A call here spends some 10 µs more in Python than PyTorch's does, and 50 µs more with its gradient.
The kernels must win that back. The limits are where they do so, on Zen 5 with two threads. They
follow from shapes alone, so that a model gives the same bits in every run.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

import tilewright as tw
from tilewright.operations.convolution import Convolution
from tilewright.operations.elements import is_bfloat16
from tilewright.operations.operation import Operation

_HAS_AMX = bool(torch.cpu._is_amx_tile_supported())
_HAS_BFLOAT16 = bool(torch.cpu._is_avx512_bf16_supported())
_PRODUCTS_FOR_A_READ = 16  # the multiplications that take as long as to fetch a weight


class Limit(NamedTuple):
    """The least work at which a call gains: in multiplications, or else in elements."""

    alone: int
    with_gradient: int


_ALWAYS = Limit(0, 0)
_LONE_IMAGE = Limit(1 << 21, 1 << 22)  # where PyTorch spares itself the cost of calling oneDNN
_POINTWISE = Limit(1 << 16, 1 << 16)
_MATMUL = Limit(1 << 22, 1 << 24)
_BFLOAT16_PRODUCT = 1 << 29  # without a gradient, where both sides have instructions for it
_ATTENTION = Limit(1 << 20, 1 << 21)
_MEASURING_NORM = Limit(1 << 18, 1 << 18)
_GROUP_NORM = Limit(1 << 20, 1 << 19)
_SCALAR_IN_PYTORCH = Limit(1 << 15, 1 << 16)  # windows and samples of channels-first images
_VECTORS_IN_PYTORCH = Limit(1 << 19, 1 << 18)  # those of channels-last ones; costly activations
# PyTorch is as quick as memory on these, so only the page faults of large results are to be saved.
_STREAMING = Limit(1 << 22, 1 << 19)


def is_on_amx(x: Tensor) -> bool:
    """Whether PyTorch multiplies this tensor's type with AMX, which Tilewright does not use."""
    return _HAS_AMX and bool(x.dtype == torch.bfloat16)


def is_gainful(operation: Operation, has_gradient: bool) -> bool:
    work, limit = _measured(operation)
    is_narrow = _HAS_BFLOAT16 and is_bfloat16(next(iter(operation.inputs.values())).dtype)
    if is_narrow and isinstance(operation, Convolution | tw.Matmul) and not has_gradient:
        return work >= _BFLOAT16_PRODUCT
    return work >= limit[has_gradient]


def _measured(operation: Operation) -> tuple[int, Limit]:
    x, y = (next(iter(specs.values())) for specs in (operation.inputs, operation.outputs))
    elements = max(x.size, y.size)
    match operation:
        case Convolution():
            w, is_transposed = operation.inputs["w"], isinstance(operation, tw.ConvTranspose)
            pixels = (x if is_transposed else y).size // w.shape[0]
            work = (pixels + _PRODUCTS_FOR_A_READ) * w.size
            if operation.geometry.groups > 1 or is_transposed:
                return work, _ALWAYS
            if x.shape[0] == 1:
                return work, _LONE_IMAGE
            return work, _POINTWISE if math.prod(w.shape[2:]) == 1 else _ALWAYS
        case tw.Matmul():
            depth, columns = operation.inputs["b"].shape
            return (x.size + _PRODUCTS_FOR_A_READ * depth) * columns, _MATMUL
        case tw.Attention():
            return 2 * y.size * operation.sizes.keys, _ATTENTION
        case tw.BatchNorm() if operation.training:
            return elements, _MEASURING_NORM
        case tw.LayerNorm():
            return elements, _MEASURING_NORM if operation.center else _SCALAR_IN_PYTORCH
        case tw.GroupNorm():
            return elements, _GROUP_NORM
        case tw.Pool() | tw.Resize() if math.prod(y.shape[2:]) > 1:
            return elements, _VECTORS_IN_PYTORCH if x.order[-1] == 1 else _SCALAR_IN_PYTORCH
        case tw.Elementwise() if operation.post_ops[0].kind in ("silu", "mish", "gelu_tanh"):
            return elements, _VECTORS_IN_PYTORCH
    return elements, _STREAMING
