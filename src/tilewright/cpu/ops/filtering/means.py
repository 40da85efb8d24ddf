"""The mean of unsigned pixels, rounded to their own type, with no float on the way."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from tilewright.cpu.ops.filtering.results import Cursor
from tilewright.kernels.finalizers import Divisor, Outputs
from tilewright.kernels.reducers import State
from tilewright.kernels.views import View
from tilewright.language.module import DType
from tilewright.operations.pooling import Pooling


class WholeMean(NamedTuple):
    """A finalizer whose divisor is compiled in, so that it multiplies. Halves go to even."""

    y: View
    divisor: int

    def finalize(self, cursor: Cursor, outputs: Outputs, state: State) -> None:
        raised = state[0] + self.divisor // 2
        mean = raised // self.divisor
        if self.divisor % 2 == 0:
            mean -= (mean * self.divisor).equals(raised).cast(mean.dtype) & mean
        cursor.write(self.y, mean)


def whole_sums(operation: Pooling, divisor: Divisor | None) -> DType | None:
    """The type of twice the width in which `WholeMean` can have a pooling's sums, if it serves."""
    geometry, x, y = operation.geometry, operation.inputs["x"], operation.outputs["y"]
    scale = y.quantization and (*y.quantization.scales, *y.quantization.zero_points)
    is_mean = geometry.kind == "average" and divisor is not None and not divisor.counts
    is_plain = x.quantization is None and scale == (1, 0) and operation.rounding == "half_even"
    fits = x.dtype == y.dtype and x.dtype.kind == "u" and x.dtype.itemsize <= 2
    if not (is_mean and is_plain and fits) or operation.post_ops:
        return None
    is_short = math.prod(axis.taps for axis in geometry.axes) <= 1 << 8 * x.dtype.itemsize
    return np.dtype(f"u{2 * x.dtype.itemsize}") if is_short else None
