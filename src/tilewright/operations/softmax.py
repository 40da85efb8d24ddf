"""Softmax, its logarithm, and their gradient."""

from __future__ import annotations

from typing import Any

from tilewright.errors import ShapeError
from tilewright.operations.operation import each_out, result_spec
from tilewright.operations.parameters import flag
from tilewright.operations.promotion import chosen_result, first_input, forward_input, usual_result
from tilewright.operations.quantization import Quantize
from tilewright.operations.reduction import Axes, Reduction, as_axes


class Softmax(Reduction):
    """y = exp(x) / sum(exp(x)) along some axes, or the logarithm of that."""

    name = "softmax"
    _arrays = ("x",)

    def __init__(
        self,
        x: Any,
        axis: Axes = -1,
        *,
        log: bool = False,
        quantize: Quantize = None,
        rounding: str | None = None,
        out: Any = None,
    ) -> None:
        x, self.compute_type = first_input(f"{self.name}: x", x)
        self.x_shape, self.axes = x.shape, as_axes(self.name, axis, x.shape)
        self.log = flag(f"{self.name}: log", log)
        (out,) = each_out(self.name, out, 1)
        element = chosen_result(self.name, usual_result(x, self.compute_type), quantize, out)
        y = result_spec(self.name, x.shape, element, x, out)
        self._define({"y": y}, x=x, axis=self.axes, log=self.log, rounding=rounding)


class SoftmaxBackward(Reduction):
    """The gradient of `Softmax` for x, from its result y."""

    name = "softmax_backward"
    _arrays = ("dy", "y")

    def __init__(
        self, dy: Any, y: Any, axis: Axes = -1, *, log: bool = False, out: Any = None
    ) -> None:
        dy, self.compute_type = first_input(f"{self.name}: dy", dy)
        element = usual_result(dy, self.compute_type)
        y, self.compute_type = forward_input(f"{self.name}: y", y, self.compute_type)
        if dy.shape != y.shape:
            raise ShapeError(f"{self.name}: dy has shape {dy.shape}, but y has {y.shape}")
        self.x_shape, self.axes = y.shape, as_axes(self.name, axis, y.shape)
        self.log = flag(f"{self.name}: log", log)
        dx = result_spec(self.name, y.shape, element, dy, *each_out(self.name, out, 1))
        self._define({"dx": dx}, dy=dy, y=y, axis=self.axes, log=self.log)
