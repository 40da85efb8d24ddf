"""Post-ops on their own, and their gradient."""

from __future__ import annotations

from typing import Any

from numpy.typing import DTypeLike

from tilewright.errors import ArgumentError, DTypeError, ShapeError
from tilewright.operations.elements import FLOAT64, as_dtype, compute_type
from tilewright.operations.operation import Operation, each_out, result_spec
from tilewright.operations.post_ops import PostOps, as_post_ops, type_for_operands
from tilewright.operations.promotion import (
    chosen_result,
    first_input,
    forward_input,
    usual_result,
)
from tilewright.operations.quantization import WHOLE, Quantize


class Elementwise(Operation):
    """y = post_ops(x). With no post-ops, it changes the memory order, the type or the scale."""

    name = "elementwise"
    _arrays = ("x",)

    def __init__(
        self,
        x: Any,
        post_ops: PostOps = (),
        *,
        dtype: DTypeLike | None = None,
        quantize: Quantize = None,
        rounding: str | None = None,
        out: Any = None,
    ) -> None:
        x, self.compute_type = first_input(f"{self.name}: x", x)
        (out,) = each_out(self.name, out, 1)
        usual = usual_result(x, self.compute_type)
        element = chosen_result(self.name, usual, quantize, out)
        if dtype is not None:
            if element.quantization not in (None, WHOLE):
                raise ArgumentError(f"{self.name}: dtype is for a result that is not quantised")
            element = element._replace(dtype=as_dtype(f"{self.name}: dtype", dtype))
            if element.dtype.kind == "b":
                raise DTypeError(
                    f"{self.name}: dtype must be a floating-point or an integer type, got bool"
                )
        if compute_type(f"{self.name}: the result", element.dtype) == FLOAT64:
            self.compute_type = FLOAT64  # also for integers, which float32 holds only up to 2**24
        post_ops = as_post_ops(self.name, post_ops)
        self.compute_type = type_for_operands(self.name, post_ops, self.compute_type)
        y = result_spec(self.name, x.shape, element, x, out)
        self._define(
            {"y": y},
            x=x,
            post_ops=post_ops,
            **({} if element == usual or y.quantization else {"dtype": y.dtype.name}),
            rounding=rounding,
        )


class ElementwiseBackward(Operation):
    """The gradient of `Elementwise` for x."""

    name = "elementwise_backward"
    _arrays = ("dy", "x")

    def __init__(self, dy: Any, x: Any, post_ops: PostOps = (), *, out: Any = None) -> None:
        dy, self.compute_type = first_input(f"{self.name}: dy", dy)
        element, post_ops = usual_result(dy, self.compute_type), as_post_ops(self.name, post_ops)
        self.compute_type = type_for_operands(self.name, post_ops, self.compute_type)
        x, self.compute_type = forward_input(f"{self.name}: x", x, self.compute_type)
        if dy.shape != x.shape:
            raise ShapeError(f"{self.name}: dy has shape {dy.shape}, but x has {x.shape}")
        dx = result_spec(self.name, x.shape, element, dy, *each_out(self.name, out, 1))
        self._define({"dx": dx}, dy=dy, x=x, post_ops=post_ops)
