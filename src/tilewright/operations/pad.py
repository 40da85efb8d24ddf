"""Padding and its adjoint."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilewright.errors import ArgumentError, ShapeError
from tilewright.operations.elements import DType
from tilewright.operations.operation import Operation, each_out, result_spec
from tilewright.operations.parameters import choice, is_sequence, real, show
from tilewright.operations.promotion import first_input, kept_result, safer_result, usual_result
from tilewright.operations.specs import Shape
from tilewright.operations.windows import PADDING_MODES, Pads, Widths, pad_pair


class Pad(Operation):
    """y[p] = x[p - before] along each axis, where `mode` says what lies outside x."""

    name = "pad"
    _arrays = ("x",)

    def __init__(
        self, x: Any, widths: Widths, *, mode: str = "zeros", value: float = 0, out: Any = None
    ) -> None:
        x, self.compute_type = first_input(f"{self.name}: x", x)
        self.widths = resolve_widths(self.name, widths, x.shape)
        self.mode = choice(f"{self.name}: mode", mode, PADDING_MODES)
        self.value = real(f"{self.name}: value", value)
        if self.value and self.mode != "zeros":
            raise ArgumentError(
                f"{self.name}: value={self.value} goes with mode 'zeros', not {self.mode!r}"
            )
        is_rounded = isinstance(value, int | np.integer) and int(value) != self.value
        if is_rounded and _is_long_integer(x.dtype, 0.0):
            raise ArgumentError(
                f"{self.name}: value is held as a float64, which rounds {value} to {self.value:.0f}"
            )
        shape = tuple(size + sum(pair) for size, pair in zip(x.shape, self.widths, strict=True))
        _check_sizes(self.name, x.shape, shape, self.widths, self.mode)
        element = (kept_result if x.quantization else usual_result)(x, self.compute_type)
        (out,) = each_out(self.name, out, 1)
        if _is_long_integer(x.dtype, self.value):  # which float64 would round
            element = safer_result(self.name, x.dtype, element, out)
            self._exact = ("x", "y") if element.dtype == x.dtype else ()
        y = result_spec(self.name, shape, element, x, out)
        self._define({"y": y}, x=x, widths=self.widths, mode=self.mode, value=self.value)


class PadBackward(Operation):
    """The gradient of `Pad` for x: each element collects the gradients of all its copies."""

    name = "pad_backward"
    _arrays = ("dy",)

    def __init__(self, dy: Any, widths: Widths, *, mode: str = "zeros", out: Any = None) -> None:
        dy, self.compute_type = first_input(f"{self.name}: dy", dy)
        self.widths = resolve_widths(self.name, widths, dy.shape)
        self.mode = choice(f"{self.name}: mode", mode, PADDING_MODES)
        shape = tuple(size - sum(pair) for size, pair in zip(dy.shape, self.widths, strict=True))
        _check_sizes(self.name, shape, dy.shape, self.widths, self.mode)
        element = usual_result(dy, self.compute_type)
        dx = result_spec(self.name, shape, element, dy, *each_out(self.name, out, 1))
        self._define({"dx": dx}, dy=dy, widths=self.widths, mode=self.mode)


def resolve_widths(name: str, widths: Any, shape: Shape) -> Pads:
    entries = widths if is_sequence(widths) else [widths] * len(shape)
    if len(entries) != len(shape):
        raise ArgumentError(
            f"{name}: widths needs an amount or a (before, after) pair for each axis of shape "
            f"{shape}, got {show(widths)}"
        )
    return tuple(pad_pair(f"{name}: the width", entry) for entry in entries)


def _is_long_integer(dtype: DType, value: float) -> bool:
    """Whether `dtype` is a 64-bit integer type that holds `value`."""
    if dtype.kind not in "iu" or dtype.itemsize < 8:
        return False
    return value.is_integer() and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max


def _check_sizes(name: str, plain: Shape, padded: Shape, widths: Pads, mode: str) -> None:
    for axis, (size, padded_size, pair) in enumerate(zip(plain, padded, widths, strict=True)):
        if min(size, padded_size) < 0:
            raise ShapeError(
                f"{name}: on axis {axis}, widths {pair} take more than the "
                f"{max(size, padded_size)} elements that there are"
            )
        if mode != "zeros" and size == 0 < padded_size:
            raise ShapeError(f"{name}: on axis {axis}, mode {mode!r} has no data to repeat")
