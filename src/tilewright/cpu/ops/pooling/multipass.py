"""Vectors across channels, for large windows over long pixels.

Registers hold only a part of such a pixel, and a pass over the window for each part would jump
through memory. Here the states wait in the first cache, and the sources are read in order.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from tilewright.cpu.ops.pooling.cursors import CHANNEL, IMAGE, SPACE, Region
from tilewright.cpu.ops.pooling.pixels import Pixels
from tilewright.cpu.ops.pooling.stage import Stage, positions
from tilewright.kernels.reducers import State
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.values import Value, minimum

_MOST_CHANNELS = 2048  # whose states are held at one time


@dataclass(frozen=True)
class Multipass(Pixels):
    """The tiles of a pixel take turns at each tap."""

    def emit(self, k: Kernel, stage: Stage, targets: Region, sources: Region) -> None:
        length = _MOST_CHANNELS - _MOST_CHANNELS % self.channels
        with (
            k.loop(targets.starts[IMAGE], targets.stops[IMAGE]) as image,
            positions(k, targets, range(SPACE, len(targets.starts))) as pixel,
            k.loop(targets.starts[CHANNEL], targets.stops[CHANNEL], length) as first,
        ):
            self._passes(k, stage, [image, first, *pixel], length, targets, sources)

    def _passes(
        self,
        k: Kernel,
        stage: Stage,
        index: list[Value],
        length: int,
        targets: Region,
        sources: Region,
    ) -> None:
        image, first, *pixel = index
        stop = targets.stops[CHANNEL]
        start = stage.start(self.cursors(k, sources, stage.first_source(index))[0])
        store = [k.stack(value.dtype, length) for value in start]

        @contextmanager
        def tiles() -> Iterator[tuple[Value, list[_Slot]]]:
            """The last tile steps back to be whole, but has slots of its own."""
            with k.loop(0, minimum(stop - first, length), self.channels) as offset:
                offsets = (offset + v * self.lanes for v in range(self.vectors))
                slots = [_Slot([array + at for array in store], self.lanes) for at in offsets]
                yield minimum(first + offset, stop - self.channels), slots

        with tiles() as (_, slots):
            for slot in slots:
                slot.put(start)
        with stage.sources(k, index) as (_, _, *tap), tiles() as (channel, slots):
            strip = self.cursors(k, sources, [image, channel, *tap])
            tile = self.cursors(k, targets, [image, channel, *pixel])
            for slot, source, target in zip(slots, strip, tile, strict=True):
                slot.put(stage.add(slot.get(), stage.read(source), source, target))
        with tiles() as (channel, slots):
            tile = self.cursors(k, targets, [image, channel, *pixel])
            for slot, target in zip(slots, tile, strict=True):
                stage.finalize(target, slot.get())


@dataclass(frozen=True)
class _Slot:
    """Where the state of one vector waits."""

    places: Sequence[Pointer]
    lanes: int

    def get(self) -> State:
        return [place.load(self.lanes) for place in self.places]

    def put(self, state: State) -> None:
        for place, value in zip(self.places, state, strict=True):
            place.store(value)
