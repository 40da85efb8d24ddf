"""Post-ops on their own, and their gradient."""

from __future__ import annotations

from typing import Any

from tilewright.errors import ShapeError
from tilewright.operations.operation import Operation, each_out, result_spec
from tilewright.operations.post_ops import PostOps, resolve_post_ops
from tilewright.operations.specs import typed_specs


class Elementwise(Operation):
    """y = post_ops(x). With no post-ops and an `out` in another memory order, it is a reorder."""

    name = "elementwise"
    _arrays = ("x",)

    def __init__(self, x: Any, post_ops: PostOps = (), *, out: Any = None) -> None:
        (x,) = typed_specs(self.name, x=x)
        y = result_spec(self.name, x.shape, x.dtype, x, *each_out(self.name, out, 1))
        self._define({"y": y}, x=x, post_ops=resolve_post_ops(self.name, post_ops, y))


class ElementwiseBackward(Operation):
    """The gradient of `Elementwise` for x."""

    name = "elementwise_backward"
    _arrays = ("dy", "x")

    def __init__(self, dy: Any, x: Any, post_ops: PostOps = (), *, out: Any = None) -> None:
        dy, x = typed_specs(self.name, dy=dy, x=x)
        if dy.shape != x.shape:
            raise ShapeError(f"{self.name}: dy has shape {dy.shape}, but x has {x.shape}")
        dx = result_spec(self.name, x.shape, dy.dtype, dy, *each_out(self.name, out, 1))
        self._define({"dx": dx}, dy=dy, x=x, post_ops=resolve_post_ops(self.name, post_ops, dx))
