"""The arithmetic of the operators that multiply, for PyTorch's `FlopCounterMode`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any, TypeAlias

import torch
from torch.utils.flop_counter import register_flop_formula

Shape: TypeAlias = Sequence[int]


def _windows(y: Shape, w: Shape) -> int:
    """The multiplications of a convolution whose result, or its gradient, has the shape y."""
    return prod(y) * prod(w[1:])


def _scores(y: Shape, q: Shape, k: Shape) -> int:
    """The multiplications of an attention's two products."""
    return prod(y[:-1]) * k[-2] * (q[-1] + y[-1])


# The multiplications, from the shape of the result and the arguments, with shapes for tensors.
_PRODUCTS: Mapping[str, Callable[..., int]] = {
    "conv": lambda y, x, w, *_: _windows(y, w),
    "conv_transpose": lambda y, x, w, *_: _windows(x, w),
    "conv_backward_data": lambda dx, dy, w, *_: _windows(dy, w),
    "conv_backward_weights": lambda dw, dy, *_: _windows(dy, dw),
    "conv_backward": lambda results, dy, x, w, *_: 2 * _windows(dy, w),
    "linear": lambda y, x, *_: prod(y) * x[-1],
    "attention": lambda results, q, k, *_: _scores(results[0], q, k),
    # It computes the scores again.
    "attention_backward": lambda results, wanted, dy, q, k, *_: 5 * _scores(dy, q, k) // 2,
}


def register() -> None:
    for name, count in _PRODUCTS.items():

        def flops(*arguments: Any, out_shape: Any, count: Callable[..., int] = count) -> int:
            return 2 * count(out_shape, *arguments)

        register_flop_formula(getattr(torch.ops.tilewright, name))(flops)
