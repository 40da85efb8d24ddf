"""Resizing, one axis and one output at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import numpy as np

from tilewright.operations.intake import Array
from tilewright.operations.resize import Resize, ResizeBackward
from tilewright.operations.resize.geometry import DECIMALS, Filter, ResizedAxis


def forward(operation: Resize, inputs: Mapping[str, Array]) -> list[Array]:
    y, geometry = inputs["x"], operation.geometry
    for axis in geometry.axes:
        x = np.moveaxis(y, axis.number, 0)
        y = np.zeros((axis.outputs, *x.shape[1:]), x.dtype)
        for o, i, weight in _taps(axis, geometry.filter):
            y[o] = x[i] if geometry.filter.mode == "nearest" else y[o] + weight * x[i]
        y = np.moveaxis(y, 0, axis.number)
    is_plain_sum = geometry.filter.mode != "nearest" and not operation.outputs["y"].quantization
    return [_without_noise(y) if is_plain_sum and operation.rounding == "down" else y]


def backward(operation: ResizeBackward, inputs: Mapping[str, Array]) -> list[Array]:
    dx, geometry = inputs["dy"], operation.geometry
    for axis in geometry.axes:
        dy = np.moveaxis(dx, axis.number, 0)
        dx = np.zeros((axis.size, *dy.shape[1:]))
        for o, i, weight in _taps(axis, geometry.filter):
            dx[i] += weight * dy[o]
        dx = np.moveaxis(dx, 0, axis.number)
    return [dx]


def _taps(axis: ResizedAxis, filter_: Filter) -> Iterator[tuple[int, int, float]]:
    """Each output, with each input that it gives weight, and that weight."""
    reach, last = filter_.reach(axis), axis.size - 1
    for o, place in enumerate(axis.places().tolist()):
        if filter_.mode == "nearest":
            yield o, min(max(_nearest(o, place, axis, filter_), 0), last), 1.0
            continue
        weights: dict[int, float] = {}
        for i in range(math.floor(place - reach), math.ceil(place + reach) + 1):
            if 0 <= i <= last or not filter_.exclude_outside:
                inside = min(max(i, 0), last)
                weights[inside] = weights.get(inside, 0) + _weight(i - place, axis, filter_)
        total = sum(weights.values()) or 1
        yield from ((o, i, weight / total) for i, weight in weights.items() if weight)


def _nearest(o: int, place: float, axis: ResizedAxis, filter_: Filter) -> int:
    shift, inputs, outputs, origin = axis.samples
    if inputs and filter_.index_arithmetic == "float32_step":
        place = float(np.float32(o + shift) * np.float32(inputs / outputs)) + origin
    elif inputs and filter_.index_arithmetic == "float64_step":
        place = (o + shift) * (1 / (outputs / inputs)) + origin
    elif filter_.index_arithmetic == "float32_scale" and (inputs, outputs) == axis.ratio:
        place = float(np.float32(o + shift) / np.float32(outputs / inputs)) + origin
        if filter_.nearest in ("round_prefer_floor", "round_prefer_ceil"):
            place = math.floor(place) + 0.5 if abs(place % 1 - 0.5) <= 1e-6 else place
    else:
        place = round(place, DECIMALS)
    match filter_.nearest:
        case "round_prefer_floor":
            return math.ceil(place - 0.5)
        case "round_prefer_ceil":
            return math.floor(place + 0.5)
        case "floor_when_enlarging":
            return math.floor(place) if axis.step <= 1 else math.ceil(place)
    return math.floor(place) if filter_.nearest == "floor" else math.ceil(place)


def _weight(offset: float, axis: ResizedAxis, filter_: Filter) -> float:
    """The weight, not yet normalised, of an input that lies at this offset from a sample."""
    if filter_.antialias == "area":
        overlap = min(offset + 0.5, axis.step / 2) - max(offset - 0.5, -axis.step / 2)
        return overlap if round(overlap, DECIMALS) > 0 else 0
    distance = abs(offset) / (max(axis.step, 1) if filter_.antialias else 1)
    if round(distance, DECIMALS) in (1, 2, 3):
        return 0
    if filter_.mode == "lanczos":
        return float(np.sinc(distance) * np.sinc(distance / 3)) if distance < 3 else 0
    if (a := filter_.cubic_coefficient) is None:
        return max(1 - distance, 0)
    if distance < 1:
        return (a + 2) * distance**3 - (a + 3) * distance**2 + 1
    return a * (distance - 1) * (distance - 2) ** 2 if distance < 2 else 0


def _without_noise(sums: Array) -> Array:
    """Sums that are all but whole as whole ones, so that rounding down keeps a flat area."""
    whole = np.rint(sums)
    return np.where(abs(sums - whole) <= 10.0**-DECIMALS / 2, whole, sums)
