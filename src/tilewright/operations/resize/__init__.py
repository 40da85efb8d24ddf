"""Resizing and its adjoint."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Unpack

from tilewright.errors import ShapeError
from tilewright.operations.operation import Operation, each_out, result_spec
from tilewright.operations.promotion import (
    chosen_result,
    first_input,
    kept_result,
    usual_result,
)
from tilewright.operations.quantization import Quantize
from tilewright.operations.resize.geometry import (
    ResizeGeometry,
    ResizeOptions,
    resized_axes,
    resolve,
)
from tilewright.operations.specs import Shape, as_shape
from tilewright.operations.windows import PerAxis


class Resizing(Operation):
    """The base of resizing and its gradient."""

    geometry: ResizeGeometry

    def _best_order(self, name: str, rank: int) -> Shape:
        """The batch, the resized axes, and then the channels."""
        resized = {axis.number for axis in self.geometry.axes}
        return tuple(sorted(range(rank), key=lambda axis: axis > 0 and axis not in resized))


class Resize(Resizing):
    """y[..., o, ...] = the sum over i of weight(o, i) * x[..., i, ...], along each resized axis."""

    name = "resize"
    _arrays = ("x",)

    def __init__(
        self,
        x: Any,
        size: PerAxis | None = None,
        *,
        quantize: Quantize = None,
        rounding: str | None = None,
        out: Any = None,
        **options: Unpack[ResizeOptions],
    ) -> None:
        x, self.compute_type = first_input(f"{self.name}: x", x)
        axes = resized_axes(f"{self.name}: x", x.shape, options)
        self.geometry, convention, arguments = resolve(self.name, x.shape, axes, size, options)
        picks = self.geometry.filter.mode == "nearest"
        usual = usual_result if x.dtype.kind == "b" and not picks else kept_result
        (out,) = each_out(self.name, out, 1)
        element = chosen_result(self.name, usual(x, self.compute_type), quantize, out)
        has_integers = element.dtype.kind in "biu" and not (element.quantization or x.quantization)
        self._exact = ("x", "y") if picks and has_integers and element.dtype == x.dtype else ()
        self._define(
            {"y": result_spec(self.name, self.geometry.y_shape, element, x, out)},
            x=x,
            size=tuple(axis.outputs for axis in self.geometry.axes),
            **arguments,
            rounding=convention.rounding if rounding is None else rounding,
        )


class ResizeBackward(Resizing):
    """The gradient of `Resize` for x: each input collects from the outputs that give it weight."""

    name = "resize_backward"
    _arrays = ("dy",)

    def __init__(
        self, dy: Any, x_shape: Sequence[int], *, out: Any = None, **options: Unpack[ResizeOptions]
    ) -> None:
        dy, self.compute_type = first_input(f"{self.name}: dy", dy)
        x_shape = as_shape(f"{self.name}: x_shape", x_shape)
        axes = resized_axes(f"{self.name}: dy", dy.shape, options)
        others = [axis for axis in range(dy.ndim) if axis not in axes]
        if len(x_shape) != dy.ndim or any(x_shape[axis] != dy.shape[axis] for axis in others):
            raise ShapeError(
                f"{self.name}: dy has shape {dy.shape} and x_shape is {x_shape}, but they may "
                f"differ only along the resized axes {axes}"
            )
        size = [dy.shape[axis] for axis in axes]
        self.geometry, _, arguments = resolve(self.name, x_shape, axes, size, options)
        element = usual_result(dy, self.compute_type)
        dx = result_spec(self.name, x_shape, element, dy, *each_out(self.name, out, 1))
        self._define({"dx": dx}, dy=dy, x_shape=x_shape, **arguments)
