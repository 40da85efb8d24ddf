"""Random problems, and the least arithmetic that each needs."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass

import numpy as np

from benchmarks.harness import Array, Case
from benchmarks.imaging.definitions import gaussian

CONVOLUTIONS, POOLS = ("dense", "gaussian", "box"), ("max", "min", "average")
_SEED, _COUNT = 1, 60
_CHANNELS = (2, 3, 4, 7, 16, 40)
_WIDEST, _WIDEST_IN_A_SIGNAL, _WIDEST_DENSE_IN_A_VOLUME = 101, 50_000, 15
_SHORTEST_SIDE = 24  # a stack is left out if it would take the mean side below this


@dataclass(frozen=True, kw_only=True)
class Problem(Case):
    """A filter of the kind `group`, padded by half its window, whose sides are odd.

    Its arrays have the axes (stack, *size, channels), whichever way they are then spelled.
    """

    size: tuple[int, ...]
    window: tuple[int, ...]
    stack: int = 1
    channels: int = 1
    stride: int = 1

    @property
    def is_pool(self) -> bool:
        return self.group in POOLS

    @property
    def x_shape(self) -> tuple[int, ...]:
        return self.stack, *self.size, self.channels

    @property
    def y_shape(self) -> tuple[int, ...]:
        return self.stack, *(-(-side // self.stride) for side in self.size), self.channels

    @property
    def shape(self) -> str:
        size, window = ("x".join(map(str, sides)) for sides in (self.size, self.window))
        extras = {"n": self.stack, "c": self.channels, "s": self.stride}
        return " ".join([size, f"k{window}", *(f"{k}{n}" for k, n in extras.items() if n > 1)])

    @property
    def flops(self) -> int:
        """Twice the least number of multiply-adds. A sum or a comparison counts as one."""
        results, taps = math.prod(self.y_shape), math.prod(self.window)
        if self.group == "dense":
            # Two real FFTs, of 2.5 n log2(n) operations each, on blocks twice as wide as a window.
            by_fft = 5 * math.log2(taps * 2 ** len(self.window)) * math.prod(self.x_shape)
            return 2 * min(taps * results, round(by_fft))
        return (
            2 * results * (sum(self.window) if self.group == "gaussian" else 3 * len(self.window))
        )

    def weights(self) -> Array:
        """A convolution's float32 weights. They add up to 1, so that results fit in a byte."""
        if self.group == "gaussian":
            weights = gaussian(self.window)
        elif self.group == "box":
            weights = np.ones(self.window)
        else:
            weights = np.random.default_rng(0).random(self.window)
        return (weights / weights.sum()).astype(np.float32)


def problems() -> list[Problem]:
    """The suite's problems. `SPELLINGS_COUNT` in the environment sets how many there are."""
    return [draw(number) for number in range(int(os.environ.get("SPELLINGS_COUNT", _COUNT)))]


def draw(number: int, seed: int | None = None) -> Problem:
    """The problem named `p<number>`. `SPELLINGS_SEED` in the environment sets the default seed."""
    seed = int(os.environ.get("SPELLINGS_SEED", _SEED)) if seed is None else seed
    rng, kinds = np.random.default_rng([seed, number]), CONVOLUTIONS + POOLS
    kind, axes = kinds[number % len(kinds)], int(rng.choice([1, 2, 3], p=[0.25, 0.45, 0.3]))
    channels = int(rng.choice(_CHANNELS)) if rng.random() < 0.5 else 1
    stack = round(_log_uniform(rng, 2, 64)) if rng.random() < 0.35 else 1
    pixels = _log_uniform(rng, 1.1e6, 3.6e6) / channels
    if pixels / stack < _SHORTEST_SIDE**axes:
        stack = 1
    size = _sides(rng, pixels / stack, axes)
    widest = _WIDEST_IN_A_SIGNAL if axes == 1 else _WIDEST
    if (kind, axes) == ("dense", 3):
        widest = _WIDEST_DENSE_IN_A_VOLUME
    window = [_odd(_log_uniform(rng, 3, min(widest, side / 2))) for side in size]
    if rng.random() < 0.5:
        window = [min(window[0], _odd(side / 2)) for side in size]  # square, where that fits
    return Problem(
        group=kind,
        name=f"p{number}",
        direction="backward" if rng.random() < 0.2 else "forward",
        size=size,
        window=tuple(window),
        stack=stack,
        channels=channels,
        stride=2 if rng.random() < 0.2 else 1,
    )


def _sides(rng: np.random.Generator, pixels: float, axes: int) -> tuple[int, ...]:
    """Odd, unequal sides whose product is about `pixels`."""
    while True:
        logs = rng.uniform(-0.6, 0.6, axes)
        sides = tuple(map(_odd, pixels ** (1 / axes) * np.exp(logs - logs.mean())))
        if len(set(sides)) == axes:
            return sides


def _log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def _odd(number: float) -> int:
    return int(number) | 1
