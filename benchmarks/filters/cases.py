"""The named filters as cases, and the check of a result."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from benchmarks.harness import Array, Case
from benchmarks.imaging.definitions import FLOAT_ERROR, filtered, gaussian, sampled_places
from benchmarks.imaging.scenes import scene

KINDS = ("gaussian", "box", "minimum", "maximum")
MODE = "symmetric"  # SciPy's default border, by Tilewright's name
_RULES = {"box": "average", "minimum": "min", "maximum": "max"}
_SAMPLES = 50

_last_scene = lru_cache(maxsize=1)(scene)


@dataclass(frozen=True, kw_only=True)
class NamedFilter(Case):
    """A filter of the kind `name`, whose result has the image's size and type."""

    size: tuple[int, ...]
    dtype: str
    taps: int  # along each axis but the colours
    has_colours: bool = False

    @property
    def axes(self) -> int:
        """The number of axes that have a window."""
        return len(self.size) - self.has_colours

    @property
    def window(self) -> tuple[int, ...]:
        return (self.taps,) * self.axes + (1,) * self.has_colours

    @property
    def is_extremum(self) -> bool:
        return self.name in ("minimum", "maximum")

    @property
    def shape(self) -> str:
        return f"{'x'.join(map(str, self.size))} {self.dtype} k{self.taps}"

    def image(self) -> Array:
        return _last_scene(self.size, self.dtype)

    def allowed_error(self, steps: float) -> float:
        """The tolerance, in grey levels, of a side whose sums of bytes may be `steps` off."""
        if self.is_extremum:
            return 0
        return FLOAT_ERROR + (steps if self.dtype == "uint8" else 0)

    def error(self, result: Array) -> float:
        """The largest distance from float64, in grey levels, at the corners and random places."""
        if (result.shape, result.dtype) != (self.size, self.dtype):
            return math.inf
        places = sampled_places(self.size, _SAMPLES)
        rule = gaussian(self.window) if self.name == "gaussian" else _RULES[self.name]
        expected = filtered(self.image(), places, self.window, MODE, rule)
        return float(np.abs(result[places] - expected).max())


def cases() -> list[NamedFilter]:
    windows = (3, 5, 9, 25, 101)
    images = {
        "colour": ((1500, 2000, 3), "uint8", windows),
        "grey": ((3000, 4000), "uint8", windows),
        "small_colour": ((480, 640, 3), "uint8", windows),
        "plane": ((2048, 2048), "float32", windows),
        "small_plane": ((500, 700), "float32", windows),
        "volume": ((128, 192, 192), "float32", (3, 5, 9, 25, 81)),
        "signal": ((1_000_000,), "float32", (48_001,)),
    }
    return [
        NamedFilter(
            group=group, name=kind, size=size, dtype=dtype, taps=taps, has_colours="colour" in group
        )
        for group, (size, dtype, sides) in images.items()
        for kind in KINDS
        for taps in sides
        if (group, kind) != ("signal", "gaussian")
    ]
