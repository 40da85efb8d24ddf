"""PyTorch's activations and their gradients, as post-ops."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx

from tilewright import post
from tilewright.graph.layers.arithmetic import step
from tilewright.graph.layers.base import Step
from tilewright.interop.torch._backend.nodes import named_arguments

aten = torch.ops.aten


def _gelu(approximate: str, **_: Any) -> Step:
    return step(post.gelu(approximate).kind)


def _clip(min_val: float, max_val: float, **_: Any) -> Step | None:
    return step("clip", min_val, max_val) if min_val <= max_val else None


def _leaky_relu(negative_slope: float, **_: Any) -> Step:
    return step("leaky_relu", negative_slope)


def _elu(alpha: float, scale: float, input_scale: float, **others: Any) -> Step | None:
    is_plain = scale == input_scale == 1 and not others.get("is_result")
    return step("elu", alpha) if is_plain else None


def _fixed(kind: str) -> Callable[..., Step]:
    return lambda **_: step(kind)


# Each activation and its gradient, with a function from the arguments of either to the post-op.
# Those gradients that take the result in the place of the input need only its sign.
_PAIRS: Mapping[tuple[Any, Any], Callable[..., Step | None]] = {
    (aten.relu, aten.threshold_backward): lambda threshold=0, **_: (
        None if threshold else step("relu")
    ),
    (aten.leaky_relu, aten.leaky_relu_backward): _leaky_relu,
    (aten.hardtanh, aten.hardtanh_backward): _clip,
    (aten.elu, aten.elu_backward): _elu,
    (aten.gelu, aten.gelu_backward): _gelu,
    (aten.silu, aten.silu_backward): _fixed("silu"),
    (aten.mish, aten.mish_backward): _fixed("mish"),
    (aten.hardswish, aten.hardswish_backward): _fixed("hard_swish"),
    (aten.hardsigmoid, aten.hardsigmoid_backward): _fixed("hard_sigmoid"),
}
_FORWARD = {pair[0].default: read for pair, read in _PAIRS.items()} | {
    getattr(aten, kind).default: _fixed(kind)
    for kind in ("sigmoid", "tanh", "exp", "log", "sqrt", "reciprocal", "abs", "erf")
}
_BACKWARD = {pair[1].default: read for pair, read in _PAIRS.items()}


class Gradient(NamedTuple):
    """The gradient of an activation."""

    step: Step
    dy: fx.Node
    x: fx.Node


def activation(node: fx.Node) -> Step | None:
    return _step(node, _FORWARD)


def gradient(node: fx.Node) -> Gradient | None:
    found = _step(node, _BACKWARD)
    return found and Gradient(found, node.all_input_nodes[0], node.all_input_nodes[-1])


def _step(node: fx.Node, table: Mapping[Any, Callable[..., Step | None]]) -> Step | None:
    if node.op != "call_function" or node.target not in table:
        return None
    arguments = named_arguments(node)
    numbers = {name: v for name, v in arguments.items() if not name.startswith(("self", "grad"))}
    is_fixed = not any(isinstance(value, fx.Node) for value in numbers.values())
    return table[node.target](**numbers) if is_fixed else None
