"""The layout of a box and its halo in scratch, with rows that start on whole vectors."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from math import prod

from tilewright.cpu.gemm.panels import padded_pitch
from tilewright.cpu.machine import rates
from tilewright.cpu.ops.convolution.problem import CHANNELS_LAST, N, Problem, X, Z
from tilewright.cpu.ops.convolution.source import Patch
from tilewright.kernels.grids import round_up
from tilewright.language.memory import LONGEST_SHUFFLED_STRIDE
from tilewright.language.values import ceil_div
from tilewright.operations.specs import Shape, dense_strides
from tilewright.symbolic.sizes import lesser

_ALIASING_BYTES = 512  # rows a multiple of this apart crowd into few sets of the cache
_NESTS = 8  # of loops that staging one box enters: to list its rows, and for its edges and middle


@dataclass(frozen=True)
class RowPatch(Patch):
    """A patch that is indexed [n, channel, z run, z, y run, y, x run, x]."""

    has_adjacent_cells = True

    @cached_property
    def _shape(self) -> Shape:
        """The shape of one channel of one image."""
        pairs = zip(self.patch_axes[Z:], self.steps[Z:], strict=True)
        *outer, width = (n for s, step in pairs for n in (len(s.starts), s.length(step)))
        width = round_up(width, self.problem.lanes)
        excess = width * outer[-1] * self.problem.dtype.itemsize % _ALIASING_BYTES
        return (*outer, width + (1 - lesser(excess, 1)) * self.problem.lanes)

    @cached_property
    def strides(self) -> Shape:
        within = dense_strides(self._shape, range(len(self._shape)))
        plane = padded_pitch(prod(self._shape), self.problem.dtype)
        return (plane * self.channels, *within[1::2], plane, *within[::2])

    @property
    def rows(self) -> int:
        """The number of rows in one channel of one image."""
        return prod(self._shape[:-2])

    @property
    def array_strides(self) -> Shape:
        """The strides of the array that is staged. Rows of one element count as dense."""
        *outer, along_x, along_channels = self.problem.strides[self.name]
        is_wide = self.problem.axes_of(self.name)[X].sources > 1
        return (*outer, along_x if is_wide else 1, along_channels)

    @property
    def pitch(self) -> int:
        """The stride in the array from one element of a run along x to the next."""
        return self.array_strides[X] * self.patch_axes[X].step

    @property
    def is_transposed(self) -> bool:
        return is_channels_last(self.problem, self.name) and self.channels > LONGEST_SHUFFLED_STRIDE

    @property
    def cycles(self) -> float:
        """The cycles to stage one box."""
        lanes, channels = self.problem.lanes, self.channels
        runs = self.steps[N] * self.rows * self._shape[-2]
        vectors = runs * ceil_div(self.patch_axes[X].length(self.steps[X]), lanes)
        if self.is_transposed:
            copying = 2 * rates.NEST * runs + vectors * round_up(channels, lanes) * rates.TRANSPOSE
        else:
            each = runs * rates.LOOP / 2 + vectors * strided_cycles(self.pitch, lanes)
            copying = channels * each
        return _NESTS * rates.NEST + copying


def strided_cycles(pitch: int, lanes: int) -> float:
    """The cycles to move one vector whose elements lie `pitch` apart."""
    return rates.COPY * (abs(pitch) if is_shuffled(pitch) else 2 * lanes)


def is_shuffled(pitch: int) -> bool:
    return pitch == -1 or 0 < pitch <= LONGEST_SHUFFLED_STRIDE


def is_channels_last(problem: Problem, name: str) -> bool:
    return problem.order(name) == CHANNELS_LAST
