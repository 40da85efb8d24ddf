"""Vectors along the rows, for small windows over planes or over pixels of a few channels.

Whole vectors are loaded just as they lie. Constant shuffles then line up the sources of each
target, which for a sum or a maximum happens only once, after the window's rows have been combined.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

from tilewright.cpu.pooling.axes import Covers, Gather
from tilewright.cpu.pooling.reducers import Separable, State, blank
from tilewright.cpu.pooling.sites import CHANNEL, SPACE, Box, Site, shift_along
from tilewright.cpu.pooling.stage import Accumulator, Stage, planes, positions
from tilewright.language.kernel import Kernel
from tilewright.language.module import BOOL, I32
from tilewright.language.values import Int, Value, ceil_div, maximum, minimum

Picks = list[int | None]  # for each lane, an element of the tile's sources, or none


@dataclass(frozen=True)
class Rows:
    """A tile is `width` pixels of `planes` planes. A pixel is `depth` channels, side by side."""

    planes: int
    width: int
    depth: int
    lanes: int
    taps: int
    stride: int
    dilation: int
    # Backward only: how far into a stride a tile starts. Tiles are whole strides wide.
    phase: int | None = None

    @property
    def channels(self) -> int:
        return self.planes * self.depth

    @property
    def source_width(self) -> int:
        span = (self.taps - 1) * self.dilation + 1
        if self.phase is None:
            return (self.width - 1) * self.stride + span
        return (self.phase + self.width - 1) // self.stride + self._windows_behind + 1

    @property
    def terms(self) -> int:
        """The most sources that a target has in one row."""
        return max(len(self._sources_of(pixel)) for pixel in range(min(self.width, self.stride)))

    def vectors(self, pixels: int) -> int:
        return ceil_div(pixels * self.depth, self.lanes)

    def emit(self, k: Kernel, stage: Stage, targets: Box, sources: Box) -> None:
        with (
            planes(k, targets, self.channels) as plane,
            k.loop(targets.starts[-1], targets.stops[-1], self.width) as column,
        ):
            first = self._first_source(stage.axes[-1], column)
            for is_masked in self._cases(k, targets, column, sources, first):
                writes = self._masks(k, targets, column, self.width, is_masked)
                reads = self._masks(k, sources, first, self.source_width, is_masked)
                with positions(k, targets, range(SPACE, len(targets.starts) - 1)) as row:
                    tile = self._sites(k, targets, [*plane, *row, column], writes)
                    strip = self._sites(k, sources, [*plane, *row, first], reads)
                    gather = (
                        self._by_column if isinstance(stage.reducer, Separable) else self._by_tap
                    )
                    for target, state in gather(k, stage, [*plane, *row], tile, strip):
                        stage.writer.write(target, state)

    def _by_column(
        self,
        k: Kernel,
        stage: Stage,
        row: list[Value],
        tile: list[list[Site]],
        strip: list[list[Site]],
    ) -> Iterator[tuple[Site, State]]:
        reducer = stage.reducer
        assert isinstance(reducer, Separable)
        totals = [[Accumulator(k, reducer.start(site)) for site in sites] for sites in strip]
        with stage.sources(k, row) as source_row:
            for p, v in product(range(self.planes), range(len(strip[0]))):
                source = _in_row(strip[p][v], source_row)
                totals[p][v].update(reducer.add, reducer.read(source), source, source)
        for p in range(self.planes):
            pairs = zip(totals[p], strip[p], strict=True)
            columns = [blank(reducer, total.state, site.mask) for total, site in pairs]
            for v, target in enumerate(tile[p]):
                state, *others = (_shuffled(columns, picks) for picks in self._picks(v))
                for other in others:
                    state = reducer.merge(state, other)
                yield target, state

    def _by_tap(
        self,
        k: Kernel,
        stage: Stage,
        row: list[Value],
        tile: list[list[Site]],
        strip: list[list[Site]],
    ) -> Iterator[tuple[Site, State]]:
        reducer = stage.reducer
        totals = [[Accumulator(k, reducer.start(site)) for site in sites] for sites in tile]
        with stage.sources(k, row) as source_row:
            for p in range(self.planes):
                sites = [_in_row(site, source_row) for site in strip[p]]
                items = [blank(reducer, reducer.read(site), site.mask) for site in sites]
                for v, target in enumerate(tile[p]):
                    for picks in self._picks(v):
                        source = sites[0]._replace(columns=[(i or 0) // self.depth for i in picks])
                        totals[p][v].update(reducer.add, _shuffled(items, picks), source, target)
        for p, v in product(range(self.planes), range(len(tile[0]))):
            yield tile[p][v], totals[p][v].state

    @property
    def _windows_behind(self) -> int:
        """How many windows start in earlier strides, and reach into a backward tile."""
        return ((self.taps - 1) * self.dilation - (self.phase or 0)) // self.stride

    def _first_source(self, axis: Gather, column: Value) -> Int:
        if not isinstance(axis, Covers):
            return axis.bounds(column)[0]
        # The division is exact, but its operands must not be negative.
        lead, stride = axis.windows.before - (self.phase or 0), self.stride
        strides = maximum(lead, 0) // stride - maximum(-lead, 0) // stride
        return column // stride + strides - self._windows_behind

    def _sources_of(self, pixel: int) -> list[int]:
        offsets = range(0, self.taps * self.dilation, self.dilation)
        if self.phase is None:
            return [pixel * self.stride + offset for offset in offsets]
        starts = (self.phase + pixel - offset for offset in reversed(offsets))
        return [s // self.stride + self._windows_behind for s in starts if s % self.stride == 0]

    def _picks(self, vector: int) -> list[Picks]:
        """What each term of one target vector takes. Lanes past the tile repeat its last."""
        terms: list[Picks] = [[None] * self.lanes for _ in range(max(1, self.terms))]
        for lane in range(self.lanes):
            element = min(vector * self.lanes + lane, self.width * self.depth - 1)
            pixel, channel = divmod(element, self.depth)
            for picks, source in zip(terms, self._sources_of(pixel), strict=False):
                picks[lane] = source * self.depth + channel
        return terms

    def _cases(
        self, k: Kernel, targets: Box, column: Value, sources: Box, first: Int
    ) -> Iterator[bool]:
        """Where masks cost time, a tile that needs none gets code of its own."""
        if k.target.free_masks:
            return iter([True])
        overhangs = (first < sources.starts[-1]) | (first + self.source_width > sources.stops[-1])
        return k.cases((column + self.width > targets.stops[-1]) | overhangs)

    def _masks(
        self, k: Kernel, box: Box, first: Int, pixels: int, is_masked: bool
    ) -> list[Value | None]:
        """For each vector of a run of pixels, the lanes that lie in both the run and the box."""
        starts = range(0, pixels * self.depth, self.lanes)
        if not is_masked:
            exists = [
                start < pixels * self.depth for start in range(starts[-1], starts[-1] + self.lanes)
            ]
            return [*[None] * (len(starts) - 1), None if all(exists) else k.vector(exists, BOOL)]
        elements = [k.vector(range(start, start + self.lanes), I32) for start in starts]
        low, high = (
            (minimum(maximum(k.integer(end - first), 0), pixels) * self.depth).cast(I32)
            for end in (box.starts[-1], box.stops[-1])
        )
        return [(lanes >= low) & (lanes < high) for lanes in elements]

    def _sites(
        self, k: Kernel, box: Box, index: Sequence[Int], masks: Sequence[Value | None]
    ) -> list[list[Site]]:
        along = len(index) - 1 if self.depth == 1 else CHANNEL

        def site(plane: int, vector: int) -> Site:
            first = vector * self.lanes
            columns = [(first + lane) // self.depth for lane in range(self.lanes)]
            shift = shift_along(along, first, len(index), plane)
            return Site(k, box, index, shift, along, self.lanes, columns, masks[vector])

        return [[site(p, v) for v in range(len(masks))] for p in range(self.planes)]


def _in_row(site: Site, row: Sequence[Value]) -> Site:
    return site._replace(position=[*row, site.position[-1]])


def _shuffled(items: Sequence[State], picks: Picks) -> State:
    """Elements from a run of items. A lane that picks none gets zero."""
    return [_select_lanes(vectors, picks) for vectors in zip(*items, strict=True)]


def _select_lanes(vectors: Sequence[Value], picks: Picks) -> Value:
    lanes = len(picks)
    homes = [None if pick is None else pick // lanes for pick in picks]
    first, *others = sorted({home for home in homes if home is not None}) or [0]
    result, kept = vectors[first], [(pick or 0) % lanes for pick in picks]
    for other in others:
        taken = [i + lanes * (home == other) for i, home in zip(kept, homes, strict=True)]
        # A lane that a later vector will fill keeps its pick until then.
        result = result.shuffle(taken, vectors[other])
        kept = [i if (homes[i] or 0) <= other else kept[i] for i in range(lanes)]
    if not others or None in homes:
        return result.shuffle([lanes if homes[i] is None else kept[i] for i in range(lanes)])
    return result
