"""One spatial axis of a convolution, in a form that covers the forward pass and its adjoint."""

from __future__ import annotations

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from math import gcd
from typing import NamedTuple

from tilewright.language.values import ceil_div
from tilewright.operations.windows import Slide


class Phase(NamedTuple):
    """Taps, by rising offset: where each reads, and which weight it takes."""

    offsets: range
    weights: range


class Band(NamedTuple):
    """Cells whose targets of one phase have the same taps on data rather than on padding."""

    cells: range
    phase: int
    taps: range  # positions in the phase


@dataclass(frozen=True)
class Axis:
    """target[cell * up + r] = sum over phase r's taps of source[cell * down + offset] * weight

    A forward pass has one phase and `down` is its stride. In the adjoint `up` is the stride, and
    each phase takes the taps that reach it, so no zeros are inserted.
    """

    sources: int = 1
    targets: int = 1
    window: int = 1
    down: int = 1
    up: int = 1
    phases: tuple[Phase, ...] = (Phase(range(1), range(1)),)

    @classmethod
    def forward(cls, slide: Slide) -> Axis:
        offsets = range(-slide.before, slide.span - slide.before, slide.dilation)
        down = slide.stride if slide.outputs > 1 else 1
        phase = Phase(offsets, range(slide.taps))
        return cls(slide.size, slide.outputs, slide.taps, down, 1, (phase,))

    @classmethod
    def adjoint(cls, slide: Slide) -> Axis:
        up, common = min(slide.stride, slide.size), gcd(slide.stride, slide.dilation)
        period = slide.stride // common  # taps this far apart feed the same phase
        phases = [Phase(range(0), range(0))] * up
        for last in range(slide.taps - 1, max(-1, slide.taps - 1 - period), -1):
            cells_ahead, phase = divmod(last * slide.dilation - slide.before, slide.stride)
            if phase < up:
                weights, step = range(last, -1, -period), slide.dilation // common
                offsets = range(-cells_ahead, len(weights) * step - cells_ahead, step)
                phases[phase] = Phase(offsets, weights)
        return cls(slide.outputs, slide.size, slide.taps, 1, up, tuple(phases))

    @classmethod
    def plain(cls, size: int) -> Axis:
        """Each target reads the source at its own position."""
        return cls(size, size)

    @property
    def cells(self) -> int:
        return ceil_div(self.targets, self.up)

    @property
    def is_plain(self) -> bool:
        one_tap = self.window == 1 and self.phases[0].offsets == range(1)
        return one_tap and self.down == self.up == 1 and self.sources == self.targets

    @cached_property
    def offsets(self) -> list[int]:
        """Those of all phases, in order. An axis with no taps at all has a nominal one."""
        return sorted({offset for phase in self.phases for offset in phase.offsets}) or [0]

    @property
    def taps(self) -> int:
        return sum(len(phase.offsets) for phase in self.phases)

    @cached_property
    def bands(self) -> list[Band]:
        bands = []
        for r, (offsets, _) in enumerate(self.phases):
            cells = ceil_div(self.targets - r, self.up)
            turns = (ceil_div(edge - o, self.down) for o in offsets for edge in (0, self.sources))
            edges = sorted({0, cells, *(cell for cell in turns if 0 < cell < cells)})
            for first, stop in pairwise(edges):
                ends = (bisect_left(offsets, e - first * self.down) for e in (0, self.sources))
                bands.append(Band(range(first, stop), r, range(*ends)))
        return bands

    @cached_property
    def products(self) -> int:
        """How many taps fall on data, over all targets."""
        return sum(len(band.cells) * len(band.taps) for band in self.bands)

    def trimmed(self) -> Axis:
        """Without the outer taps that lie on padding for every target."""
        lowest, phases = (1 - self.cells) * self.down, []
        for offsets, weights in self.phases:
            kept = slice(bisect_left(offsets, lowest), bisect_left(offsets, self.sources))
            phases.append(Phase(offsets[kept], weights[kept]))
        return Axis(self.sources, self.targets, self.window, self.down, self.up, tuple(phases))
