"""The product of a linear layer. Each of its gradients is another one."""

from __future__ import annotations

from torch import Tensor

import tilewright as tw
from tilewright.interop.torch._core.fills import fill
from tilewright.interop.torch._core.operators import Call, Gradients, Operator, differentiate
from tilewright.interop.torch._core.tensors import empty
from tilewright.interop.torch._ops.reduction import reduce


@Operator
def linear(x: Tensor, w: Tensor, bias: Tensor | None, algorithm: str) -> Tensor:
    y = empty(x, [*x.shape[:-1], w.shape[0]], False)
    return fill(y, tw.Matmul, x, w.t(), bias, preferred=algorithm)


@differentiate(linear, "x", "w", is_bilinear=True)
def _(call: Call, dy: Tensor) -> Gradients:
    x, w, _, algorithm = call.arguments
    rows = dy.reshape(-1, dy.shape[-1])
    return {
        "x": lambda: linear(dy, w.t(), None, algorithm),
        "w": lambda: linear(rows.t(), x.reshape(-1, x.shape[-1]).t(), None, algorithm),
        "bias": lambda: reduce(rows, "sum", 0),
    }
