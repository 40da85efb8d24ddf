"""When a convolution of quantised bytes is summed in int32, and what those sums stand for."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tilewright.errors import DTypeError, UnsupportedError
from tilewright.operations.elements import INT32, is_float
from tilewright.operations.quantization import Quantization
from tilewright.operations.specs import TensorSpec

LARGEST_SUM = 2**31 - 1


@dataclass(frozen=True)
class IntegerSums:
    """Exact sums of (x - x_zero_point) * (w - w_zero_point), to which padding adds nothing."""

    x_zero_point: int
    w_zero_points: tuple[int, ...]  # one for each channel of the result
    scales: tuple[float, ...]  # likewise: that of x times that of w, rounded to float32
    largest: int  # no sum has a greater magnitude, before the bias

    @classmethod
    def of(
        cls, name: str, x: TensorSpec, w: TensorSpec, w_axis: int | None, channels: int, terms: int
    ) -> IntegerSums | None:
        """None if the types or the scales rule such sums out.

        The result's channels run along `w_axis`, once or once in each group.
        """
        if not (x.quantization and w.quantization and x.dtype.itemsize == w.dtype.itemsize == 1):
            return None
        if x.quantization.axis is not None or w.quantization.axis not in (None, w_axis):
            return None
        largest = terms * _reach(x, x.quantization) * _reach(w, w.quantization)
        if largest > LARGEST_SUM:
            raise UnsupportedError(
                f"{name}: a sum of {terms:,} products of {x.dtype} and {w.dtype} could reach "
                f"{largest:,} and overflow int32. Split the channels, or dequantise the weights."
            )
        products = np.multiply(x.quantization.scales, w.quantization.scales)
        scales = Quantization.of(f"{name}: the scale of the data times that of w", products, 0, 0)
        repeats = channels // len(products)
        (x_zero_point,) = x.quantization.zero_points
        zero_points = w.quantization.zero_points * repeats
        return cls(x_zero_point, zero_points, scales.scales * repeats, largest)

    def quantization(self, axis: int | None) -> Quantization:
        """That of the sums in an array whose channels lie along an axis."""
        if len(set(self.scales)) <= 1:
            return Quantization(self.scales[:1] or (1.0,), (0,))
        return Quantization(self.scales, (0,) * len(self.scales), axis)

    def as_bias(self, name: str, bias: TensorSpec) -> TensorSpec:
        """A bias of int32 is on the scale of the sums, unless it has another of its own."""
        if bias.quantization:
            scales = bias.quantization.scales
            is_alike = scales * (len(self.scales) // len(scales)) == self.scales
            if not (bias.dtype == INT32 and is_alike):
                return bias
        elif is_float(bias.dtype):
            return bias
        elif bias.dtype != INT32:
            raise DTypeError(
                f"{name} has type {bias.dtype}. Beside quantised data and weights it must be "
                "int32, in steps of the product of their scales, or else hold floats."
            )
        return bias._changed(quantization=self.quantization(0))

    def takes(self, bias: TensorSpec) -> bool:
        """Whether the bias is added to the integers, rather than to the real numbers."""
        return bias.dtype == INT32 and bias.quantization == self.quantization(0)


def _reach(spec: TensorSpec, quantization: Quantization) -> int:
    """How far an element can lie from its zero point."""
    limits, zero_points = np.iinfo(spec.dtype), quantization.zero_points
    return max(limits.max - min(zero_points), max(zero_points) - limits.min)
