"""Which tiles can serve a stage, and about how many cycles each would take."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.cpu.machine import rates
from tilewright.cpu.machine.processor import Machine
from tilewright.cpu.ops.pooling.cursors import IMAGE
from tilewright.cpu.ops.pooling.gathers import Forward, count_terms
from tilewright.cpu.ops.pooling.multipass import Multipass
from tilewright.cpu.ops.pooling.pixels import Pixels, Strip
from tilewright.cpu.ops.pooling.problem import Problem
from tilewright.cpu.ops.pooling.runs import Runs
from tilewright.cpu.ops.pooling.schedule import Microkernel
from tilewright.cpu.ops.pooling.stage import Stage
from tilewright.kernels.grids import round_up
from tilewright.language.activations import CHEAP
from tilewright.language.arguments import known
from tilewright.language.values import ceil_div
from tilewright.runtime.arrays import CACHE_LINE
from tilewright.symbolic.sizes import is_size
from tilewright.symbolic.traces import nominal

_TILE_SIZES = (1, 2, 3, 4, 6, 8, 12, 16)
_MOST_BURST = 8  # cache lines prefetched in a row; memory streams worse under longer bursts
_MOST_SMALL_TERMS = 16
_WIDEST_STRIP, _MOST_STRIP_TAPS = 4, 5
ONE_PORT = 2 * rates.FMA  # cycles for a shuffle or a store to the first cache, with half the ports

Options = Iterator[tuple[float, Microkernel]]  # cycles, and the microkernel that takes them


@dataclass(frozen=True)
class Tiler:
    """Lists the microkernels of each candidate for one stage."""

    problem: Problem
    stage: Stage
    machine: Machine

    def pixels(self) -> Options:
        channels, inside = self.problem.channels, self.problem.channels_inside
        lanes = self._lanes_within(channels) if inside else 1
        terms = nominal(count_terms(self.stage.axes))
        entries = rates.LOOP * 2 * len(self.stage.axes)
        is_large = inside and terms > _MOST_SMALL_TERMS and isinstance(self.stage.axes[-1], Forward)
        most = 16 if is_large else self._longest_burst(lanes) if inside else 4
        for vectors in self._tile_sizes(min(channels // lanes, most)):
            parts = ceil_div(channels, vectors * lanes)
            each = entries + terms * (rates.LOOP + vectors * self._tap_cycles(lanes))
            each += vectors * (rates.STORE if lanes > 1 else ONE_PORT)
            microkernel = Pixels(vectors, lanes, inside, self._joins_rows)
            if is_large and parts > 1:
                microkernel = Multipass(vectors, lanes, inside)
                each += terms * vectors * ONE_PORT
            yield self._rows * self._extents[-1] * parts * each, microkernel
        if inside and (offsets := self._sliding_offsets):
            yield self._strips(offsets, lanes, terms / len(offsets))

    def _strips(self, offsets: tuple[int, ...], lanes: int, rows: float) -> tuple[float, Pixels]:
        """The tile for windows at stride 1, each of so many rows."""
        vectors = min(self.problem.channels // lanes, 2)
        strip = Strip(max(1, min(self._most_vectors // vectors, _WIDEST_STRIP)), offsets)
        loads = len(strip.readers) / strip.width * (rates.SPLIT_LOAD + self._gather_cycles(lanes))
        each = rows * max(loads, len(offsets) * self._combine_cycles) + rates.STORE
        pixels = self._rows * self._extents[-1]
        cycles = pixels * round_up(self.problem.channels, vectors * lanes) / lanes * each
        return cycles, Pixels(vectors, lanes, True, self._joins_rows, strip)

    @property
    def _sliding_offsets(self) -> tuple[int, ...] | None:
        """From a target to its sources along a row, if it has a few and the stride is 1."""
        axis = self.stage.axes[-1]
        windows, sign = axis.windows, 1 if isinstance(axis, Forward) else -1
        taps, stride, dilation, before = map(known, windows[2:6])
        if windows.is_adaptive or is_size(taps) or is_size(before):
            return None
        if is_size(stride) or (stride, dilation) != (1, 1) or not 1 < taps <= _MOST_STRIP_TAPS:
            return None
        return tuple(sorted(sign * (tap - before) for tap in range(taps)))

    def runs(self) -> Options:
        last = self.stage.axes[-1]
        windows = last.windows
        if self.problem.channels_inside or not windows.is_dense or self.problem.is_strict:
            return
        planes = max(size for size in self._tile_sizes(self.problem.channels) if size <= 4)
        longest = windows.size if isinstance(last, Forward) else windows.taps
        lanes = self._lanes_within(known(longest))
        tap = rates.LOOP + planes * self._tap_cycles(lanes)
        if isinstance(last, Forward):
            taps = count_terms(self.stage.axes[:-1]) * (ceil_div(known(windows.taps), lanes) + 1)
            row = self._extents[-1] * (taps * tap + planes * rates.HORIZONTAL)
        else:
            runs = min(2 * known(windows.outputs), self._extents[-1])
            strips = self._extents[-1] / lanes + runs
            each = count_terms(self.stage.axes) * tap + planes * ONE_PORT + rates.HORIZONTAL
            row = strips * each
        yield self._rows * ceil_div(self.problem.channels, planes) * row, Runs(planes, lanes)

    @property
    def _joins_rows(self) -> bool:
        """Whether each row of targets takes several new rows of x, and those lie end to end."""
        advances, problem = self.stage.advances or [], self.problem
        if len(advances) < 2 or advances[-2] == 1 or not problem.channels_inside:
            return False
        down, across = problem.strides["x"][-2:]
        is_cached = nominal(down) * advances[-2] * problem.itemsize <= self.machine.caches.l2 // 4
        return down == across * problem.space[-1].size and is_cached

    def _longest_burst(self, lanes: int) -> int:
        """The most vectors of channels whose new sources can all be prefetched at once."""
        size = math.prod(self.stage.advances or [2]) * lanes * self.problem.itemsize
        return max(1, min(_MOST_BURST * CACHE_LINE // size, _MOST_BURST))

    def _lanes_within(self, elements: int) -> int:
        return min(self._lanes, 1 << max(1, elements).bit_length() - 1)

    @property
    def _state_vectors(self) -> int:
        return len(self.stage.reducer.identity)

    def _tile_sizes(self, available: int) -> list[int]:
        return [size for size in _TILE_SIZES if size <= min(available, self._most_vectors)]

    def _tap_cycles(self, lanes: int) -> float:
        """The cycles to load a vector of sources, perhaps by a gather, and add it to a state."""
        return self._combine_cycles + self._gather_cycles(lanes)

    def _gather_cycles(self, lanes: int) -> float:
        """The cycles that a load takes beyond one of adjacent elements in rising order."""
        stride = self.problem.main_strides[self.problem.order[-1]]
        if stride in (0, 1) or lanes == 1:
            return 0
        return ONE_PORT * (1 if stride == -1 else lanes)

    @property
    def _combine_cycles(self) -> float:
        """The cycles to add one vector to a state. Indices double the instructions."""
        return 2.5 * rates.ALU * (1 if self.stage.indexing is None else 2)

    @property
    def _most_vectors(self) -> int:
        """The most targets' vectors in a tile: half the registers, or few for a long post-op."""
        if any(step.kind not in CHEAP for step in self.problem.operation.post_ops):
            return 4
        return self.machine.target.registers // (2 * self._state_vectors)

    @property
    def _lanes(self) -> int:
        return self.machine.target.lanes(self.stage.reducer.dtype)

    @property
    def _extents(self) -> list[int]:
        """The number of targets along each spatial axis."""
        return self.stage.extents(self.problem.space)

    @property
    def _rows(self) -> int:
        """The number of rows of targets in one channel."""
        return self.problem.axes[IMAGE].size * math.prod(self._extents[:-1])
