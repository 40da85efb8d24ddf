"""Softmax and its logarithm."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

import tilewright as tw
from tilewright.interop.torch._core.fills import fill
from tilewright.interop.torch._core.operators import Call, Gradients, Operator, differentiate
from tilewright.interop.torch._core.tensors import empty_like, require_tensor
from tilewright.interop.torch._ops.reduction import reduce
from tilewright.operations.reduction import Axes, as_axes


def softmax(x: Tensor, axis: Axes = -1, *, log: bool = False) -> Tensor:
    """`tw.softmax`. Its gradient needs the result, and lets go of x."""
    require_tensor("softmax: x", x)
    return _softmax(x, as_axes("softmax", axis, x.shape), log)


@Operator
def _softmax(x: Tensor, axis: Sequence[int], log: bool) -> Tensor:
    return fill(empty_like(x), tw.Softmax, **locals())


@Operator
def _softmax_backward(dy: Tensor, y: Tensor, axis: Sequence[int], log: bool) -> Tensor:
    return fill(empty_like(y), tw.SoftmaxBackward, **locals())


@differentiate(_softmax, "result")
def _(call: Call, dy: Tensor) -> Gradients:
    return {"x": lambda: _softmax_backward(dy, *call.results, *call.arguments[1:])}


@differentiate(_softmax_backward, "dy", "y")
def _(call: Call, ddx: Tensor) -> Gradients:
    dy, y, axes, log = call.arguments

    def total(terms: Tensor) -> Tensor:
        return reduce(terms, "sum", axes, keepdims=True)

    if log:  # dx = dy - exp(y) * total(dy)
        weighted = ddx * y.exp()
        return {"dy": lambda: ddx - total(weighted), "y": lambda: -weighted * total(dy)}
    return {  # dx = y * (dy - total(dy * y))
        "dy": lambda: _softmax_backward(ddx, y, axes, log),
        "y": lambda: ddx * (dy - total(dy * y)) - dy * total(ddx * y),
    }
