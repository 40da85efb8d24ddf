"""Which tiles can serve a stage, and about how many cycles each would take."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tilewright.cpu.machine import rates
from tilewright.cpu.machine.processor import Machine
from tilewright.cpu.ops.pooling.cursors import CHANNEL, IMAGE
from tilewright.cpu.ops.pooling.gathers import Forward, count_terms, known
from tilewright.cpu.ops.pooling.multipass import Multipass
from tilewright.cpu.ops.pooling.patterns import cut_row
from tilewright.cpu.ops.pooling.pixels import Pixels
from tilewright.cpu.ops.pooling.problem import INDEXING, Problem
from tilewright.cpu.ops.pooling.rows import Rows, RowTile
from tilewright.cpu.ops.pooling.runs import Runs
from tilewright.cpu.ops.pooling.schedule import Microkernel
from tilewright.cpu.ops.pooling.stage import Stage
from tilewright.language.activations import CHEAP
from tilewright.language.values import ceil_div
from tilewright.runtime.arrays import CACHE_LINE

_MOST_SHUFFLES = 160  # in one tile, which bounds the time to compile it
_MOST_VECTORS = 9  # that a tile of a row reads or writes
_TILE_SIZES = (1, 2, 3, 4, 6, 8, 12, 16)
_MOST_BURST = 8  # cache lines prefetched in a row; memory streams worse under longer bursts
_SPARE_REGISTERS = 3
_MOST_SMALL_TERMS = 16
_ONE_PORT = 2 * rates.FMA  # cycles for a shuffle or a store to the first cache, with half the ports

Options = Iterator[tuple[float, Microkernel]]  # cycles, and the microkernel that takes them


@dataclass(frozen=True)
class Tiler:
    problem: Problem
    stage: Stage
    machine: Machine

    @property
    def keeps_columns(self) -> bool:
        """Whether each target along the last axis has just the source in its own place."""
        last = self.stage.axes[-1]
        return (
            isinstance(last, Forward)
            and last.windows.taps == last.windows.stride == 1
            and not last.windows.repeats_edges
        )

    def pixels(self) -> Options:
        channels, inside = self.problem.channels, self.problem.channels_inside
        lanes = self._lanes_within(channels) if inside else 1
        terms, entries = count_terms(self.stage.axes), rates.LOOP * 2 * len(self.stage.axes)
        is_large = inside and terms > _MOST_SMALL_TERMS and isinstance(self.stage.axes[-1], Forward)
        most = 16 if is_large else self._longest_burst(lanes) if inside else 4
        for vectors in self._tile_sizes(min(channels // lanes, most)):
            parts = ceil_div(channels, vectors * lanes)
            each = entries + terms * (rates.LOOP + vectors * self._tap_cycles(lanes))
            each += vectors * (rates.STORE if lanes > 1 else _ONE_PORT)
            microkernel = Pixels(vectors, lanes, inside, self._joins_rows)
            if is_large and parts > 1:
                each, microkernel = (
                    each + terms * vectors * _ONE_PORT,
                    Multipass(vectors, lanes, inside),
                )
            yield self._rows * self._extents[-1] * parts * each, microkernel

    def runs(self) -> Options:
        last = self.stage.axes[-1]
        windows = last.windows
        if self.problem.channels_inside or not windows.is_dense or self.problem.is_strict:
            return
        planes = max(size for size in self._tile_sizes(self.problem.channels) if size <= 4)
        lanes = self._lanes_within(
            known(windows.size if isinstance(last, Forward) else windows.taps)
        )
        tap = rates.LOOP + planes * self._tap_cycles(lanes)
        if isinstance(last, Forward):
            taps = count_terms(self.stage.axes[:-1]) * (ceil_div(known(windows.taps), lanes) + 1)
            row = self._extents[-1] * (taps * tap + planes * rates.HORIZONTAL)
        else:
            runs = min(2 * known(windows.outputs), self._extents[-1])
            strips = self._extents[-1] / lanes + runs
            row = strips * (
                count_terms(self.stage.axes) * tap + planes * _ONE_PORT + rates.HORIZONTAL
            )
        yield self._rows * ceil_div(self.problem.channels, planes) * row, Runs(planes, lanes)

    def rows(self) -> Options:
        """Only the cheapest tile that fits the row, since its patterns take a while to list."""
        problem, last, extent = self.problem, self.stage.axes[-1], self._extents[-1]
        windows, depth = last.windows, problem.channels if problem.channels_inside else 1
        if windows.is_adaptive or windows.repeats_edges or not self._is_packed(depth):
            return
        if max(known(windows.span), known(windows.stride)) * depth > _MOST_VECTORS * self._lanes:
            return
        tiles = [
            RowTile(planes, width, depth, self._lanes, known(last.period[1]), by_tap)
            for width in self._widths(depth)
            for planes in self._tile_sizes(problem.channels // depth if width == extent else 1)
            if planes % 3 or self.stage.argmax is None  # to divide the search's
            for by_tap in self._orders
        ]
        costs = {tile: self._row_cycles(tile) for tile in tiles}
        for tile in sorted(tiles, key=costs.__getitem__):
            if costs[tile] < math.inf and (segments := cut_row(last, extent, tile.width)):
                yield costs[tile], Rows(tile, extent, segments)
                return

    def _widths(self, depth: int) -> list[int]:
        """The tile widths that just fill some number of vectors, of targets or of sources."""
        last, extent = self.stage.axes[-1], self._extents[-1]
        sources, targets = map(known, last.period)
        spare = last.most_sources(targets) - sources
        widths = set()
        for pixels in (v * self._lanes // depth for v in range(1, _MOST_VECTORS + 1)):
            for periods in (pixels // targets, (pixels - spare) // sources):
                widths.add(min(periods * targets, extent))
        return sorted((width for width in widths if width > 0), reverse=True)

    def _row_cycles(self, tile: RowTile) -> float:
        reads_argmax, last = self.stage.argmax is not None, self.stage.axes[-1]
        windows, (sources, targets) = last.windows, map(known, last.period)
        reads, writes = (
            tile.planes * len(tile.starts(pixels))
            for pixels in (last.most_sources(tile.width), tile.width)
        )
        layers = known(windows.taps) if reads_argmax and not tile.by_tap else 1
        states = writes if tile.by_tap else reads * layers
        terms = writes * ceil_div(known(windows.taps), targets)
        # A term draws on this many vectors, and takes a shuffle for each but the first.
        shuffles = terms * max(1, max(sources, min(layers, targets)) - 1) * self._state_vectors
        is_too_wide = max(reads, writes) > _MOST_VECTORS or writes > self._most_vectors
        places = states // tile.planes if reads_argmax else 0  # to compare with
        held = states * self._state_vectors + places
        if is_too_wide or held > self.machine.target.registers - _SPARE_REGISTERS:
            return math.inf
        if shuffles > _MOST_SHUFFLES:
            return math.inf
        rows, tap = count_terms(self.stage.axes[:-1]), self._tap_cycles(tile.lanes)
        across = shuffles * _ONE_PORT + terms * self._combine_cycles
        if tile.by_tap:
            across = rows * (across + shuffles * _ONE_PORT * reads_argmax)
        each = 3 * rates.LOOP + rows * (rates.LOOP + reads * layers * tap) + across
        each += writes * _ONE_PORT
        count = ceil_div(self.problem.channels, tile.planes * tile.depth)
        return self._rows * ceil_div(self._extents[-1], tile.width) * count * each

    @property
    def _joins_rows(self) -> bool:
        """Whether each row of targets takes several new rows of x, and those lie end to end."""
        advances, problem = self.stage.advances or [], self.problem
        if len(advances) < 2 or advances[-2] == 1 or not problem.channels_inside:
            return False
        down, across = problem.strides["x"][-2:]
        is_cached = down * advances[-2] * problem.itemsize <= self.machine.caches.l2 // 4
        return down == across * problem.space[-1].size and is_cached

    @property
    def _orders(self) -> tuple[bool, ...]:
        """Whether a tile of a row may go by tap, by column, or either way."""
        if self.problem.is_strict:
            return (True,)
        return (False, True) if self.stage.argmax is not None else (False,)

    def _longest_burst(self, lanes: int) -> int:
        """The most vectors of channels whose new sources can all be prefetched at once."""
        size = math.prod(self.stage.advances or [2]) * lanes * self.problem.itemsize
        return max(1, min(_MOST_BURST * CACHE_LINE // size, _MOST_BURST))

    def _lanes_within(self, elements: int) -> int:
        return min(self._lanes, 1 << max(1, elements).bit_length() - 1)

    @property
    def _state_vectors(self) -> int:
        return len(self.stage.reducer.identity)

    def _is_packed(self, depth: int) -> bool:
        """Whether each row of every array is a run of pixels of this many channels."""
        arrays = (strides for name, strides in self.problem.strides.items() if name != INDEXING)
        return depth == 1 or (
            depth < self._lanes and all(s[-1] == depth * s[CHANNEL] for s in arrays)
        )

    def _tile_sizes(self, available: int) -> list[int]:
        return [size for size in _TILE_SIZES if size <= min(available, self._most_vectors)]

    def _tap_cycles(self, lanes: int) -> float:
        is_adjacent = abs(self.problem.main_strides[self.problem.order[-1]]) <= 1
        return self._combine_cycles + (0 if is_adjacent or lanes == 1 else lanes * _ONE_PORT)

    @property
    def _combine_cycles(self) -> float:
        """The cycles to add one vector to a state. Indices double the instructions."""
        return 2.5 * rates.ALU * (1 if self.stage.indexing is None else 2)

    @property
    def _most_vectors(self) -> int:
        """Half the registers hold states. A long post-op is repeated for each vector."""
        if any(step.kind not in CHEAP for step in self.problem.operation.post_ops):
            return 4
        return self.machine.target.registers // (2 * self._state_vectors)

    @property
    def _lanes(self) -> int:
        return self.machine.target.lanes(self.stage.reducer.dtype)

    @property
    def _extents(self) -> list[int]:
        """The number of targets along each spatial axis."""
        pairs = zip(self.stage.axes, self.problem.space, strict=True)
        return [
            known(g.windows.outputs) if isinstance(g, Forward) else axis.size for g, axis in pairs
        ]

    @property
    def _rows(self) -> int:
        return self.problem.axes[IMAGE].size * math.prod(self._extents[:-1])
