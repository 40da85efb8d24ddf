"""Vectors across channels, one pixel at a time. This serves any window and any strides."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from operator import add

from tilewright.cpu.ops.pooling.cursors import CHANNEL, IMAGE, SPACE, Cursor, Region, shift_along
from tilewright.cpu.ops.pooling.stage import Stage, channel_tiles, planes, positions
from tilewright.kernels.reducers import Accumulator
from tilewright.language.kernel import Kernel
from tilewright.language.values import Int, Value


@dataclass(frozen=True)
class Pixels:
    """A tile of `vectors` x `lanes` channels shares the loops over a window."""

    vectors: int
    lanes: int
    channels_inside: bool  # whether memory has the channels inside the spatial axes
    # Whether the rows of the next windows are prefetched end to end, rather than side by side.
    # Memory serves one stream faster than several.
    joins_rows: bool = False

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
                positions(k, targets, space) as pixel,
                channel_tiles(k, targets, self.channels) as channel,
            ):
                self._tile(k, stage, [image, channel, *pixel], targets, sources)
        else:
            with planes(k, targets, self.channels) as plane, positions(k, targets, space) as pixel:
                self._tile(k, stage, [*plane, *pixel], targets, sources)

    def _tile(
        self, k: Kernel, stage: Stage, index: Sequence[Value], targets: Region, sources: Region
    ) -> None:
        tile = self.cursors(k, targets, index)
        start = stage.start(self.cursors(k, sources, stage.first_source(index))[0])
        totals = [Accumulator(start) for _ in tile]
        has_prefetched = self._prefetch(k, stage, index, sources)
        with stage.sources(k, index) as tap:
            for total, cursor, target in zip(
                totals, self.cursors(k, sources, tap), tile, strict=True
            ):
                source = cursor._replace(prefetches=not has_prefetched)
                total.update(stage.add, stage.read(source), source, target)
        for total, target in zip(totals, tile, strict=True):
            stage.finalize(target, total.state)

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
        shifts = (shift_along(CHANNEL, v * self.lanes, len(index)) for v in range(self.vectors))
        return [Cursor(k, region, index, shift, CHANNEL, self.lanes) for shift in shifts]
