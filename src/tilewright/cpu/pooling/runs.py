"""Vectors along runs of x that lie in the same windows. This suits wide windows, such as global."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewright.cpu.pooling.axes import Covers, Taps
from tilewright.cpu.pooling.reducers import Reducer, State, Winnings, blank
from tilewright.cpu.pooling.sites import SPACE, Box, Site, shift_along
from tilewright.cpu.pooling.stage import Accumulator, Stage, planes, positions
from tilewright.language.kernel import Kernel
from tilewright.language.module import I32
from tilewright.language.values import Int, Value, maximum, minimum


@dataclass(frozen=True)
class Runs:
    """A tile of `channels` planes shares the loops and the masks."""

    channels: int
    lanes: int

    @property
    def width(self) -> int:
        return 1

    def emit(self, k: Kernel, stage: Stage, targets: Box, sources: Box) -> None:
        last, outer = stage.axes[-1], range(SPACE, len(targets.starts) - 1)
        with planes(k, targets, self.channels) as plane, positions(k, targets, outer) as row:
            if isinstance(last, Taps):
                with k.loop(targets.starts[-1], targets.stops[-1]) as window:
                    self._reduce(k, stage, last, [*plane, *row, window], targets, sources)
            else:
                self._spread(k, stage, last, [*plane, *row], targets, sources)

    def _reduce(
        self, k: Kernel, stage: Stage, taps: Taps, index: list[Value], targets: Box, sources: Box
    ) -> None:
        """The lanes share out the taps of one window, and are combined at the end."""
        reducer, tile = stage.reducer, self._scalars(k, targets, index)
        totals = [Accumulator(k, reducer.start(site._replace(lanes=self.lanes))) for site in tile]
        with stage.sources(k, index[:-1]) as row:
            for strip in self._strips(k, sources, row, *taps.reach(index[-1], index[-1] + 1)):
                for total, source, target in zip(totals, strip, tile, strict=True):
                    item = blank(reducer, reducer.read(source), source.mask)
                    total.update(reducer.add, item, source, target)
        for total, target in zip(totals, tile, strict=True):
            stage.writer.write(target, _fold(reducer, total.state))

    def _spread(
        self, k: Kernel, stage: Stage, covers: Covers, row: list[Value], targets: Box, sources: Box
    ) -> None:
        """All the lanes take from the same windows."""
        reducer, position = stage.reducer, k.variable(targets.starts[-1])
        with k.repeat_while(lambda: position.value < targets.stops[-1]):
            start = position.value
            position.value = stop = minimum(covers.run_stop(start), targets.stops[-1])
            for strip in self._strips(k, targets, row, start, stop):
                totals = [Accumulator(k, reducer.start(target)) for target in strip]
                with stage.sources(k, [*row, start]) as window:
                    shares = self._scalars(k, sources, window)
                    for total, source, target in zip(totals, shares, strip, strict=True):
                        total.update(reducer.add, reducer.read(source), source, target)
                for total, target in zip(totals, strip, strict=True):
                    stage.writer.write(target, total.state)

    def _strips(
        self, k: Kernel, box: Box, row: Sequence[Value], start: Int, stop: Int
    ) -> Iterator[list[Site]]:
        columns = range(self.lanes)
        for offset, count in k.strips(maximum(stop - start, 0), self.lanes):
            mask = k.vector(columns, I32) < count.cast(I32) if isinstance(count, Value) else None
            sites = self._scalars(k, box, [*row, offset + start])
            yield [site._replace(lanes=self.lanes, columns=columns, mask=mask) for site in sites]

    def _scalars(self, k: Kernel, box: Box, index: Sequence[Value]) -> list[Site]:
        last = len(index) - 1
        shifts = (shift_along(last, 0, len(index), plane) for plane in range(self.channels))
        return [Site(k, box, index, shift, last, 1) for shift in shifts]


def _fold(reducer: Reducer, state: State) -> State:
    assert not isinstance(reducer, Winnings)
    while (half := state[0].lanes // 2) >= 1:
        halves = range(half), range(half, 2 * half)
        state = reducer.merge(*([value.shuffle(picks) for value in state] for picks in halves))
    return state
