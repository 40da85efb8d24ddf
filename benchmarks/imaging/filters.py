"""Filters over images as cases, and the check of a result."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from benchmarks.harness import Array, Case, random_array, relative_error
from benchmarks.imaging.definitions import sampled_places

_SAMPLES = 200


@dataclass(frozen=True, kw_only=True)
class Filter(Case):
    """A correlation with a window of odd sides, whose float32 result has the image's size."""

    size: tuple[int, ...]
    window: tuple[int, ...]
    mode: str = "zeros"  # by Tilewright's name
    dtype: str = "float32"

    @property
    def shape(self) -> str:
        return " k".join("x".join(map(str, sides)) for sides in (self.size, self.window))

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.size) * math.prod(self.window)

    def inputs(self) -> tuple[Array, Array]:
        """The image and the weights, as NumPy aligns them."""
        image = random_array(self.size, 0)
        if self.dtype != "float32":
            image = (128 + 40 * image).clip(0, 255)
        return image.astype(self.dtype), random_array(self.window, 1)

    def padded(self, image: Array) -> Array:
        widths = [(taps // 2, taps // 2) for taps in self.window]
        return np.pad(image, widths, "constant" if self.mode == "zeros" else self.mode)

    def error(self, result: Array) -> float:
        """Against float64, at the corners and at random places."""
        (image, weights), places = self.inputs(), sampled_places(self.size, _SAMPLES)
        windows = np.lib.stride_tricks.sliding_window_view(self.padded(image), self.window)[places]
        expected = (windows * weights.astype(np.float64)).reshape(len(windows), -1).sum(1)
        return relative_error(result[places], expected)


def cases() -> list[Filter]:
    def square(group: str, size: tuple[int, ...], taps: int, **more: str) -> Filter:
        name = "_".join(more.values()) or "zeros"
        return Filter(group=group, name=name, size=size, window=(taps,) * len(size), **more)

    image, photograph, stack = (1024, 1024), (3000, 4000), (64, 128, 128)
    return [
        *(square("image", image, taps) for taps in (3, 5, 7, 11, 15, 21, 31, 63)),
        *(square("image", image, taps, mode="symmetric") for taps in (3, 9, 31)),
        *(square("photograph", photograph, taps, mode="reflect") for taps in (3, 7)),
        *(square("photograph", photograph, 5, dtype=dtype) for dtype in ("uint8", "uint16")),
        Filter(group="photograph", name="colour", size=(1080, 1920, 3), window=(5, 5, 1)),
        *(square("stack", stack, taps) for taps in (3, 5, 9, 15)),
        square("stack", stack, 3, mode="edge"),
        Filter(group="stack", name="slices", size=stack, window=(1, 5, 5)),
    ]
