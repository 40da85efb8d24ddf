"""How a sweep keeps memory busy: what it prefetches when, and what it writes past the caches."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

from tilewright.cpu.machine.processor import Caches
from tilewright.cpu.ops.reduction.loops import SHORT_BLOCK, Band
from tilewright.cpu.ops.reduction.nest import Nest
from tilewright.language.memory import STREAMED_BYTES
from tilewright.language.values import ceil_div
from tilewright.operations.specs import Shape

_BAND_ROWS, _BAND_BYTES = 8, 4 << 10
_NEAR_BYTES = 16 << 20  # of arrays that a cache serves, which minds many rows less than memory does
# The prefetch distance of all streams together: what memory delivers during its latency, and more.
_AHEAD_BYTES = 12 << 10
# The largest tiles that are prefetched whole: during one statistic, and during the last of several.
_FETCHED_TILE_BYTES = 16 << 10, 256 << 10


class Traffic:
    """The memory schedule of one sweep.

    Args:
        itemsizes: The bytes of an element of each swept array, the leading one first.
        written: The swept array that is a result of the operation, if there is one.
        cached: The arrays that an earlier sweep has left in the cache.
        outgrows_caches: Whether the operation's results are better written past the caches.
    """

    def __init__(
        self,
        nest: Nest,
        itemsizes: Mapping[str, int],
        written: str | None,
        cached: Collection[str],
        caches: Caches,
        outgrows_caches: bool,
    ) -> None:
        self._nest, self._schedule, self._caches = nest, nest.schedule, caches
        self.written, (leader, *others) = written, itemsizes
        # The arrays with a number of their own for each element. The others stay in the cache.
        moving = [axis for axis in nest.axes if axis.size > 1]
        self.large = [leader, *(name for name in others if all(a.strides[name] for a in moving))]
        self._fetched = [name for name in self.large if name not in cached]
        self._itemsize = itemsizes[leader]
        self._size = math.prod(nest.grid.sizes) * sum(itemsizes[name] for name in self.large)
        self._is_in_memory = outgrows_caches and self._size > caches.l3
        self.streams = bool(outgrows_caches and written and self._is_aligned(written, itemsizes))

    def stages(self, statistics: int) -> bool:
        """Whether a tile's results go through scratch, so that rows of any length can stream.

        That is a pass more, which a sweep with several statistics has no time for.
        """
        nest, written = self._nest, self.written
        if self.streams or not (written and self._is_in_memory and self._has_small_tiles(False)):
            return False
        row, column = nest.axes[-1], nest.axes[self._schedule.column]
        is_one_run = (row.strides[written], column.strides[written]) == (1, nest.depth)
        return is_one_run and row.size == nest.depth and statistics == 1

    def fetches(self, uses: Sequence[Collection[str]]) -> list[list[str]]:
        """The arrays that each pass prefetches, given those that it uses. The broadcast is last."""
        statistics = len(uses) - 1
        is_streamed = self.streams or self.stages(statistics)
        wanted = [name for name in self._fetched if not (is_streamed and name == self.written)]
        if self._fetches_next_tile(statistics):
            # The last statistic has the most arithmetic. Asking again keeps memory busy after it.
            return [*[[]] * (statistics - 1), wanted, wanted if self._is_in_memory else []]
        fetches = []
        for used in uses:
            fetches.append([name for name in wanted if name in used])
            if self._nest.is_cached:
                wanted = [name for name in wanted if name not in used]
        return fetches

    @property
    def band(self) -> Band:
        """The rows that are reduced together. More make fewer blocks, but crowd the first cache."""
        schedule, row = self._schedule, self._nest.axes[-1]
        column = self._nest.axes[schedule.column]
        read = [name for name in self.large if name != self.written]
        itemsize = self._itemsize * max(len(read), 1)  # bytes of an element of each input
        if not self._fetched:
            least = SHORT_BLOCK // 2
        elif len(read) == 1 or self._nest.is_cached or self._size <= _NEAR_BYTES:
            least = _BAND_ROWS
        else:
            least = max(2, _BAND_ROWS // self._itemsize)
        rows = min(max(_BAND_BYTES // (schedule.wide_row * itemsize), least), SHORT_BLOCK)
        is_dense = all(row.strides[name] == schedule.tile * column.strides[name] for name in read)
        is_small = rows * schedule.wide_row * itemsize <= self._caches.l1 // 3
        if is_dense and is_small and not schedule.by_rows:
            return Band(rows, True, _AHEAD_BYTES // itemsize)
        return Band(rows, False, min(_AHEAD_BYTES // (rows * itemsize), schedule.wide_row))

    def ahead(self, statistics: int) -> Shape:
        """The prefetch distance along each axis.

        Only one is not zero: that of the outermost loop that is long enough to gain, and whose
        rounds are short enough for what is fetched to stay in the first cache.
        """
        schedule, steps = self._schedule, self._nest.grid.steps
        column, row = schedule.column, len(steps) - 1
        if self._fetches_next_tile(statistics):
            return tuple(schedule.tile if axis == column else 0 for axis in range(row + 1))
        # From the inside, as `ResultTile` nests them: each loop's axis, its extent and its step.
        loops = [(row, steps[row], 1), (column, schedule.tile, 1)]
        if not (schedule.by_rows or schedule.interleaved_rows):
            loops = [(row, schedule.replicas, 1), loops[1], (row, steps[row], schedule.replicas)]
        loops += [(axis, steps[axis], 1) for axis in range(row - 1, column, -1)]
        loops += [(column, steps[column], schedule.tile)]
        loops += [(axis, steps[axis], 1) for axis in range(column - 1, -1, -1)]

        ahead = _AHEAD_BYTES // len(self.large)
        chosen, distance, round_bytes = row, 0, self._itemsize
        for axis, extent, step in loops:
            if extent >= 4 * step and round_bytes <= 2 * _AHEAD_BYTES:
                chosen, distance = axis, step * ceil_div(ahead, round_bytes)
            round_bytes *= ceil_div(extent, step)
        return tuple(distance if axis == chosen else 0 for axis in range(row + 1))

    def _fetches_next_tile(self, statistics: int) -> bool:
        return (self._is_in_memory or statistics > 1) and self._has_small_tiles(statistics > 1)

    def _has_small_tiles(self, has_several: bool) -> bool:
        """Whether a tile has whole rows, and few enough to be prefetched during the one before."""
        size = self._schedule.tile * self._nest.depth * self._itemsize
        is_small = size <= _FETCHED_TILE_BYTES[has_several]
        return self._nest.is_cached and self._schedule.by_rows and is_small

    def _is_aligned(self, name: str, itemsizes: Mapping[str, int]) -> bool:
        """Whether an array has the long aligned runs that writing past the caches needs."""
        others = list(self._nest.axes)
        along = others.pop(self._nest.along)
        run = along.size
        if self._schedule.interleaved_rows:
            run *= others.pop(self._schedule.column).size
        counts = [run, self._schedule.lanes, *(a.strides[name] for a in others if a.members)]
        piece = STREAMED_BYTES // itemsizes[name]
        return along.strides[name] == 1 and all(count % piece == 0 for count in counts)
