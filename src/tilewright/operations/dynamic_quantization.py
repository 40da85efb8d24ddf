"""Quantisation by a scale that follows from the data. Only networks use it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from tilewright.errors import DTypeError
from tilewright.operations.elements import FLOAT32
from tilewright.operations.intake import Array
from tilewright.operations.operation import each_out, result_spec
from tilewright.operations.promotion import first_input
from tilewright.operations.reduction import Reduction

STEPS = 255  # from the least byte to the greatest


class DynamicallyQuantized(NamedTuple):
    q: Array
    scale: Array
    zero_point: Array


class DynamicQuantize(Reduction):
    """x as uint8, with the scale and the zero point that just cover its range and 0.

    As in ONNX's DynamicQuantizeLinear, each step is rounded to float32. A scale of 0 becomes 1.
    """

    name = "dynamic_quantize"
    _arrays = ("x",)
    _named_results = DynamicallyQuantized
    _exact = ("q", "zero_point")

    def __init__(self, x: Any, *, out: Any = None) -> None:
        x, self.compute_type = first_input(f"{self.name}: x", x)
        if x.dtype != FLOAT32:
            raise DTypeError(f"{self.name}: x must have type float32, got {x.dtype}")
        self.x_shape, self.axes = x.shape, tuple(range(x.ndim))
        byte, (q, scale, zero_point) = np.dtype(np.uint8), each_out(self.name, out, 3)
        outputs = {
            "q": result_spec(self.name, x.shape, byte, x, q),
            "scale": result_spec(self.name, (), FLOAT32, None, scale),
            "zero_point": result_spec(self.name, (), byte, None, zero_point),
        }
        self._define(outputs, x=x)
