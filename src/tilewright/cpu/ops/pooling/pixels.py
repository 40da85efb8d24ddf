"""Vectors across channels, a pixel or a few at a time. This serves any window and any strides."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, product
from operator import add

from tilewright.cpu.ops.pooling.cursors import CHANNEL, IMAGE, SPACE, Cursor, Region, shift_along
from tilewright.cpu.ops.pooling.gathers import Forward, Gather
from tilewright.cpu.ops.pooling.stage import Stage, channel_tiles, planes, positions
from tilewright.kernels.reducers import Accumulator
from tilewright.language.kernel import Kernel
from tilewright.language.values import Int, Value, maximum, minimum, select


@dataclass(frozen=True)
class Strip:
    """Neighbouring pixels under windows at stride 1, which share the loads of their sources."""

    width: int
    offsets: tuple[int, ...]  # from a pixel to each of its sources along the row

    def columns(self, axis: Gather, start: Int, stop: Int) -> tuple[Int, Int]:
        """The columns from which a strip lies among some targets, and has all its sources."""
        windows, reach = axis.windows, self.offsets[-1]
        if isinstance(axis, Forward):
            end = windows.size - reach
        elif windows.margins is None:
            end = minimum(windows.outputs - reach, windows.size)
        else:  # a target with copies has more sources
            first, last = windows.margins.uncopied
            start, end = maximum(start, first), minimum(windows.outputs - reach, last)
        return minimum(maximum(start, -self.offsets[0]), stop), minimum(end, stop) + 1 - self.width

    @property
    def readers(self) -> dict[int, list[int]]:
        """The pixels that read each source, all counted from the first pixel."""
        sources = sorted({i + offset for i in range(self.width) for offset in self.offsets})
        return {s: [i for i in range(self.width) if s - i in self.offsets] for s in sources}


@dataclass(frozen=True)
class Pixels:
    """A tile of `vectors` x `lanes` channels shares the loops over a window."""

    vectors: int
    lanes: int
    channels_inside: bool  # whether memory has the channels inside the spatial axes
    # Whether the rows of the next windows are prefetched end to end, rather than side by side.
    # Memory serves one stream faster than several.
    joins_rows: bool = False
    strip: Strip | None = None

    @property
    def channels(self) -> int:
        return self.vectors * self.lanes

    @property
    def width(self) -> int:
        return 1

    def emit(self, k: Kernel, stage: Stage, targets: Region, sources: Region) -> None:
        space = range(SPACE, len(targets.starts))
        if self.channels_inside:
            with (
                k.loop(targets.starts[IMAGE], targets.stops[IMAGE]) as image,
                positions(k, targets, space[:-1]) as row,
            ):
                for column, strip in self._along_row(k, stage, targets):
                    with channel_tiles(k, targets, self.channels) as channel:
                        index = [image, channel, *row, column]
                        self._tile(k, stage, index, targets, sources, strip)
        else:
            with planes(k, targets, self.channels) as plane, positions(k, targets, space) as pixel:
                self._tile(k, stage, [*plane, *pixel], targets, sources)

    def _along_row(
        self, k: Kernel, stage: Stage, targets: Region
    ) -> Iterator[tuple[Value, Strip | None]]:
        """Loop over a row: single pixels, then any strips, then single pixels again."""
        start, stop = targets.starts[-1], targets.stops[-1]
        if self.strip is None:
            with k.loop(start, stop) as column:
                yield column, None
            return
        first, last = self.strip.columns(stage.axes[-1], start, stop)
        done = k.variable(start)
        with k.loop(2) as side:
            with k.loop(done.value, select(side > 0, k.integer(stop), first)) as column:
                yield column, None
            done.value = first
            with k.when(side < 1), k.loop(first, last, self.strip.width) as column:
                yield column, self.strip
                done.value = column + self.strip.width

    def _tile(
        self,
        k: Kernel,
        stage: Stage,
        index: Sequence[Value],
        targets: Region,
        sources: Region,
        strip: Strip | None = None,
    ) -> None:
        pixels = [[*index[:-1], index[-1] + i] for i in range(strip.width if strip else 1)]
        tiles, totals = [self.cursors(k, targets, pixel) for pixel in pixels], []
        for pixel in pixels:
            start = stage.start(self.cursors(k, sources, stage.first_source(pixel))[0])
            totals.append([Accumulator(start) for _ in range(self.vectors)])
            has_prefetched = self._prefetch(k, stage, pixel, sources)
        for tap, readers in self._taps(k, stage, index, strip):
            for v, cursor in enumerate(self.cursors(k, sources, tap)):
                source = cursor._replace(prefetches=not has_prefetched)
                loaded = stage.read(source)
                for i in readers:
                    totals[i][v].update(stage.add, loaded, source, tiles[i][v])
        for total, target in zip(chain(*totals), chain(*tiles), strict=True):
            stage.finalize(target, total.state)

    def _taps(
        self, k: Kernel, stage: Stage, index: Sequence[Value], strip: Strip | None
    ) -> Iterator[tuple[list[Value], list[int]]]:
        """Loop over a tile's sources in row-major order, each with the pixels that read it."""
        with stage.sources(k, index[:-1] if strip else index) as tap:
            if strip is None:
                yield tap, [0]
            else:
                yield from (([*tap, index[-1] + at], each) for at, each in strip.readers.items())

    def _prefetch(self, k: Kernel, stage: Stage, index: Sequence[Value], sources: Region) -> bool:
        """If few of a target's sources are new, ask for just so many, and not once for each tap."""
        if (advances := stage.advances) is None:
            return False
        stops = [axis.bounds(i)[1] for axis, i in zip(stage.axes, index[SPACE:], strict=True)]
        if self.joins_rows:
            advances[-2:] = 1, advances[-2] * advances[-1]
            stops[-1] = index[-1] * advances[-1]
        for steps in product(*(range(-advance, 0) for advance in advances)):
            for cursor in self.cursors(k, sources, [*index[:SPACE], *map(add, stops, steps)]):
                stage.read(cursor)  # LLVM drops the unused loads
        return True

    def cursors(self, k: Kernel, region: Region, index: Sequence[Int]) -> list[Cursor]:
        def cursor(first: int) -> Cursor:
            shift = shift_along(CHANNEL, first, len(index))
            channels = range(first, first + self.lanes)
            return Cursor(k, region, index, shift, CHANNEL, self.lanes, channels=channels)

        return list(map(cursor, range(0, self.channels, self.lanes)))
