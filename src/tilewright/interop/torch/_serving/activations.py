"""PyTorch's activations, as converted models run them. A compiler finds them for itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import tilewright as tw
from tilewright.interop.torch._core.fills import fill
from tilewright.interop.torch._core.operators import (
    Binding,
    Call,
    Gradients,
    Operator,
    differentiate,
)
from tilewright.interop.torch._core.tensors import empty_like
from tilewright.interop.torch._ops.elementwise import _elementwise_backward, elementwise

# PyTorch's function for each post-op, which takes the same numbers.
_STOCK: Mapping[str, Callable[..., Tensor]] = {
    "clip": functional.hardtanh,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "hard_swish": functional.hardswish,
    "leaky_relu": functional.leaky_relu,
    "mish": functional.mish,
    "silu": functional.silu,
}


@Operator
def _activation(x: Tensor, post_ops: str, numbers: Sequence[float]) -> Tensor:
    return fill(empty_like(x), tw.Elementwise, **locals())


@Operator
def _relu(x: Tensor) -> Tensor:
    return fill(empty_like(x), tw.Elementwise, x, post_ops="relu")


@differentiate(_activation, "x")
def _(call: Call, dy: Tensor) -> Gradients:
    x, kind, numbers = call.arguments
    if torch.is_grad_enabled():  # PyTorch knows the second derivative
        return {
            "x": lambda: torch.autograd.grad(_STOCK[kind](x, *numbers), x, dy, create_graph=True)[0]
        }
    return {"x": lambda: _elementwise_backward(dy, x, kind, numbers)}


@differentiate(_relu, "result")
def _(call: Call, dy: Tensor) -> Gradients:
    if torch.is_grad_enabled():
        return {"x": lambda: torch.ops.aten.threshold_backward(dy, *call.results, 0)}
    return {"x": lambda: _elementwise_backward(dy, *call.results, "relu", ())}


def may_overwrite(x: Tensor) -> bool:
    """Whether PyTorch has no rules of its own for changing x in place."""
    if x.requires_grad:
        return not (x.is_leaf or x._is_view())
    return not x.is_inference() or bool(torch.is_inference_mode_enabled())


def overwrite(binding: Binding, x: Tensor) -> Tensor:
    """Apply an activation in place."""
    if not (x.requires_grad and torch.is_grad_enabled()):
        binding.run([x], x)
        torch.autograd.graph.increment_version(x)
        return x
    return tilewright_overwrite.apply(
        binding, x, *([elementwise(x)] if binding.is_saved[0] else [])
    )


class tilewright_overwrite(torch.autograd.Function):  # as autograd shows it
    """An activation that writes to x. A gradient that needs the input goes to a copy of that."""

    @staticmethod
    def forward(ctx: Any, binding: Binding, x: Tensor, copy: Tensor | None = None) -> Tensor:
        binding.run([x], x)
        ctx.mark_dirty(x)
        binding.keep(ctx, [copy], x)
        return x

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        others = [None] * (len(ctx.needs_input_grad) - 1)
        return *others, *ctx.binding.gradients(ctx, [True], dy)


def _activate(kind: str, x: Tensor, *numbers: float) -> Any:
    if not x.is_floating_point() or empty_like(x).stride() != x.stride():
        return "its input is not dense in a usual memory format"
    return _relu(x) if kind == "relu" else _activation(x, kind, [*map(float, numbers)])


def _plain(
    kind: str, numbers: Sequence[float], _: str, input: Tensor, inplace: bool = False
) -> Any:
    return _activate(kind, input, *numbers)


def _gelu(_: str, input: Tensor, *, approximate: str = "none") -> Any:
    return _activate(tw.post.gelu(approximate).kind, input)


def _hardtanh(_: str, input: Tensor, min_val: float, max_val: float, inplace: bool) -> Any:
    return _activate("clip", input, min_val, max_val) if min_val < max_val else "it has no range"


def _leaky_relu(_: str, input: Tensor, negative_slope: float, inplace: bool) -> Any:
    return _activate("leaky_relu", input, negative_slope)


# Translations, as for the other functions. None works in place: see `overwrite`.
ACTIVATIONS: Mapping[str, Callable[..., Any]] = {
    "gelu": _gelu,
    "hardswish": partial(_plain, "hard_swish", ()),
    "hardtanh": _hardtanh,
    "leaky_relu": _leaky_relu,
    "mish": partial(_plain, "mish", ()),
    "relu": partial(_plain, "relu", ()),
    "relu6": partial(_plain, "clip", (0, 6)),
    "silu": partial(_plain, "silu", ()),
}
