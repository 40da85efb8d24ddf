"""The signature of a call: all that its plan depends on, as a key that is quick to make."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad, profiler
from torch.nn import Parameter

from tilewright.interop.torch._core.tensors import is_dense_on_cpu

_SCALARS = frozenset({type(None), bool, int, str})
_SEQUENCES = frozenset({tuple, list, torch.Size})
_dispatch_keys, _is_tracing = torch._C._dispatch_keys, torch._C._is_tracing
_dispatch_modes = torch._C._len_torch_dispatch_stack
saving_hooks = torch._C._autograd._top_saved_tensors_default_hooks


def signature(key: list[Any], values: Iterable[Any]) -> list[Tensor] | None:
    """Extend a key by some arguments, and return their tensors. None if no key can describe them.

    The items of sequences are not looked at: see `are_plain`.
    """
    tensors = []
    for value in values:
        if (kind := type(value)) is Tensor or kind is Parameter:
            try:
                key += value.shape, value.stride(), value.dtype, value.requires_grad
                key.append(not value.untyped_storage().nbytes())
            except RuntimeError:  # it is sparse, nested or batched
                return None
            key.append(_dispatch_keys(value).raw_repr())  # its device, and any lazy negation
            tensors.append(value)
        elif kind in _SCALARS:
            key += kind, value  # the type tells 1 from True
        elif kind in _SEQUENCES:
            key.append(tuple(value))
        elif kind is float or isinstance(value, np.generic):
            key += kind, value or str(value)  # or -0.0 would equal 0.0
        else:
            return None
    return tensors


def are_plain(values: Iterable[Any]) -> bool:
    """Whether kernels can read the tensors among some arguments, and no sequence holds one."""
    for value in values:
        if isinstance(value, Tensor) and not is_dense_on_cpu(value):
            return False
        if type(value) in _SEQUENCES and not all(map(_is_number, value)):
            return False
    return True


def _is_number(item: Any) -> bool:
    return type(item) in _SCALARS or isinstance(item, float | np.generic)


def watcher() -> str | None:
    """What must see each call of a converted model as one of PyTorch's own, if anything."""
    # A checkpoint must save the same tensors twice, though a mode may see only one of the runs.
    if _is_tracing() or (_dispatch_modes() and not saving_hooks(True)):
        return "a tracer or a dispatch mode watches it"
    return "it is under torch.func or in forward mode" if is_transformed() else None


def is_transformed() -> bool:
    return bool(torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0)


def needs_dispatcher() -> bool:
    """Whether anything watches the operators, so that no call may go straight to its launch."""
    return bool(_dispatch_modes() or profiler._is_profiler_enabled or _is_tracing())
