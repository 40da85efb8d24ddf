"""Vectors along the rows, for small windows over planes or over pixels of a few channels.

Whole vectors are loaded just as they lie. Constant shuffles then line up the sources of each
target, which as a rule happens only once, after the window's rows have been combined.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import chain, product, zip_longest
from typing import NamedTuple, TypeAlias

from tilewright.cpu.ops.pooling.cursors import CHANNEL, SPACE, Cursor, Region, shift_along
from tilewright.cpu.ops.pooling.patterns import Pattern, Segment
from tilewright.cpu.ops.pooling.stage import Stage, planes, positions
from tilewright.kernels.reducers import Accumulator, ArgExtreme, Extreme, State, initial_state
from tilewright.language.kernel import Kernel
from tilewright.language.lanes import select_lanes
from tilewright.language.values import Int, Value, ceil_div, maximum, minimum

Pick: TypeAlias = tuple[int, int] | None  # a vector and a lane of it, or nothing
Results: TypeAlias = Iterator[tuple[Cursor, State]]


@dataclass(frozen=True)
class RowTile:
    """`width` pixels of `planes` planes. A pixel is `depth` channels, side by side."""

    planes: int
    width: int
    depth: int
    lanes: int
    pitch: int  # backward, the stride: how many targets lie between two sources
    by_tap: bool  # whether each target takes its sources one by one, in row-major order
    is_masked: bool = False  # whether it holds a whole row, which ends anywhere in the last vector
    pads_end: bool = False  # whether a masked tile's windows may have taps past that end

    def starts(self, pixels: int) -> list[int]:
        """The first element of each vector of a run of pixels. Unmasked, the last steps back."""
        elements = pixels * self.depth
        last = elements if self.is_masked else max(0, elements - self.lanes)
        return [min(start, last) for start in range(0, elements, self.lanes)]


class Rows(NamedTuple):
    tile: RowTile
    extent: Int  # the number of targets in a row
    segments: tuple[Segment, ...]
    source_extent: Int = 0  # for a masked tile, the number of sources in a row

    def __str__(self) -> str:
        return str(self.tile)

    @property
    def channels(self) -> int:
        return self.tile.planes * self.tile.depth

    @property
    def width(self) -> int:
        return self.tile.width

    def widened(self, region: Region) -> Region:
        """A region of whole tiles that holds the given one."""
        start = self._column(region.starts[-1] // self.width)
        stop = minimum(ceil_div(maximum(region.stops[-1], 0), self.width) * self.width, self.extent)
        return Region((*region.starts[:-1], start), (*region.stops[:-1], stop))

    def emit(self, k: Kernel, stage: Stage, targets: Region, sources: Region) -> None:
        low, high = (ceil_div(end[-1], self.width) for end in (targets.starts, targets.stops))
        outer = range(SPACE, len(targets.starts) - 1)
        with planes(k, targets, self.channels) as plane:
            for segment in self.segments:
                with (
                    k.loop(maximum(low, segment.first), minimum(high, segment.stop)) as number,
                    positions(k, targets, outer) as row,
                ):
                    self._tile(k, stage, segment, [*plane, *row], number, targets, sources)

    def _tile(
        self,
        k: Kernel,
        stage: Stage,
        segment: Segment,
        row: list[Value],
        number: Value,
        targets: Region,
        sources: Region,
    ) -> None:
        column, pattern = self._column(number), segment.pattern
        first = segment.first_source(stage.axes[-1], column)
        tile = self._cursors(k, targets, [*row, column], self.width, self.extent)
        runs = [
            self._cursors(k, sources, [*row, start], len(run), self.source_extent)
            for start, run in zip((first, segment.second_run), pattern.runs, strict=False)
        ]
        strip = [list(chain(*plane)) for plane in zip(*runs, strict=True)]
        gather = _Gather(k, stage, self.tile, pattern, row, tile, strip)
        for target, state in gather.by_tap() if self.tile.by_tap else gather.by_column():
            stage.finalize(target, state)

    def _column(self, number: Int) -> Int:
        """The first target of the tile with some number."""
        return 0 if self.tile.is_masked else minimum(number * self.width, self.extent - self.width)

    def _cursors(
        self, k: Kernel, region: Region, index: Sequence[Int], pixels: int, extent: Int
    ) -> list[list[Cursor]]:
        """The vectors of a run of pixels, plane by plane. A masked run ends at `extent`."""
        tile = self.tile
        along = len(index) - 1 if tile.depth == 1 else CHANNEL
        starts = tile.starts(pixels)
        count = min(tile.lanes, pixels * tile.depth)

        def cursor(plane: int, start: int) -> Cursor:
            columns = [(start + lane) // tile.depth for lane in range(tile.lanes)]
            shift = shift_along(along, start, len(index), plane)
            channels = [plane + (start + lane) % tile.depth for lane in range(tile.lanes)]
            whole = Cursor(k, region, index, shift, along, tile.lanes, columns, channels, count)
            if not tile.is_masked or start != starts[-1]:
                return whole
            length = extent * tile.depth
            return whole._replace(
                filled=minimum(length - start, tile.lanes),
                row_length=length if len(index) > SPACE + 1 else None,
            )

        return [[cursor(p, start) for start in starts] for p in range(tile.planes)]


@dataclass(frozen=True)
class _Gather:
    """One tile. Its targets and its strip of sources are lists of vectors for each plane."""

    k: Kernel
    stage: Stage
    tile: RowTile
    pattern: Pattern
    row: list[Value]
    targets: list[list[Cursor]]
    strips: list[list[Cursor]]

    def by_column(self) -> Results:
        """Reduce down each column of sources, then across the columns of each target."""
        stage, reads = self.stage, product(self.pattern.pairs, range(self.tile.depth))
        used = sorted({self._column(*pair, channel)[0] for pair, channel in reads})
        first_row = stage.first_source(self.row)
        totals = [
            [Accumulator(stage.start(_in_row(strip[v], first_row))) for _, v in used]
            for strip in self.strips
        ]
        with stage.sources(self.k, self.row) as row:
            for p, strip in enumerate(self.strips):
                for v, cursor in enumerate(strip):
                    item = stage.read(source := _in_row(cursor, row))
                    for (layer, home), total in zip(used, totals[p], strict=True):
                        if home == v:
                            total.update(stage.add, item, source, self._fed(p, layer, v))

        def pick(target: int, source: int, channel: int) -> Pick:
            column, lane = self._column(target, source, channel)
            return used.index(column), lane

        filler = initial_state(self.k, stage.reducer, self.tile.lanes)
        fills = self.tile.pads_end and isinstance(stage.reducer, Extreme | ArgExtreme)  # 0 may win
        for p, tile in enumerate(self.targets):
            columns = [
                self.strips[p][v].masked(total.state, filler) if fills else total.state
                for (_, v), total in zip(used, totals[p], strict=True)
            ]
            for v, target in enumerate(tile):
                terms = [_shuffled(columns, filler, picks) for picks in self._picks(v, pick)]
                yield target, reduce(stage.reducer.merge, terms or [filler])

    def by_tap(self) -> Results:
        stage = self.stage
        totals = [[Accumulator(stage.start(t)) for t in tile] for tile in self.targets]
        with stage.sources(self.k, self.row) as row:
            for p, strip in enumerate(self.strips if self.pattern.pairs else []):
                items = [stage.read(_in_row(cursor, row)) for cursor in strip]
                zeros = [self.k.constant(0, value.dtype, value.lanes) for value in items[0]]
                for v, target in enumerate(self.targets[p]):
                    for picks in self._picks(v, lambda _, *place: self._locate(*place)):
                        item = _shuffled(items, zeros, picks)
                        totals[p][v].update(stage.add, item, strip[0], target)
        for tile, row_totals in zip(self.targets, totals, strict=True):
            yield from zip(tile, (total.state for total in row_totals), strict=True)

    def _fed(self, plane: int, layer: int, vector: int) -> Cursor:
        """The targets that one vector of sources feeds in a layer."""
        source, (run, _) = self.strips[plane][vector], self._vectors[vector]
        columns = [self.tile.pitch * (run.start + column) + layer for column in source.columns]
        return self.targets[plane][0]._replace(columns=columns, channels=source.channels)

    @cached_property
    def _vectors(self) -> list[tuple[range, int]]:
        """For each vector of a strip: its run of sources, and its first element in that run."""
        return [(run, start) for run in self.pattern.runs for start in self.tile.starts(len(run))]

    def _locate(self, source: int, channel: int) -> tuple[int, int]:
        """The first vector of a strip that holds a channel of a source, and the lane."""
        return next(
            (v, lane)
            for v, (run, start) in enumerate(self._vectors)
            if source in run
            and (lane := (source - run.start) * self.tile.depth + channel - start) < self.tile.lanes
        )

    def _column(self, target: int, source: int, channel: int) -> tuple[tuple[int, int], int]:
        """The state that a target takes of a source, as a layer and a vector, and the lane.

        A column of windows has a max's gradient for each of its taps, and so a layer for each.
        """
        layer = 0 if self.stage.argmax is None else target - self.tile.pitch * source
        vector, lane = self._locate(source, channel)
        return (layer, vector), lane

    def _picks(self, vector: int, pick: Callable[[int, int, int], Pick]) -> list[Sequence[Pick]]:
        """What each term of one vector of targets takes. Lanes past the tile repeat its last."""
        tile = self.tile
        first, last = tile.starts(tile.width)[vector], tile.width * tile.depth - 1
        lanes = [divmod(min(first + lane, last), tile.depth) for lane in range(tile.lanes)]
        by_lane = [
            [None if s is None else pick(t, s, channel) for s in self.pattern.sources[t]]
            for t, channel in lanes
        ]
        return [picks for picks in zip_longest(*by_lane) if any(picks)]


def _in_row(cursor: Cursor, row: Sequence[Int]) -> Cursor:
    return cursor._replace(position=[*row, cursor.position[-1]])


def _shuffled(items: Sequence[State], filler: State, picks: Sequence[Pick]) -> State:
    """Elements from a run of items. A lane that picks none gets the filler's."""
    filled = [pick or (len(items), lane) for lane, pick in enumerate(picks)]
    return [select_lanes(vectors, filled) for vectors in zip(*items, filler, strict=True)]
