"""One sweep over the elements: its views, the rest of its schedule, and its steps."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from tilewright.cpu.machine.processor import Machine
from tilewright.cpu.ops.reduction import kernels
from tilewright.cpu.ops.reduction.blocks import Member
from tilewright.cpu.ops.reduction.cursor import Local
from tilewright.cpu.ops.reduction.kernels import Buffer, Partials, Pass, Passes
from tilewright.cpu.ops.reduction.loops import Band, Loops
from tilewright.cpu.ops.reduction.nest import Nest
from tilewright.cpu.threading.program import Program
from tilewright.kernels.grids import Grid, round_up
from tilewright.kernels.passes import Broadcast, Statistic
from tilewright.kernels.reducers import Reducer
from tilewright.kernels.views import View, find_in
from tilewright.language.arguments import Address, Fixed
from tilewright.language.memory import STREAMED_BYTES
from tilewright.language.module import F32, I64, DType
from tilewright.language.values import ceil_div
from tilewright.operations.specs import Shape, dense_strides

POSITIONS = "positions"  # the name of the strides that number the elements of each result

_SHORT_BLOCK = 48  # terms, whose sum in float32 is within 2e-6 even at worst
_LONG_BLOCK = 1024  # terms of any other type
_BAND_ROWS, _BAND_BYTES = 8, 4 << 10
# The prefetch distance of all streams together: what memory delivers during its latency, and more.
_AHEAD_BYTES = 12 << 10
_LARGEST_FETCH = 256 << 10  # bytes of a tile that is prefetched whole
_LARGEST_STASH = 2 << 20  # bytes, past which reading it back costs more than computing it again


class Sweep:
    """Passes over one nest: any number of statistics, and then perhaps a broadcast."""

    def __init__(
        self,
        nest: Nest,
        program: Program,
        bases: Mapping[str, Address],
        swept: Sequence[str],
        written: Sequence[str],
        machine: Machine,
        outgrows_caches: bool,
        cached: Collection[str],
    ) -> None:
        self.nest, self.schedule = nest, nest.schedule
        self.statistics: list[tuple[Statistic, Reducer]] = []  # each with its reducer for a block
        self.broadcast: Broadcast | None = None
        self._program, self._bases, self._machine = program, bases, machine
        self._kept, self._split = nest.grid.split(self.schedule.column + 1)
        self._itemsize = bases[swept[0]].dtype.itemsize
        # The arrays with a number of their own for each element. The others stay in the cache.
        moving = [axis for axis in nest.axes if axis.size > 1]
        self.large = [swept[0], *(n for n in swept[1:] if all(a.strides[n] for a in moving))]
        self._read = [name for name in self.large if name not in written]
        self._fetched = [name for name in self.large if name not in cached]
        self._streams = outgrows_caches and len(written) == 1 and self._can_stream(*written)

    def elements(self, name: str) -> View:
        return View(self._bases[name], self.nest.strides(name)).fixing(self.nest.along)

    def results(self, name: str) -> View:
        return self._per_result(self._bases[name], self.nest.strides(name))

    def scratch(self, dtype: DType) -> View:
        if self._split.boxes > 1:
            return self._packed(self._program.shared(dtype, math.prod(self._kept.sizes)))
        strides = [*[Fixed(0)] * self.schedule.column, 1]
        return Local(*self._per_result(self._program.local(dtype, self.schedule.tile), strides))

    def stash(self, dtype: DType) -> View | None:
        """A tile's elements, in the order of its loops."""
        schedule, column = self.schedule, self.schedule.column
        sizes = (*[1] * column, schedule.tile, *self._split.sizes)
        if self._split.boxes > 1 or math.prod(sizes) * dtype.itemsize > _LARGEST_STASH:
            return None
        order = [axis for axis in range(len(sizes)) if axis != column]
        order.insert(len(order) - bool(schedule.by_rows or schedule.interleaved_rows), column)
        base = self._program.local(dtype, math.prod(sizes))
        return Local(base, dense_strides(sizes, order)).fixing(self.nest.along)

    def sample(self, name: str, position: int) -> View:
        index, strides = np.unravel_index(position, self._split.sizes), self.nest.strides(name)
        offset = int(np.dot(index, strides[len(self._kept.sizes) :]))
        return self._per_result(self._bases[name] + offset, strides)

    def add_steps(self) -> None:
        """Add one step or, if tasks share results, two for each statistic and one for the rest."""
        program, grid, passes = self._program, self.nest.grid, self._passes()
        if self._split.boxes > 1:
            for statistic in passes.statistics:
                alone = passes._replace(statistics=(statistic,), broadcast=None)
                partials = self._partials(alone, self._split.boxes)
                program.step(kernels.split_results, grid, alone, partials, self._split)
                self.add_merge(alone, partials)
            passes = passes._replace(statistics=())
        if passes.statistics or passes.broadcast:
            program.step(kernels.whole_results, grid, passes)

    def as_member(self, tasks: Grid) -> Member:
        """The sweep as a part of a step over blocks."""
        passes, axes = self._passes(), self.nest.axes
        is_across = any(axis.is_reduced and axis.span.cuts for axis in axes)
        partials = self._partials(passes, tasks.boxes) if is_across else None
        return Member(passes, tuple(axis.span for axis in axes), partials)

    def add_merge(self, passes: Passes, partials: Partials) -> None:
        """Add the step that finishes the one statistic of these passes from its partial states."""
        statistic, loops = passes.statistics[0].formula, passes.loops._replace(streams=False)
        unsplit = self._kept.times(Grid(self._split.sizes, self._split.sizes))
        self._program.step(kernels.merge_partials, unsplit, loops, statistic, partials)

    @property
    def details(self) -> dict[str, object]:
        schedule, grid = self.schedule, self.nest.grid
        along = "reduced" if schedule.by_rows else "kept"
        return {
            "kept axes": self._kept.sizes,
            "reduced axes": self._split.sizes,
            "box": grid.steps,
            "tasks": f"{grid.boxes}, of which {self._split.boxes} share each result",
            "tile": f"{schedule.tile} results",
            "vectors": f"{schedule.lanes} lanes along a {along} axis",
            "past the caches": self._streams,
        }

    def _partials(self, passes: Passes, parts: int) -> Partials:
        pitch = round_up(math.prod(self._kept.sizes), 16)  # so that tasks share no cache line
        fields = []
        for _, dtype in passes.statistics[0].formula.reducer.identity:
            first = self._packed(self._program.shared(dtype, parts * pitch))
            fields.append(View(first.base, (*first.strides[:-1], pitch)))
        return Partials(tuple(fields), parts)

    def _per_result(self, base: Address, strides: Sequence[int]) -> View:
        column, unmoved = self.schedule.column, (Fixed(0),) * len(self._split.sizes)
        return View(base, (*strides[: column + 1], *unmoved)).fixing(column)

    def _packed(self, base: Address) -> View:
        sizes = self._kept.sizes
        return self._per_result(base, dense_strides(sizes, range(len(sizes))))

    def _buffer(self, slots: int) -> Buffer:
        pitch = round_up(slots, 8)
        return Buffer(self._program.local(I64, kernels.MOST_FIELDS * pitch), pitch)

    def _passes(self) -> Passes:
        schedule = self.schedule
        slots = schedule.wide_row + schedule.lanes
        is_narrow = any(b.identity[0] == (0, F32) for _, b in self.statistics)
        segment = schedule.lanes * (_SHORT_BLOCK if is_narrow else _LONG_BLOCK)
        replica_of = self._program.table(np.arange(slots) // schedule.tile)
        loops = Loops(schedule, replica_of, self._band(), segment, self._ahead(), self._streams)
        states = self._buffer(slots * (schedule.group if schedule.by_rows else 1))
        fetched = [tuple(map(self.elements, names)) for names in self._fetches()]
        pairs = zip(self.statistics, fetched, strict=False)
        statistics = (Pass(statistic, views, block) for (statistic, block), views in pairs)
        broadcast = Pass(self.broadcast, fetched[-1]) if self.broadcast else None
        return Passes(loops, tuple(statistics), broadcast, self._buffer(slots), states)

    def _fetches(self) -> list[list[str]]:
        """The arrays that each pass prefetches: those that it does not find in the cache."""
        wanted = [name for name in self._fetched if name in self._read or not self._streams]
        if self._fetches_next_tile:
            return [*[[]] * (len(self.statistics) - 1), wanted, []]
        fetches = []
        for formula in (*(statistic for statistic, _ in self.statistics), self.broadcast):
            used = [view.base for view in find_in(formula, View)]
            fetches.append([name for name in wanted if self._bases[name] in used])
            if self.nest.is_cached:
                wanted = [name for name in wanted if name not in fetches[-1]]
        return fetches

    @property
    def _fetches_next_tile(self) -> bool:
        """Whether the last of several statistics keeps memory busy during its arithmetic."""
        size = self.schedule.tile * math.prod(self._split.sizes) * self._itemsize
        is_small = self.nest.is_cached and size <= _LARGEST_FETCH
        return is_small and self.schedule.by_rows and len(self.statistics) > 1

    def _band(self) -> Band:
        """The rows that are reduced together. More make fewer blocks, but crowd the first cache."""
        schedule, row = self.schedule, self.nest.axes[-1]
        column = self.nest.axes[schedule.column]
        read = self._read
        itemsize = self._itemsize * max(len(read), 1)  # bytes of an element of each input
        least = _BAND_ROWS if len(read) == 1 else max(2, _BAND_ROWS // self._itemsize)
        if self.nest.is_cached or not self._fetched:
            least = _BAND_ROWS if self._fetched else _SHORT_BLOCK // 2
        rows = min(max(_BAND_BYTES // (schedule.wide_row * itemsize), least), _SHORT_BLOCK)
        is_dense = all(row.strides[name] == schedule.tile * column.strides[name] for name in read)
        is_small = rows * schedule.wide_row * itemsize <= self._machine.caches.l1 // 3
        if is_dense and is_small and not schedule.by_rows:
            return Band(rows, True, _AHEAD_BYTES // itemsize)
        return Band(rows, False, min(_AHEAD_BYTES // (rows * itemsize), schedule.wide_row))

    def _can_stream(self, name: str) -> bool:
        """Whether an array has the long aligned runs that writing past the caches needs."""
        piece = STREAMED_BYTES // self._bases[name].dtype.itemsize
        others = list(self.nest.axes)
        along = others.pop(self.nest.along)
        run = along.size
        if self.schedule.interleaved_rows:
            run *= others.pop(self.schedule.column).size
        counts = [run, *(axis.strides[name] for axis in others if axis.members)]
        is_aligned = all(count % piece == 0 for count in (*counts, self.schedule.lanes))
        return is_aligned and along.strides[name] == 1

    def _ahead(self) -> Shape:
        """The prefetch distance along each axis.

        Only one is not zero: that of the outermost loop that is long enough to gain, and whose
        rounds are short enough for what is fetched to stay in the first cache.
        """
        schedule, steps = self.schedule, self.nest.grid.steps
        column, row = schedule.column, len(steps) - 1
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
        if self._fetches_next_tile:
            chosen, distance = column, schedule.tile
        return tuple(distance if axis == chosen else 0 for axis in range(row + 1))
