"""The `forward` of a converted module, which runs the module's own with `Serving` on."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._device import DeviceContext

from tilewright.interop.torch._core.signatures import watcher
from tilewright.interop.torch._serving.modes import Notes, Serving, Tracing
from tilewright.interop.torch._serving.ways import Arguments, Keywords

_WINDOWED = "Conv ConvTranspose BatchNorm MaxPool AvgPool LPPool AdaptiveMaxPool AdaptiveAvgPool"
RANKED = [f"{family}{rank}d" for family in _WINDOWED.split() for rank in (1, 2, 3)]
_OTHERS = nn.Linear, nn.LayerNorm, nn.RMSNorm, nn.GroupNorm, nn.Upsample, nn.MultiheadAttention
# The layers that are known to make a call that is served. Any other module may make some too.
LAYERS = (*(getattr(nn, name) for name in RANKED), *_OTHERS)

_WITH_FAST_PATH = nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention
_FORWARDED = ("__name__", "__qualname__", "__code__", "__func__", "__self__")
_mode_count, _mode_at = torch._C._len_torch_function_stack, torch._C._get_function_stack_at
_pop_mode, _push_mode = torch._C._pop_torch_function_stack, torch._C._push_on_torch_function_stack
_is_compiling_frames = torch._C._dynamo.eval_frame.get_eval_frame_callback


class Forward:
    """It stands in the module's attributes, and passes for the method that it wraps."""

    def __init__(self, module: nn.Module, algorithm: str) -> None:
        self.module, self.is_on = module, True
        self.replaced = vars(module).get("forward")  # if another library has wrapped it
        self.is_layer = isinstance(module, LAYERS)
        self.has_fast_path = isinstance(module, _WITH_FAST_PATH)
        self.reset(algorithm)

    def reset(self, algorithm: str) -> None:
        self.algorithm, self.notes = algorithm, Notes()
        self._idle_form: Any = None  # of an input on which the module itself had nothing served

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            if not (self.is_layer and self.is_on) or torch.compiler.is_exporting():
                return self._run(arguments, keywords)
            with Tracing(self.algorithm):
                return self._run(arguments, keywords)
        if not ((count := _mode_count()) and type(_mode_at(count - 1)) is Serving):
            return self._serve(count, arguments, keywords)
        outer = _pop_mode()
        try:
            return self._serve(count - 1, arguments, keywords)
        finally:
            _push_mode(outer)

    def _serve(self, other_modes: int, arguments: Arguments, keywords: Keywords) -> Any:
        """A mode adds a microsecond or more to each of PyTorch's calls, so it is on sparingly."""
        if other_modes and type(_mode_at(other_modes - 1)) is not DeviceContext:
            return self._leave("a tracer or a function mode watches it", arguments, keywords)
        if reason := watcher():
            return self._leave(reason, arguments, keywords)
        form = None if keywords or len(arguments) != 1 else self._form(arguments[0])
        is_idle = form is not None and form == self._idle_form
        if is_idle or not self.is_on or (_is_compiling_frames() and not self.is_layer):
            return self._run(arguments, keywords)
        if self.has_fast_path and self._needs_fast_path(arguments, keywords):
            with torch._C.DisableTorchFunction():
                return self._leave("its sequences have several lengths", arguments, keywords)
        _push_mode(mode := Serving(self.algorithm, self.notes))
        try:
            result = self._run(arguments, keywords)
        finally:
            _pop_mode()
        self._idle_form = None if mode.has_served else form
        return result

    def _form(self, x: Any) -> Any:
        """What decides, in inference, whether the module's calls on a sole input are served."""
        if type(x) is not Tensor or torch.is_grad_enabled() or self.has_fast_path:
            return None
        if x.layout is not torch.strided or x.is_nested:
            return None
        modes = self.module.training, torch.is_autocast_enabled("cpu")
        return x.shape, x.stride(), x.dtype, x.is_cpu, modes

    def _needs_fast_path(self, arguments: Arguments, keywords: Keywords) -> bool:
        """Whether a transformer's result depends on its fast path, which any mode turns off.

        Only that takes nested tensors, and gives zeros where an encoder's input is padding.
        """
        first: Any = (*arguments, *keywords.values(), None)[0]
        if type(first) is not Tensor:
            return False
        padding = arguments[2] if len(arguments) > 2 else keywords.get("src_key_padding_mask")
        may_nest = getattr(self.module, "use_nested_tensor", False) and not self.module.training
        may_pad = (
            padding is not None or type(self.module).forward is not nn.TransformerEncoder.forward
        )
        return bool(first.is_nested or (may_nest and may_pad))

    def _leave(self, reason: str, arguments: Arguments, keywords: Keywords) -> Any:
        if self.is_layer:
            self.notes["forward", reason] = None
        return self._run(arguments, keywords)

    def _run(self, arguments: Arguments, keywords: Keywords) -> Any:
        if self.replaced is None:
            return type(self.module).forward(self.module, *arguments, **keywords)
        return self.replaced(*arguments, **keywords)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The module's own `forward`, in which `inspect` finds the signature."""
        own: Callable[..., Any] = self.replaced or type(self.module).forward.__get__(self.module)
        return own

    def __getattr__(self, name: str) -> Any:
        if name not in _FORWARDED:
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)
