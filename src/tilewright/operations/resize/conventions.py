"""The rules of resizing on which systems disagree, and each system's choice."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np


class Convention(NamedTuple):
    """One system's defaults for the keywords of `resize`."""

    coordinates: str = "half_pixel"
    nearest_coordinates: str = "asymmetric"  # `coordinates` in mode "nearest"
    antialiased_corners: str = "align_corners"  # `coordinates` under both flags
    # None is the pixel that a sample lies in, which depends on where the coordinates put pixels.
    nearest: str | None = None
    index_arithmetic: str = "float32_step"
    cubic_coefficient: float = -0.75
    # With antialiasing: the filter of mode "linear", and the two keywords of these names.
    antialias: str = "stretched"
    antialiased_cubic_coefficient: float = -0.75
    antialiased_exclude_outside: bool = True
    rounding: str = "armnn"
    scaled_size: Callable[[int, float], int] = lambda size, scale: math.floor(size * scale)


CONVENTIONS: Mapping[str, Convention] = {
    "armnn": Convention(coordinates="asymmetric"),
    "onnx": Convention(
        nearest_coordinates="half_pixel",
        nearest="round_prefer_floor",
        index_arithmetic="float32_scale",
        antialiased_exclude_outside=False,
        rounding="half_even",
        # Scales are float32, and so is their product: 0.7 of 10 must be 7.
        scaled_size=lambda size, scale: int(np.float32(scale) * size),
    ),
    "opencv": Convention(
        index_arithmetic="float64_step",
        antialias="area",
        scaled_size=lambda size, scale: round(size * scale),
    ),
    "pytorch": Convention(
        antialiased_corners="pytorch_antialiased_corners", antialiased_cubic_coefficient=-0.5
    ),
    "tflite": Convention(coordinates="asymmetric"),
}
