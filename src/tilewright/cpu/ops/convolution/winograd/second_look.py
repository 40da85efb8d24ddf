"""A second lower bound on a weight's sum of magnitudes: the middle tap's, over some pixels.

Signs cancel in a sum, so by chance all taps of a weight can be small beside their error. A small
sample then shows that their products are not.
"""

from __future__ import annotations

from math import prod
from typing import NamedTuple

import numpy as np

from tilewright.cpu.ops.convolution.problem import C, Problem
from tilewright.cpu.threading.program import Program
from tilewright.kernels.views import View
from tilewright.kernels.windows import indices_within
from tilewright.language.kernel import Kernel
from tilewright.language.lanes import any_lane
from tilewright.language.memory import Pointer
from tilewright.language.values import Int, Value, fma
from tilewright.operations.intake import Array

_RUN, _MOST_RUNS = 16, 64  # of pixels that lie side by side
_SAMPLED_SHARE = 4  # at most one pixel in so many


class MiddleTap:
    """The pixels of dy for which the middle tap of the window falls on data."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._tap = problem, [a.offsets[len(a.offsets) // 2] for a in problem.axes]
        self._ranges = [
            range(*indices_within(o, a.down, a.targets, 0, a.sources))
            for a, o in zip(problem.axes, self._tap, strict=True)
        ]
        self.pixels = prod(map(len, self._ranges))

    def offsets(self, numbers: Array) -> Array:
        """The offsets in x and in dy of the pixels that have these numbers."""
        p = self._problem
        if not self.pixels:
            return np.zeros((len(numbers), 2), np.int64)
        index = np.transpose(np.unravel_index(numbers, [len(each) for each in self._ranges]))
        targets = index + np.array([each.start for each in self._ranges])
        sources = targets * [axis.down for axis in p.axes] + self._tap
        return np.stack([sources @ p.strides[p.source][:C], targets @ p.strides[p.target][:C]], 1)


class SecondLook(NamedTuple):
    x: View  # [channel]
    dy: View
    pixels: Pointer  # their offsets in x and in dy; no pixel comes twice
    words: Int

    @classmethod
    def of(cls, program: Program, problem: Problem) -> SecondLook:
        p, middle = problem, MiddleTap(problem)
        runs = min(_MOST_RUNS, middle.pixels // (_RUN * _SAMPLED_SHARE))
        starts = np.arange(runs) * (middle.pixels // max(runs, 1))
        pixels = middle.offsets(np.add.outer(starts, range(_RUN)).ravel())
        x, dy = (View(program.array(n), p.strides[n][C:]).fixing(0) for n in (p.source, p.target))
        return cls(x, dy, program.table(pixels), pixels.size)

    def falls_short(self, k: Kernel, input_: Int, output: Int, count: Int, needed: Value) -> Value:
        """Whether any lane's sum stays below what it needs. The lanes are `count` outputs."""
        dtype, x, dy = needed.dtype, self.x.at(input_), self.dy.at(output)
        sums, first = k.variable(k.zeros(dtype)), k.variable(0)
        with k.repeat_while(lambda: (first.value < self.words) & any_lane(sums.value < needed)):
            with k.loop(first.value, first.value + 2 * _RUN, 2) as word:
                data = (x + self.pixels[word]).read(dtype, 1)
                place = dy + self.pixels[word + 1]
                gradients = place.read(dtype, needed.lanes, count, self.dy.strides[0])
                sums.value = fma(abs(gradients), abs(data), sums.value)
            first.value += 2 * _RUN
        return any_lane(sums.value < needed)
