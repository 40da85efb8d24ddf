"""Which tiles can serve a stage, and about how many cycles each would take."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from tilewright.cpu.pooling.axes import Covers, Gather, Taps, known
from tilewright.cpu.pooling.kernel import Walk
from tilewright.cpu.pooling.pixels import Pixels
from tilewright.cpu.pooling.problem import PLACES, Problem
from tilewright.cpu.pooling.reducers import ArgMax, Separable
from tilewright.cpu.pooling.rows import Rows
from tilewright.cpu.pooling.runs import Runs
from tilewright.cpu.pooling.sites import CHANNEL, IMAGE
from tilewright.cpu.pooling.stage import Stage
from tilewright.language.activations import CHEAP
from tilewright.language.target import Target
from tilewright.language.values import ceil_div

_MOST_SHUFFLES = 160  # in one tile, which bounds the time to compile it
_MOST_SOURCE_VECTORS = 9
_MOST_SMALL_TERMS = 16
_LOOP_CYCLES = 2  # to go round a loop, or to enter one
_STORE_CYCLES = 4  # for a vector that leaves the first cache
_FOLD_CYCLES = 6  # to combine the lanes of a vector

Options = Iterator[tuple[float, Walk]]  # cycles, and the walk that takes them


@dataclass(frozen=True)
class Tiler:
    problem: Problem
    stage: Stage
    target: Target

    @property
    def keeps_columns(self) -> bool:
        """Whether each target along the last axis has just the source in its own place."""
        last = self.stage.axes[-1]
        return isinstance(last, Taps) and last.taps == last.stride == 1 and not last.repeats_edges

    def pixels(self) -> Options:
        channels, inside = self.problem.channels, self.problem.channels_inside
        lanes = min(self._lanes, 1 << channels.bit_length() - 1) if inside else 1
        terms, entries = self._terms(self.stage.axes), _LOOP_CYCLES * 2 * len(self.stage.axes)
        # A small window streams best in short bursts, and a large one by whole pixels.
        is_large = inside and terms > _MOST_SMALL_TERMS and isinstance(self.stage.axes[-1], Taps)
        most = 8 * self.stage.reducer.dtype.itemsize // self.problem.itemsize if is_large else 4
        for vectors in self._tile_sizes(min(channels // lanes, max(1, most))):
            tiles = self._rows * self._extents[-1] * ceil_div(channels, vectors * lanes)
            each = entries + terms * (_LOOP_CYCLES + vectors * self._tap_cycles(lanes))
            each += vectors * (_STORE_CYCLES if lanes > 1 else 1)
            yield tiles * each, Pixels(vectors, lanes, inside)

    def runs(self) -> Options:
        last = self.stage.axes[-1]
        windows = _windows(last)
        if self.problem.channels_inside or not windows.is_dense:
            return
        planes = max(size for size in self._tile_sizes(self.problem.channels) if size <= 4)
        tap = _LOOP_CYCLES + planes * self._tap_cycles(self._lanes)
        if isinstance(last, Taps):
            taps = self._terms(self.stage.axes[:-1]) * (ceil_div(known(last.taps), self._lanes) + 1)
            row = self._extents[-1] * (taps * tap + planes * _FOLD_CYCLES)
        else:
            strips = self._extents[-1] / self._lanes + min(
                2 * known(windows.outputs), self._extents[-1]
            )
            row = strips * (self._terms(self.stage.axes) * tap + planes + _FOLD_CYCLES)
        yield self._rows * ceil_div(self.problem.channels, planes) * row, Runs(planes, self._lanes)

    def rows(self) -> Options:
        problem, last, extent = self.problem, self.stage.axes[-1], self._extents[-1]
        windows, depth = _windows(last), problem.channels if problem.channels_inside else 1
        is_cropped = isinstance(last, Covers) and known(windows.stop) < extent
        if windows.is_adaptive or windows.repeats_edges or is_cropped or not self._is_packed(depth):
            return
        taps, stride, dilation = map(known, (windows.taps, windows.stride, windows.dilation))
        if max(taps * dilation, stride) * depth > _MOST_SOURCE_VECTORS * self._lanes:
            return
        phase = known(windows.before) % stride if isinstance(last, Covers) else None
        shape = Rows(1, 1, depth, self._lanes, taps, stride, dilation, phase)
        for width in self._widths(shape):
            for planes in self._tile_sizes(problem.channels // depth if width >= extent else 1):
                tile = replace(shape, planes=planes, width=width)
                if (each := self._row_tile_cycles(tile)) < math.inf:
                    tiles = ceil_div(extent, width) * ceil_div(problem.channels, tile.channels)
                    yield self._rows * tiles * each, tile

    def _widths(self, shape: Rows) -> list[int]:
        """Those that just fill some number of vectors of targets or, failing that, of sources."""
        pixels = [v * self._lanes // shape.depth for v in range(1, _MOST_SOURCE_VECTORS + 1)]
        if shape.phase is None:
            fits = [(n - shape.source_width) // shape.stride + 1 for n in pixels]
            return [width for width in (*pixels, *fits) if width > 0]
        spare = replace(shape, width=shape.stride).source_width - 1
        strides = [*(n // shape.stride for n in pixels), *(n - spare for n in pixels)]
        return [count * shape.stride for count in strides if count > 0]

    def _row_tile_cycles(self, tile: Rows) -> float:
        reducer = self.stage.reducer
        reads, writes = (tile.planes * tile.vectors(n) for n in (tile.source_width, tile.width))
        if reads > _MOST_SOURCE_VECTORS or writes > min(8, self._most_vectors):
            return math.inf
        # A term of a forward tile draws on about `stride` vectors.
        shuffles = writes * tile.terms * (max(1, tile.stride - 1) if tile.phase is None else 1)
        if shuffles > _MOST_SHUFFLES:
            return math.inf
        rows, tap = self._terms(self.stage.axes[:-1]), self._tap_cycles(tile.lanes)
        across = shuffles / 2 + writes * tile.terms * self._combine_cycles
        if not isinstance(reducer, Separable):
            across *= rows
        return 2 * _LOOP_CYCLES + rows * (_LOOP_CYCLES + reads * tap) + across + writes

    def _is_packed(self, depth: int) -> bool:
        """Whether each row of every array is a run of pixels of this many channels."""
        arrays = (strides for name, strides in self.problem.strides.items() if name != PLACES)
        return depth == 1 or (
            depth < self._lanes and all(s[-1] == depth * s[CHANNEL] for s in arrays)
        )

    def _tile_sizes(self, available: int) -> list[int]:
        return [size for size in (1, 2, 3, 4, 8, 16) if size <= min(available, self._most_vectors)]

    def _tap_cycles(self, lanes: int) -> float:
        is_adjacent = abs(self.problem.main_strides[self.problem.order[-1]]) <= 1
        return self._combine_cycles + (0 if is_adjacent or lanes == 1 else lanes)

    @property
    def _combine_cycles(self) -> float:
        return 0.75 if isinstance(self.stage.reducer, Separable) else 1.5

    @property
    def _most_vectors(self) -> int:
        """Half the registers hold states. A long post-op is repeated for each vector."""
        if any(step.kind not in CHEAP for step in self.problem.operation.post_ops):
            return 4
        return self.target.registers // (4 if isinstance(self.stage.reducer, ArgMax) else 2)

    @property
    def _lanes(self) -> int:
        return self.target.lanes(self.stage.reducer.dtype)

    @property
    def _extents(self) -> list[int]:
        """The number of targets along each spatial axis."""
        pairs = zip(self.stage.axes, self.problem.space, strict=True)
        return [known(g.outputs) if isinstance(g, Taps) else axis.size for g, axis in pairs]

    @property
    def _rows(self) -> int:
        return self.problem.axes[IMAGE].size * math.prod(self._extents[:-1])

    @staticmethod
    def _terms(axes: tuple[Gather, ...]) -> float:
        return math.prod(axis.usual_sources for axis in axes)


def _windows(axis: Gather) -> Taps:
    return axis.windows if isinstance(axis, Covers) else axis
