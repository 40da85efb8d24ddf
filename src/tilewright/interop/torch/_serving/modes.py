"""The modes in which calls of `torch.nn.functional` go to Tilewright: as they run, or as traced."""

from __future__ import annotations

from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode, redispatch_function

from tilewright.errors import Error
from tilewright.interop.torch._core.signatures import is_transformed, saving_hooks
from tilewright.interop.torch._serving.activations import ACTIVATIONS
from tilewright.interop.torch._serving.functional import translate
from tilewright.interop.torch._serving.ways import NAMES, TRANSLATIONS, Arguments, Function, serve

# The calls that a layer has made: each function, with the reason if it was left to PyTorch.
Notes: TypeAlias = dict[tuple[str, str | None], None]

_COMPOSED = functional.multi_head_attention_forward  # which is written in terms of the others
_SERVED = frozenset((*NAMES, _COMPOSED))
TRACED = frozenset(f for f in _SERVED if NAMES.get(f) not in ACTIVATIONS)


class Serving(TorchFunctionMode):
    """Serves the calls that one run of a module makes, and adds them to its notes."""

    def __init__(self, algorithm: str, notes: Notes) -> None:
        self.algorithm, self.notes, self.has_served = algorithm, notes, False
        self._hooks = saving_hooks(True)

    def __torch_function__(
        self, function: Function, types: Any, arguments: Arguments = (), keywords: Any = None
    ) -> Any:
        if function not in _SERVED or torch.compiler.is_dynamo_compiling():
            return function(*arguments, **keywords) if keywords else function(*arguments)
        keywords = keywords or {}
        if function is _COMPOSED:
            return _within(self, function, types, arguments, keywords)
        if self._hooks == saving_hooks(True):
            result, reason = serve(function, self.algorithm, arguments, keywords)
        else:  # it will be recomputed outside this mode, and must save the same tensors then
            result, reason = function(*arguments, **keywords), "it is checkpointed on its own"
        self.notes[NAMES[function], reason] = None
        self.has_served |= reason is None
        return result


class Tracing(TorchFunctionMode):
    """Puts the operators in the place of all the calls that they serve, for a compiler."""

    def __init__(self, algorithm: str) -> None:
        self.algorithm = algorithm

    def __torch_function__(
        self, function: Function, types: Any, arguments: Arguments = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if function not in TRACED or is_transformed():
            return function(*arguments, **keywords)
        if function is _COMPOSED:
            if not torch.compiler.is_dynamo_compiling():
                return _within(self, function, types, arguments, keywords)
        elif all(map(_is_traceable, (*arguments, *keywords.values()))):
            try:
                result = translate(TRANSLATIONS[function], self.algorithm, arguments, keywords)
            except Error as error:
                result = str(error)
            if not isinstance(result, str):
                return result
        return function(*arguments, **keywords)


def _is_traceable(value: Any) -> bool:
    """Whether a traced value is no tensor, or stands for a dense one of no subclass on the CPU."""
    if not isinstance(value, Tensor):
        return True
    is_dense = value.device.type == "cpu" and value.layout == torch.strided and not value.is_nested
    return is_dense and not hasattr(value, "__tensor_flatten__")


def _within(
    mode: TorchFunctionMode, function: Function, types: Any, arguments: Arguments, keywords: Any
) -> Any:
    """Call a function with the mode on for the calls that it makes, unless a subclass wants it."""
    if any(kind is not Tensor for kind in types):
        return function(*arguments, **keywords)
    with mode:
        return redispatch_function(function, types, arguments, keywords)
