"""When products of 8-bit quantised arrays accumulate in int32, and the accumulators' scales."""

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
    # These two repeat along the channels, whose number may be symbolic.
    zero_point_cycle: tuple[int, ...]
    scale_cycle: tuple[float, ...]
    channels: int
    largest: int  # no sum has a greater magnitude, before the bias

    @property
    def w_zero_points(self) -> tuple[int, ...]:
        """One zero point of w for each channel of the result."""
        return self.zero_point_cycle * (self.channels // len(self.zero_point_cycle))

    @property
    def scales(self) -> tuple[float, ...]:
        """The scale of x times that of w for each channel of the result, as float32."""
        return self.scale_cycle * (self.channels // len(self.scale_cycle))

    @classmethod
    def of(
        cls, name: str, x: TensorSpec, w: TensorSpec, w_axis: int | None, channels: int, terms: int
    ) -> IntegerSums | None:
        """The int32 sums of `terms` products, or None if the types or the scales rule them out.

        The result's channels run along `w_axis`, once or once in each group.
        """
        if not (x.quantization and w.quantization and x.dtype.itemsize == w.dtype.itemsize == 1):
            return None
        if (scales := _scale_cycle(name, x, w, w_axis)) is None:
            return None
        largest = terms * _reach(x, x.quantization) * _reach(w, w.quantization)
        if largest > LARGEST_SUM:
            raise UnsupportedError(
                f"{name}: a sum of {terms:,} products of {x.dtype} and {w.dtype} could reach "
                f"{largest:,} and overflow int32. Split the channels, or dequantise the weights."
            )
        (x_zero_point,), w_zero_points = x.quantization.zero_points, w.quantization.zero_points
        return cls(x_zero_point, w_zero_points, scales, channels, largest)

    def as_bias(self, name: str, bias: TensorSpec) -> TensorSpec:
        """The spec of a bias. One of int32 takes the sums' scale, unless it has its own."""
        if bias.quantization:
            scales = bias.quantization.scales
            is_alike = scales * (len(self.scales) // len(scales)) == self.scales
            if not (bias.dtype == INT32 and is_alike):
                return bias
            return bias._changed(quantization=_in_steps(self.scales))
        return bias_in_steps(name, bias, self.scales)

    def takes(self, bias: TensorSpec) -> bool:
        """Whether the bias is added to the integers, rather than to the real numbers."""
        return bias.dtype == INT32 and bias.quantization == _in_steps(self.scales)


def step_sizes(
    name: str, x: TensorSpec, w: TensorSpec, w_axis: int | None, channels: int
) -> tuple[float, ...] | None:
    """The scale of x times that of w for each output channel, or None if it varies in a sum."""
    scales = _scale_cycle(name, x, w, w_axis)
    return scales and scales * (channels // len(scales))


def _scale_cycle(
    name: str, x: TensorSpec, w: TensorSpec, w_axis: int | None
) -> tuple[float, ...] | None:
    if not (x.quantization and w.quantization):
        return None
    if x.quantization.axis is not None or w.quantization.axis not in (None, w_axis):
        return None
    products = np.multiply(x.quantization.scales, w.quantization.scales)
    scales = Quantization.of(
        f"{name}: the scale of the data times that of the weights", products, 0, 0
    )
    return scales.scales


def _in_steps(scales: tuple[float, ...]) -> Quantization:
    """The quantisation of a bias, with zero points of 0 and a scale for each channel."""
    if len(set(scales)) <= 1:
        return Quantization(scales[:1] or (1.0,), (0,))
    return Quantization(scales, (0,) * len(scales), axis=0)


def bias_in_steps(name: str, bias: TensorSpec, scales: tuple[float, ...] | None) -> TensorSpec:
    """The spec of a bias beside quantised data or weights. Plain int32 takes the `scales`."""
    if bias.quantization or is_float(bias.dtype):
        return bias
    if scales is None:
        if bias.dtype != INT32:
            return bias
        raise DTypeError(
            f"{name} has type int32, so it counts steps of the data's scale times the weights'. "
            "That needs quantised data with one scale, and quantised weights with one, or one for "
            "each channel of the result. Give the bias as floats, or as a tw.Quantized."
        )
    if bias.dtype != INT32:
        raise DTypeError(
            f"{name} has type {bias.dtype}. Beside quantised data and weights it must be "
            "int32, in steps of the product of their scales, or else hold floats."
        )
    return bias._changed(quantization=_in_steps(scales))


def _reach(spec: TensorSpec, quantization: Quantization) -> int:
    """The greatest distance of a quantised integer from its zero point."""
    limits, zero_points = np.iinfo(spec.dtype), quantization.zero_points
    return max(limits.max - min(zero_points), max(zero_points) - limits.min)
