"""Synthetic images: slow waves along every axis, with noise on top."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from benchmarks.harness import Array, random_array

_NOISE, _WAVES = 12, 72  # in grey levels: the standard deviation, and the sum of the amplitudes


def scene(shape: Sequence[int], dtype: str) -> Array:
    """An array of grey levels from 0 to 255, which are whole only in an integer type."""
    image = 128 + _NOISE * random_array(shape, seed=0)
    for axis, places in enumerate(np.indices(shape, sparse=True)):
        angles = places * (2 * np.pi * (2.3 + axis) / places.size) + axis
        image += (_WAVES / len(shape) * np.sin(angles)).astype(np.float32)
    return image.clip(0, 255).astype(dtype)
