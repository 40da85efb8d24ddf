"""Which tiles along the rows can serve a stage, and about how many cycles each would take.

A tile is compiled in, so there are few to choose from, whatever the size of the image: one for each
number of vectors in a short row, and `_WIDTH_SHARES` for all long rows.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import product

from tilewright.cpu.machine import rates
from tilewright.cpu.ops.pooling.cursors import CHANNEL
from tilewright.cpu.ops.pooling.gathers import Adjoint, Forward, Gather, count_terms
from tilewright.cpu.ops.pooling.patterns import cut_row, exact_row, whole_row
from tilewright.cpu.ops.pooling.problem import INDEXING, is_whole
from tilewright.cpu.ops.pooling.rows import Rows, RowTile
from tilewright.cpu.ops.pooling.tiles import ONE_PORT, Options, Tiler
from tilewright.kernels.grids import round_up
from tilewright.language.arguments import known
from tilewright.language.values import ceil_div

_MOST_SHUFFLES = 160  # in one tile, which bounds the time to compile it
_MOST_VECTORS = 9  # that a tile reads or writes
_MOST_FITTED_TAPS = 8  # of a window whose width follows from the image's, and is compiled in
_DEEPEST_MARGIN = 32  # each of its copies is one more term for a target of the gradient
_MOST_CACHED_ROWS = 32  # a window of more reads most of them from the second cache
_SPARE_REGISTERS = 3
# Of the widest tile that fits the registers. One of these covers any row with little overlap.
_WIDTH_SHARES = (1, 7 / 8, 3 / 4, 5 / 8)


class RowTiler(Tiler):
    def rows(self) -> Options:
        """Only the cheapest tile that fits the row, since its patterns take a while to list."""
        last, extent = self._last, self._extents[-1]
        if not self._has_rows:
            return
        tiles = list(filter(self._fits, self._masked_tiles())) or list(self._stepping_tiles())
        for tile in sorted(tiles, key=self._cycles):
            if tile.is_masked:
                first, stop = map(known, last.reach(0, extent))
                if last.windows.margins:
                    row = exact_row(last, extent, tile.width)
                    stop = first + row.pattern.source_width
                else:
                    row = whole_row(last, tile.width, first, self._capacity(stop - first))
                yield self._cycles(tile), Rows(tile, extent, (row,), stop - first)
                return
            if segments := cut_row(last, extent, tile.width):
                yield self._cycles(tile), Rows(tile, extent, segments)
                return

    def rows_or_runs(self) -> Options:
        """Runs, unless each target along the last axis has just the source in its own place."""
        windows = self._last.windows
        keeps_columns = windows.taps == windows.stride == 1 and windows.margins is None
        return self.rows() if keeps_columns and isinstance(self._last, Forward) else self.runs()

    @cached_property
    def _last(self) -> Gather:
        """The gather along the row."""
        last = self.stage.axes[-1]
        if not self._broadcasts:
            return last
        width = self._capacity(self._extents[-1])  # a longer window does the same
        return last._replace(windows=last.windows._replace(taps=width, stride=width))

    @property
    def _broadcasts(self) -> bool:
        """Whether all the targets of a row take one and the same source."""
        is_sum = isinstance(self.stage.axes[-1], Adjoint) and self.stage.argmax is None
        return is_sum and is_whole(self.problem.axes[-1])

    @property
    def _depth(self) -> int:
        """The number of channels that lie side by side in a vector."""
        return self.problem.channels if self.problem.channels_inside else 1

    @property
    def _has_rows(self) -> bool:
        """Whether the windows are small and evenly spaced, and the rows are runs of pixels."""
        windows, depth = self._last.windows, self._depth
        is_fitted = self.problem.has_fitted_windows and not self._broadcasts
        if windows.is_adaptive or (is_fitted and known(windows.taps) > _MOST_FITTED_TAPS):
            return False
        arrays = (strides for name, strides in self.problem.strides.items() if name != INDEXING)
        is_packed = depth < self._lanes and all(s[-1] == depth * s[CHANNEL] for s in arrays)
        elements = max(known(windows.span), known(windows.stride)) * depth
        is_small = elements <= _MOST_VECTORS * self._lanes
        if windows.margins:
            deepest = min(_DEEPEST_MARGIN, known(windows.size))
            is_small = is_small and max(map(known, windows.overhangs)) <= deepest
        return is_small and (depth == 1 or is_packed)

    def _masked_tiles(self) -> Iterator[RowTile]:
        """Tiles that hold a whole row, of several planes."""
        last, extent, windows = self._last, self._extents[-1], self._last.windows
        width, end = self._capacity(extent), known(windows.bounds(windows.outputs - 1)[1])
        pads_end = False
        if windows.margins:
            first, stop = map(known, last.reach(0, extent))
            if stop - first > last.longest_reach(extent):
                return  # a few windows wrap around a long row
        elif isinstance(last, Adjoint):
            if known(windows.size) < min(extent, end):
                return  # a window reaches into the cropped end of the row, which it does not read
        elif end > known(windows.size) or (self.problem.axes[-1].after > 0 and windows.taps != 1):
            pads_end = True
        else:  # windows that pass the last vector of sources would only add shuffles
            first, stop = map(known, last.reach(0, extent))
            width = min(width, known(windows.covering(first + self._capacity(stop - first))[0]))
        available = self._tile_sizes(self.problem.channels // self._depth)
        for planes, tile in product(available, self._tiles_of(width)):
            if planes % 3 or self.stage.argmax is None:  # to divide those that find the argmax
                yield replace(tile, planes=planes, is_masked=True, pads_end=pads_end)

    def _stepping_tiles(self) -> Iterator[RowTile]:
        """Tiles for long rows. Their widths just fill some vectors, of targets or of sources."""
        sources, targets = map(known, self._last.period)
        halo = self._last.most_sources(targets) - sources
        pixels = [vectors * self._lanes // self._depth for vectors in range(1, _MOST_VECTORS + 1)]
        periods = {n for each in pixels for n in (each // targets, (each - halo) // sources)}
        tiles = [tile for n in sorted(periods) if n > 0 for tile in self._tiles_of(n * targets)]
        tiles = list(filter(self._fits, tiles))
        for share in _WIDTH_SHARES:
            if narrow := [tile for tile in tiles if tile.width <= tiles[-1].width * share]:
                best = min(narrow, key=lambda tile: self._tile_cycles(tile) / tile.width)
                if best.width <= self._extents[-1]:
                    yield best

    def _tiles_of(self, width: int) -> list[RowTile]:
        """A tile of one plane for each order that it may take its sources in."""
        orders = [False] if self.stage.argmax is None else [False, True]
        shape = 1, width, self._depth, self._lanes, known(self._last.period[1])
        return [
            RowTile(*shape, by_tap) for by_tap in ([True] if self.problem.is_strict else orders)
        ]

    def _capacity(self, pixels: int) -> int:
        """The number of pixels that fit in the vectors that so many pixels take."""
        return round_up(max(0, pixels) * self._depth, self._lanes) // self._depth

    def _fits(self, tile: RowTile) -> bool:
        return self._tile_cycles(tile) < math.inf

    def _cycles(self, tile: RowTile) -> float:
        """The cycles for the whole stage."""
        rows = self._rows * ceil_div(self.problem.channels, tile.planes * tile.depth)
        return rows * ceil_div(self._extents[-1], tile.width) * self._tile_cycles(tile)

    def _tile_cycles(self, tile: RowTile) -> float:
        """The cycles for one tile, or infinity if it is too large to hold or to compile."""
        reads_argmax, last = self.stage.argmax is not None, self._last
        taps, (sources, targets) = known(last.windows.taps), map(known, last.period)
        reads = tile.planes * len(tile.starts(last.most_sources(tile.width)))
        writes = tile.planes * len(tile.starts(tile.width))
        layers = taps if reads_argmax and not tile.by_tap else 1
        states = writes if tile.by_tap else reads * layers
        terms = writes * ceil_div(taps, targets)
        # A term draws on this many vectors, and takes a shuffle for each but the first.
        shuffles = terms * max(1, max(sources, min(layers, targets)) - 1) * self._state_vectors
        indices = states // tile.planes if reads_argmax else 0  # to compare with
        held = states * self._state_vectors + indices + _SPARE_REGISTERS
        is_too_wide = max(reads, writes) > _MOST_VECTORS or writes > self._most_vectors
        if is_too_wide or held > self.machine.target.registers or shuffles > _MOST_SHUFFLES:
            return math.inf
        rows = count_terms(self.stage.axes[:-1])
        tap = max(self._tap_cycles(tile.lanes), rates.COPY * (rows > _MOST_CACHED_ROWS))
        down = rows * (rates.LOOP + reads * layers * tap)
        across = shuffles * ONE_PORT + terms * self._combine_cycles
        if tile.by_tap:
            across = rows * (across + shuffles * ONE_PORT * reads_argmax)
        return 3 * rates.LOOP + down + across + writes * ONE_PORT
