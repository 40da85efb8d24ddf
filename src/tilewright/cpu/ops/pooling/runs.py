"""Vectors along runs of x that lie in the same windows. This suits wide windows, such as global."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tilewright.cpu.ops.pooling.cursors import SPACE, Cursor, Region, shift_along
from tilewright.cpu.ops.pooling.gathers import Adjoint, Forward
from tilewright.cpu.ops.pooling.stage import Stage, planes, positions
from tilewright.kernels.reducers import Accumulator, State, merge_lanes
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

    def emit(self, k: Kernel, stage: Stage, targets: Region, sources: Region) -> None:
        last, outer = stage.axes[-1], range(SPACE, len(targets.starts) - 1)
        with planes(k, targets, self.channels) as plane, positions(k, targets, outer) as row:
            if isinstance(last, Forward):
                with k.loop(targets.starts[-1], targets.stops[-1]) as window:
                    self._reduce(k, stage, last, [*plane, *row, window], targets, sources)
            else:
                self._broadcast(k, stage, last, [*plane, *row], targets, sources)

    def _reduce(
        self,
        k: Kernel,
        stage: Stage,
        taps: Forward,
        index: list[Value],
        targets: Region,
        sources: Region,
    ) -> None:
        """The lanes share out the taps of one window, and are combined at the end."""
        reducer, tile = stage.reducer, self._scalars(k, targets, index)
        first = self._scalars(k, sources, stage.first_source(index))[0]._replace(lanes=self.lanes)
        totals = [Accumulator(stage.start(first)) for _ in tile]
        with stage.sources(k, index[:-1]) as row:
            for column, wanted in self._covering(k, taps, index[-1]):
                strip = self._vectors(k, sources, [*row, column])
                for total, source, target in zip(totals, strip, tile, strict=True):
                    total.update(stage.add, stage.read(source), source, target, wanted)
        for total, target in zip(totals, tile, strict=True):
            stage.finalize(target, merge_lanes(total.state, reducer.merge))

    def _covering(
        self, k: Kernel, taps: Forward, window: Value
    ) -> Iterator[tuple[Int, Value | None]]:
        """Whole vectors over a window's row, each with the lanes that count, if not all do.

        The last stays within the data, but may leave the region, which is why scratch has margins.
        """
        start, stop = taps.reach(window, window + 1)
        for offset, count in k.whole_strips(maximum(stop - start, 0), self.lanes):
            if isinstance(count, int):
                yield offset + start, None
            else:
                column = minimum(offset + start, taps.windows.size - self.lanes)
                lanes = k.vector(range(self.lanes), I32) - (offset + start - column).cast(I32)
                yield column, lanes.within(count.cast(I32))

    def _broadcast(
        self,
        k: Kernel,
        stage: Stage,
        adjoint: Adjoint,
        row: list[Value],
        targets: Region,
        sources: Region,
    ) -> None:
        """All the lanes take from the same windows."""
        position = k.variable(targets.starts[-1])
        with k.repeat_while(lambda: position.value < targets.stops[-1]):
            start = position.value
            position.value = stop = minimum(adjoint.run_stop(start), targets.stops[-1])
            first = [*row, start]
            shared = None
            if stage.argmax is None:  # nothing else tells the targets of a run apart
                shared = self._gather(k, stage, first, sources, self._scalars(k, targets, first))
            for column, count in self._filling(k, start, stop):
                strip = self._vectors(k, targets, [*row, column], count)
                states = shared or self._gather(k, stage, first, sources, strip)
                for state, target in zip(states, strip, strict=True):
                    stage.finalize(target, state)

    def _gather(
        self, k: Kernel, stage: Stage, first: list[Value], sources: Region, strip: list[Cursor]
    ) -> list[State]:
        """The states of some targets in each plane, whose windows are those of a run's first."""
        totals = [Accumulator(stage.start(target)) for target in strip]
        with stage.sources(k, first) as window:
            shares = self._scalars(k, sources, window)
            for total, source, target in zip(totals, shares, strip, strict=True):
                total.update(stage.add, stage.read(source), source, target)
        return [total.state for total in totals]

    def _filling(self, k: Kernel, start: Value, stop: Value) -> Iterator[tuple[Int, Int | None]]:
        """Vectors within a run. The last steps back, so only a run shorter than one has a count."""
        for is_short in k.cases(stop - start < self.lanes) if self.lanes > 1 else [False]:
            if is_short:
                yield start, stop - start
            else:
                with k.loop(start, stop, self.lanes) as column:
                    yield minimum(column, stop - self.lanes), None

    def _vectors(
        self, k: Kernel, region: Region, index: Sequence[Int], count: Int | None = None
    ) -> list[Cursor]:
        lanes, scalars = self.lanes, self._scalars(k, region, index)
        return [
            cursor._replace(lanes=lanes, columns=range(lanes), filled=count) for cursor in scalars
        ]

    def _scalars(self, k: Kernel, region: Region, index: Sequence[Int]) -> list[Cursor]:
        last = len(index) - 1
        return [
            Cursor(k, region, index, shift_along(last, 0, len(index), p), last, 1, channels=(p,))
            for p in range(self.channels)
        ]
