"""Converted modules: each keeps its class, and gets a `Forward`.

PyTorch's tools for tracing, fusing and quantising go by a layer's exact class, so the conversion
lives in attributes of the instance. Pickled models name `_restored` and this module.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from tilewright.errors import ArgumentError
from tilewright.interop.torch._ops.convolution import as_algorithm
from tilewright.interop.torch._serving.forward import LAYERS, RANKED, Forward

Model = TypeVar("Model", bound=nn.Module)

_IDLE = nn.Identity, nn.Dropout, nn.Flatten  # which are common, and make no call that is served


def convert(model: Model, *, algorithm: str = "auto") -> Model:
    """Run a model's layers on Tilewright wherever that is faster, in place, and return the model.

    It serves the calls of `torch.nn.functional` that each module's `forward` makes. Classes,
    parameters, buffers, hooks and the `state_dict` stay as they are. `report` says what was left.

    Each convolution, linear layer and gradient of those uses `algorithm` if that can serve it, and
    else "auto". To change it, convert the model or a part of it again.
    """
    algorithm = as_algorithm("convert", algorithm)
    for module in modules_of("convert", model).values():
        if can_convert(module) and type(module) not in _IDLE:
            _convert_one(module, algorithm)
    return model


def revert(model: Model) -> Model:
    """Undo `convert`, in place, and return the model."""
    for module in modules_of("revert", model).values():
        _revert_one(module)
    return model


def modules_of(name: str, model: nn.Module) -> dict[str, nn.Module]:
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"{name} takes a torch.nn.Module, got a {type(model).__name__}")
    return dict(model.named_modules())


def can_convert(module: nn.Module) -> bool:
    """Whether it is copied by its attributes, unlike scripted, traced and compiled modules."""
    methods = "__reduce__", "__reduce_ex__", "__copy__"
    is_plain = all(
        getattr(type(module), name, None) is getattr(object, name, None) for name in methods
    )
    return is_plain and not isinstance(module, torch.jit.ScriptModule)


def forward_of(module: nn.Module) -> Forward | None:
    """The conversion of a module, even if another library has since wrapped its `forward`."""
    found: Forward | None = vars(module).get("_tilewright")
    return found


class _Attributes(dict[str, Any]):
    """A converted module's `__dict__`. A module that is cloned by its `copy` is a stock one."""

    def copy(self) -> dict[str, Any]:
        return _stock(self)


def _convert_one(module: nn.Module, algorithm: str) -> nn.Module:
    if forward := forward_of(module):
        forward.reset(algorithm)
    else:
        forward = Forward(module, algorithm)
        methods = {name: partial(method, module) for name, method in _METHODS.items()}
        module.__dict__ = _Attributes(vars(module) | methods, forward=forward, _tilewright=forward)
    return module


def _revert_one(module: nn.Module) -> None:
    if forward := forward_of(module):
        forward.is_on = False  # in case another library has wrapped it
        module.__dict__ = _stock(vars(module))


def _stock(attributes: dict[str, Any]) -> dict[str, Any]:
    """A module's attributes without its conversion."""
    stock = {name: v for name, v in attributes.items() if name not in (*_METHODS, "_tilewright")}
    if "_tilewright" in attributes and attributes["_tilewright"] is attributes.get("forward"):
        replaced = stock.pop("forward").replaced
        stock |= {"forward": replaced} if replaced else {}
    return stock


def _name(module: nn.Module) -> str:
    return "tilewright." * isinstance(module, LAYERS) + str(type(module)._get_name(module))


def _description(module: nn.Module) -> str:
    algorithm, stock = module._tilewright.algorithm, str(type(module).extra_repr(module))
    is_shown = algorithm != "auto" and isinstance(module, nn.modules.conv._ConvNd)
    return f"{stock}, {algorithm=}" if is_shown else stock


def _reduced(module: nn.Module, protocol: int) -> tuple[Any, ...]:
    """For `copy` and `pickle`. A copy is converted anew, so that it never runs the original."""
    stock: Any = object.__reduce_ex__(module, protocol)
    make, arguments, state, *rest = stock
    state = _stock(state) if isinstance(state, dict) else state
    return _restored, (make, arguments, module._tilewright.algorithm), state, *rest


def _restored(make: Callable[..., nn.Module], arguments: tuple[Any, ...], algorithm: str) -> Any:
    return _convert_one(make(*arguments), algorithm)


def _scriptable(module: nn.Module) -> Any:
    """For `torch.jit.script`: a stock twin of the module, whose children it may replace."""
    stock = object.__new__(type(module))
    vars(stock).update(_stock(vars(module)), _modules=dict(module._modules))
    return getattr(stock, "__prepare_scriptable__", lambda: stock)()


_METHODS: dict[str, Callable[..., Any]] = {
    "_get_name": _name,
    "extra_repr": _description,
    "__reduce_ex__": _reduced,
    "__prepare_scriptable__": _scriptable,
}


def __getattr__(name: str) -> type:
    """The migration of whole models that were saved when a layer had a class of this module."""
    if name not in RANKED:
        raise AttributeError(name)

    def migrate(layer: nn.Module, state: dict[str, Any]) -> None:
        layer.__class__, algorithm = getattr(nn, name), state.pop("_tilewright_algorithm", "auto")
        layer.__setstate__(state)
        _convert_one(layer, algorithm)

    return type(name, (getattr(nn, name),), {"__setstate__": migrate, "__module__": __name__})
