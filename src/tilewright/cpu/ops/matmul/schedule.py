"""The choices behind one matrix product: its tile, what is copied, its blocks, and their cost.

How B is read depends on how many rows of A there are to share the cost:

| Rows      | B is read                 | A chunk of the depth | B's block lies in   |
|-----------|---------------------------|----------------------|---------------------|
| up to 12  | in place, along its rows  | a few rows of B      | none: it streams    |
| up to 128 | staged, and fetched ahead | short, for long runs | the second cache    |
| more      | staged                    | long                 | the third cache     |
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from math import prod
from typing import Literal

from tilewright.cpu.gemm.accuracy import LONGEST_SUM
from tilewright.cpu.gemm.epilogue import fits_in_tile
from tilewright.cpu.gemm.pairs.layout import LONGEST_CHUNK, in_rounds, witnesses_for
from tilewright.cpu.gemm.panels import SHORT_ROWS, Panels
from tilewright.cpu.gemm.sharing import share
from tilewright.cpu.machine import rates
from tilewright.cpu.ops.matmul.form import COLUMN, DEPTH, ROW, Form
from tilewright.kernels.grids import Grid, cut, even_step, round_up
from tilewright.language.values import ceil_div
from tilewright.lazy import lazy
from tilewright.runtime.arrays import CACHE_LINE
from tilewright.symbolic.traces import nominal

Reading = Literal["in place", "staged", "packed ahead"]

_STREAMED_ROWS = 12  # for no more rows of A, copying B takes longer than it saves
SOME_ROWS = 128  # for no more, the wait for B counts
# Pairs that must scale B first lose up to a quarter on a shared core, so they need a margin.
_UNPREPARED_PAIRS = 1.1
_STREAMS = 8  # rows of B read side by side, which is how many lines share a set of the first cache
_SHORT_CHUNK, _LONG_CHUNK = 64, 256  # steps; after 256, adding to partial sums costs under 2%
_BAND_SHARE, _BLOCK_SHARE = 0.2, 0.4  # of the second cache, for A's band and for a block of B
_WIDE_BLOCK = 2.0  # times the second cache, for a block of B that many bands pass
_DEEP_PANEL_SHARE = 0.35  # of the second cache; bands and blocks then take twice their room
_MANY_PANELS = 16  # for which a copy of A's band costs about 1%
_MOST_ROWS = 1024  # of a box; they bound its partial sums
_INNER_STEP = 1.25  # the time of a step whose every load is a whole unaligned vector
_UNROLL = 4


@dataclass(frozen=True)
class Schedule:
    """How one contraction is computed. Only `grid` depends on the number of threads."""

    panels: Panels
    left: Reading
    right: Reading
    looks_ahead: bool  # whether tiles prefetch B's next block
    fetches_result: bool  # whether tiles prefetch the places that they are stored to
    is_buffered: bool  # whether tiles reach the result through scratch
    unroll: int
    chunk: int  # the depth of one running sum
    band: int  # the rows of A that pass all panels of a block together
    grid: Grid  # [*batch, row, column]

    def __str__(self) -> str:
        cuts = f"chunks of {self.chunk}, bands of {self.band} rows, boxes of {self.grid.steps}"
        return f"left {self.left}, right {self.right}, tiles of {self.panels}, {cuts}"


@dataclass(frozen=True)
class Scheduler:
    """Makes the schedule of one form of a product, and estimates its cycles."""

    form: Form

    def __str__(self) -> str:
        return ", ".join(str(part) for part in (self.schedule, self.form.dot_product) if part)

    @lazy
    def schedule(self) -> Schedule:
        f, is_long = self.form, nominal(self.chunk) >= _UNROLL * _STREAMS * self.form.word
        is_unrolled = is_long and not f.is_paired  # whose plain sums are seldom used
        c, granules = f.contraction, (self.panels.rows, self.panels.width // f.column_lanes)
        is_far = self._nominal.form.spec(c.result).nbytes > f.machine.caches.l2
        # Processors follow a stream by its load instruction, so each row of B gets its own.
        is_streamed = self._is_chunked and self.chunk == _STREAMS
        return Schedule(
            panels=self.panels,
            left=self.left,
            right=self.right,
            looks_ahead=self._is_brief and self._is_chunked,
            fetches_result=is_long and is_far,
            is_buffered=self._is_buffered,
            unroll=_STREAMS if is_streamed else _UNROLL if is_unrolled else 1,
            chunk=self.chunk,
            band=self.band,
            grid=self._nominal._grid().stretched((*c.batch, c.rows, c.columns), granules),
        )

    @lazy
    def panels(self) -> Panels:
        f, c = self.form, self.form.contraction
        shape = f.machine.target, f.dtype, round_up(c.columns * f.column_lanes, f.lanes)
        # One packed form serves any number of rows.
        return (
            Panels.choose(*shape, f.is_paired) if f.is_packed else Panels.for_rows(*shape, c.rows)
        )

    @lazy
    def left(self) -> Reading:
        f, c = self.form, self.form.contraction
        along_depth = c.steps(c.left)[DEPTH]
        if f.is_inner:
            is_ready = along_depth == 1
        elif f.is_paired:
            is_ready = along_depth == 1 and c.left not in f.operation._converted
        elif f.dot_product:
            is_whole = along_depth == 1 and c.depth[-1] % f.word == 0
            is_ready = is_whole and f.spec(c.left).dtype == f.dot_product.element
        else:
            panels = nominal(c.columns) / self.panels.width
            is_scattered = self._is_chunked and c.rows > _STREAMED_ROWS and panels >= _MANY_PANELS
            is_slow = is_scattered or (self._is_left_strided and panels > 1)
            is_ready = c.left not in f.operation._converted and not is_slow
        return "in place" if is_ready else "staged"

    @lazy
    def right(self) -> Reading:
        f, c = self.form, self.form.contraction
        _, along_columns, along_depth = c.steps(c.right)
        if f.is_packed:
            return "packed ahead"
        if f.is_inner:
            return "in place" if along_depth == 1 else "staged"
        if along_columns != 1 and c.columns > 1:
            return "staged"
        most_rows = _STREAMED_ROWS * (2 if self._is_right_cached else 1)
        is_small = self._right_bytes <= f.machine.caches.l1 / 2
        is_ready = is_small and c.right not in f.operation._converted
        return "in place" if is_ready or c.rows <= most_rows else "staged"

    @lazy
    def chunk(self) -> int:
        f, c = self.form, self.form.contraction
        if f.operation.sums:
            return c.depth[-1]
        if f.is_paired:
            return even_step(c.depth[-1], LONGEST_CHUNK, f.lanes)
        is_by_rows = f.fast_axis(c.right, COLUMN, DEPTH) == COLUMN and not self.panels.is_single
        # For a tile of few rows, even the second cache is too slow to be read by panels.
        is_far = self.panels.is_exact and self._right_bytes > f.machine.caches.l1
        is_streamed = is_by_rows and (is_far or not self._is_right_cached)
        if f.is_inner:
            most = LONGEST_SUM
        elif is_streamed and self.right == "in place":
            most = _STREAMS
        elif is_streamed and self._is_brief:
            most = _SHORT_CHUNK
        elif self._is_deep:
            most = int(f.machine.caches.l2 * _DEEP_PANEL_SHARE / self._panel_pitch)
        else:
            most = _LONG_CHUNK * f.word
        most = max(most, ceil_div(prod(c.depth), LONGEST_SUM))
        most = min(most, LONGEST_SUM * f.column_lanes)
        return even_step(c.depth[-1], most, max(f.word, min(most, f.lanes)))

    @lazy
    def band(self) -> int:
        c, tile = self.form.contraction, self.panels.rows
        # A buffered band is kept too, and two of each large operand. All are as wide as the box.
        kept = max(self._is_buffered, 2 * len(self.form.large_operands))
        chunk, columns = nominal((self.chunk, c.columns))
        row = max(chunk, _LONG_CHUNK, kept * min(columns, _MOST_ROWS))
        room = self.form.machine.caches.l2 * _BAND_SHARE * (1 + self._is_deep)
        return even_step(c.rows, room / (row * self.form.dtype.itemsize), tile)

    @property
    def cycles(self) -> float:
        return self._nominal._cycles

    @lazy
    def _nominal(self) -> Scheduler:
        """The scheduler of the nominal sizes, which makes the estimates and cuts the tasks."""
        return self if (form := nominal(self.form)) is self.form else Scheduler(form)

    @lazy
    def _cycles(self) -> float:
        f, c, panels = self.form, self.form.contraction, self.panels
        width, depth = c.columns * f.column_lanes, prod(c.depth)
        if f.is_paired:
            cycles = self._unpaired.cycles / self.gain_of_pairs
            packing = prod(c.batch) * depth * width / f.lanes * rates.SCALING
            return cycles if f.is_prepared else (cycles + packing) * _UNPREPARED_PAIRS
        vectors, chunks = ceil_div(width, f.lanes), ceil_div(depth, self.chunk)
        tall, short = (1, 0) if panels.is_exact else divmod(c.rows + 1, panels.rows)
        step = tall * panels.rows * panels.cycles(width)
        step += short // SHORT_ROWS * SHORT_ROWS * panels.cycles(width, SHORT_ROWS)
        cycles = step * ceil_div(depth, f.word) * (_INNER_STEP if f.is_inner else 1)
        cycles += c.rows * vectors * chunks * rates.COPY
        if f.is_inner:
            cycles += c.rows * c.columns * rates.HORIZONTAL / 2
        if self._is_buffered:
            cycles += self._moving(c.result, ROW, COLUMN, ROW if f.is_inner else COLUMN)
        if self.left == "staged":
            cycles += 2 * self._moving(c.left, ROW, DEPTH, DEPTH)  # no tile hides the wait
        elif self._is_left_strided:  # each step of a tile waits for a line of its own
            cycles += ceil_div(c.rows, panels.rows) * depth * rates.STORE
        if self.right != "in place" and not f.is_prepared:
            cycles += self._moving(c.right, COLUMN, DEPTH, DEPTH if f.is_inner else COLUMN)
        size = sum(f.spec(name).nbytes for name in (c.left, c.right, c.result))
        return rates.overlapped(prod(c.batch) * cycles, rates.traffic(f.machine, size))

    @lazy
    def gain_of_pairs(self) -> float:
        """The time of a plain product over that of this paired one.

        It does not depend on the rows, so that a network packs its weights in only one way.
        """
        chunk, columns = nominal((self.chunk, self.form.contraction.columns))
        vectors = ceil_div(columns, self.form.lanes)
        scaling = rates.NEST + ceil_div(chunk, self.form.lanes) * rates.SCALED_ROW
        checks = vectors * (2 * witnesses_for(chunk) + 6) * rates.FMA
        paired = in_rounds(chunk) * self.panels.cycles(columns) + scaling + checks
        return chunk * self._unpaired.panels.cycles(columns) / paired

    @lazy
    def _unpaired(self) -> Scheduler:
        return Scheduler(replace(self.form, is_paired=False, is_prepared=True))

    @property
    def _right_bytes(self) -> int:
        """The size of one matrix of B, in the type of the sums."""
        c = self.form.contraction
        return nominal(c.depth[-1] * c.columns) * self.form.dtype.itemsize

    @property
    def _is_right_cached(self) -> bool:
        return self._right_bytes <= self.form.machine.caches.l2 / 2

    @property
    def _is_left_strided(self) -> bool:
        """Whether each step along the depth is in another cache line of A."""
        c = self.form.contraction
        return abs(c.steps(c.left)[DEPTH]) * self.form.spec(c.left).dtype.itemsize > CACHE_LINE

    @property
    def _is_brief(self) -> bool:
        """Whether B is staged for so few rows that the wait for it counts."""
        is_staged = self.right == "staged" and not self.form.is_inner
        return is_staged and self.form.contraction.rows <= SOME_ROWS

    @property
    def _panel_pitch(self) -> int:
        """The bytes of a panel for each step of the depth."""
        return self.panels.width * self.form.dtype.itemsize

    @property
    def _is_deep(self) -> bool:
        """Whether panels outgrow the first cache anyway, so that chunks can grow to the second."""
        f = self.form
        is_plain = not (f.is_inner or f.dot_product) and f.contraction.rows > SOME_ROWS
        return is_plain and _LONG_CHUNK * self._panel_pitch >= f.machine.caches.l1

    @property
    def _is_chunked(self) -> bool:
        return prod(self.form.contraction.depth) > self.chunk

    @property
    def _is_buffered(self) -> bool:
        f, c = self.form, self.form.contraction
        is_adjacent = c.columns == 1 or c.steps(c.result)[COLUMN] == 1
        return f.is_inner or not (is_adjacent and fits_in_tile(f.operation))

    def _moving(self, name: str, first: int, second: int, lies_along: int) -> float:
        """The cycles to copy a matrix to or from scratch that has its vectors along one axis."""
        f, c = self.form, self.form.contraction
        sizes, fast = (c.rows, c.columns, prod(c.depth)), f.fast_axis(name, first, second)
        vectors, lines = ceil_div(sizes[fast], f.lanes), sizes[first + second - fast]
        if lies_along == fast:
            return vectors * lines * rates.COPY
        return vectors * round_up(lines, f.lanes) * rates.TRANSPOSE

    def _grid(self) -> Grid:
        f, c, panels = self.form, self.form.contraction, self.panels
        panel_bytes = ceil_div(self.chunk, f.word) * self._panel_pitch
        sums_bytes = self.band * self._panel_pitch  # they share the cache
        is_wide = c.rows > SOME_ROWS and not f.is_inner
        block_bytes = f.machine.caches.l2 * (_WIDE_BLOCK if is_wide else _BLOCK_SHARE)
        block_bytes *= 1 + self._is_deep
        rows = prod(c.batch) * c.rows
        worthwhile = 2 * rates.LEAST_TASK * rows / self.cycles

        def cut_by(volume: float) -> Grid:
            granule = self.band if volume > 4 * self.band else panels.rows
            return cut((*c.batch, c.rows), volume, granule, (1,) * (len(c.batch) + 1))

        boxes, blocks = share(
            f.machine,
            panels,
            self.cycles,
            cut_by,
            (c.columns * f.column_lanes,),
            most_rows=max(min(rows, _MOST_ROWS), worthwhile),
            weight_rows=12 if self.right == "staged" else 8 if f.is_paired else 4,
            reading=0.5 if f.is_paired else 0.2 if self.left == "staged" else 0.05,
            most_panels=max(1, int(block_bytes / max(panel_bytes, sums_bytes))),
        )
        return boxes.times(Grid((c.columns,), (blocks.steps[0] // f.column_lanes,)))
