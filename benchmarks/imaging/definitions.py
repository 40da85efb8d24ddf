"""What a filter must give at sampled places of an image, in float64."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import reduce

import numpy as np

from benchmarks.harness import Array

Places = tuple[Array, ...]  # the coordinates along each axis

# In grey levels. Tilewright promises 1e-4 of a sum's magnitude, and the largest level is 255.
FLOAT_ERROR = 0.0255
_REDUCTIONS = {"min": np.min, "max": np.max, "average": np.mean}


def sampled_places(shape: Sequence[int], count: int) -> Places:
    """Every corner of an array, and up to `count` random places. None occurs twice."""
    corners = list(itertools.product(*({0, size - 1} for size in shape)))
    others = np.random.default_rng(0).integers(shape, size=(count, len(shape)))
    return tuple(np.unique(np.vstack([corners, others]), axis=0).T)


def sigma(taps: int) -> float:
    """The standard deviation of a Gaussian that a window cuts off at three of them."""
    return taps // 2 / 3


def gaussian(window: Sequence[int]) -> Array:
    """The weights of a Gaussian over a window of odd sides. They add up to 1."""
    bells = [np.exp(-(np.linspace(-3, 3, taps) ** 2) / 2) for taps in window]
    return np.asarray(reduce(np.multiply.outer, [bell / bell.sum() for bell in bells]))


def filtered(
    image: Array, centres: Places, window: Sequence[int], mode: str, rule: str | Array
) -> Array:
    """One number for each window of odd sides.

    `rule` is "min", "max", "average" or the weights, and `mode` is Tilewright's `padding_mode`.
    """
    sources = [_sources(size, taps, mode) for size, taps in zip(image.shape, window, strict=True)]
    results = []
    for centre in zip(*centres, strict=True):
        spans = [s[at : at + taps] for s, at, taps in zip(sources, centre, window, strict=True)]
        if mode == "ignore":
            spans = [span[span >= 0] for span in spans]
        values = image[np.ix_(*spans)].astype(np.float64)
        for axis, span in enumerate(spans):
            np.moveaxis(values, axis, 0)[span < 0] = 0
        results.append(
            _REDUCTIONS[rule](values) if isinstance(rule, str) else np.vdot(values, rule)
        )
    return np.array(results)


def _sources(size: int, taps: int, mode: str) -> Array:
    """The index that each place of a padded axis repeats, or -1 if it repeats none."""
    if mode in ("zeros", "ignore"):
        return np.pad(np.arange(size), taps // 2, constant_values=-1)
    return np.pad(np.arange(size), taps // 2, mode)
