"""What PyTorch keeps beside a tensor's memory, and DLPack does not carry."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from tilewright.operations.elements import DType, bfloat16

_FLOATS = {f"torch.float{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)}


def is_negated(value: Any) -> bool:
    """Whether a value is a tensor that holds a negation as a flag, as `z.conj().imag` does."""
    return _is_tensor(value) and bool(value.is_neg())


def resolved(value: Any) -> Any:
    """The value, or a copy whose memory holds the numbers that it stands for."""
    return value.resolve_neg() if is_negated(value) else value


def is_on_gpu(value: Any) -> bool:
    return _is_tensor(value) and bool(value.is_cuda)


def plain_float_type(value: Any) -> DType | None:
    """The type of a strided tensor of floats whose memory holds all that there is to know of it."""
    torch: Any = sys.modules.get("torch")
    if torch is None or type(value) is not torch.Tensor or value.layout is not torch.strided:
        return None
    if value.requires_grad or value.is_neg() or value.is_nested or not torch._C._has_storage(value):
        return None
    return bfloat16() if value.dtype is torch.bfloat16 else _FLOATS.get(str(value.dtype))


def current_stream(ordinal: int) -> int:
    """The handle of the stream that PyTorch now uses on a GPU, which is 0 for the default one."""
    return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(ordinal))  # as Triton asks it


def exporting(value: Any) -> AbstractContextManager[Any]:
    """A context in which a tensor's GPU is current, since PyTorch exports from no other."""
    return sys.modules["torch"].cuda.device(value.device) if is_on_gpu(value) else nullcontext()


def mark_written(value: Any) -> None:
    """Raise a tensor's version, by which autograd sees that one that it saved has changed.

    An object that wraps a caller's array keeps that array as its `_lender`.
    """
    while hasattr(value, "_lender"):
        value = value._lender
    if _is_tensor(value):
        sys.modules["torch"].autograd.graph.increment_version(value)


def _is_tensor(value: Any) -> bool:
    """Whether a value is a PyTorch tensor. None exists until the caller has imported PyTorch."""
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))
