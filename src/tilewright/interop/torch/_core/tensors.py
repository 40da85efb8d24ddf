"""Tensors' forms: how results lie, and the specs and arrays that stand for tensors."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from tilewright import errors
from tilewright.operations.elements import DType, as_dtype
from tilewright.operations.intake import Array
from tilewright.operations.specs import LARGEST_BYTES, TensorSpec

FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)

# The buffer that starts at an address. It has no owner, so the caller must keep the tensor alive.
# `Tensor.numpy` is slower, and PyTorch would then refuse to resize the tensor's storage.
memory_at: Callable[[int], Any] = (ctypes.c_char * LARGEST_BYTES).from_address


class ShapeError(errors.ShapeError, RuntimeError):
    """Tensors' shapes do not fit each other or the parameters. PyTorch raises a RuntimeError."""


class Form(NamedTuple):
    """What a gradient needs of a tensor whose values it can do without."""

    shape: Sequence[int]
    channels_last: bool

    @classmethod
    def of(cls, tensor: Tensor | Form) -> Form:
        return cls(tensor.shape, is_channels_last(tensor)) if isinstance(tensor, Tensor) else tensor


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise errors.DTypeError(f"{name} must be a torch.Tensor, got a {type(value).__name__}")


def is_dense_on_cpu(tensor: Tensor) -> bool:
    """Whether the tensor's numbers are those in its memory, where a kernel can read them."""
    is_strided = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    is_lazy = tensor.is_neg() or tensor._is_zerotensor()
    return bool(tensor.is_cpu and is_strided and not is_lazy and not _is_freed(tensor))


def address_of(tensor: Tensor) -> int:
    if _is_freed(tensor):
        raise errors.ArgumentError(
            f"a tensor of shape {tuple(tensor.shape)} has had its storage freed"
        )
    return int(tensor.data_ptr())


def _is_freed(tensor: Tensor) -> bool:
    """Whether its storage was resized to nothing, as sharding and offloading do."""
    return not tensor.untyped_storage().nbytes() and bool(tensor.numel())


def is_channels_last(tensor: Tensor) -> bool:
    """Whether an image or a volume is channels last. As in PyTorch, an ambiguous one is not."""
    return bool(suggest_memory_format(tensor) != torch.contiguous_format)


def empty(like: Tensor, shape: Sequence[int], channels_last: bool, dtype: Any = None) -> Tensor:
    """An uninitialised result. A negative size becomes 0, for the operation to refuse."""
    formats = {4: torch.channels_last, 5: torch.channels_last_3d} if channels_last else {}
    return torch.empty(
        [max(size, 0) if type(size) is int else size for size in shape],
        dtype=dtype or like.dtype,
        device=like.device,
        memory_format=formats.get(len(shape), torch.contiguous_format),
    )


def empty_like(x: Tensor) -> Tensor:
    return empty(x, x.shape, is_channels_last(x))


def without_memory(tensor: Tensor) -> Tensor:
    """A tensor of the same form on the meta device."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def compute_type(x: Tensor) -> torch.dtype:
    """The type of the arithmetic on x, and of its statistics."""
    return torch.promote_types(x.dtype, torch.float32)


@cache
def numpy_type(dtype: torch.dtype) -> DType:
    return as_dtype("a tensor", str(dtype).removeprefix("torch."))


def spec_of(tensor: Tensor) -> TensorSpec:
    return TensorSpec(tuple(tensor.shape), numpy_type(tensor.dtype), strides=tensor.stride())


def array_over(like: Tensor, address: int) -> Array:
    """An array in the form of a tensor, whose first element lies at an address."""
    dtype = numpy_type(like.dtype)
    if 0 in (shape := like.shape):
        return np.empty(shape, dtype)
    if like.is_contiguous():
        return np.ndarray(shape, dtype, memory_at(address))
    strides = [stride * dtype.itemsize for stride in like.stride()]
    return np.ndarray(shape, dtype, memory_at(address), 0, strides)
