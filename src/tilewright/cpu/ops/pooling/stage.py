"""A stage: one gather over a region of targets. Microkernels lay vectors over it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

from tilewright.cpu.ops.pooling.cursors import CHANNEL, IMAGE, SPACE, Cursor, Data, Region
from tilewright.cpu.ops.pooling.gathers import Forward, Gather
from tilewright.kernels.finalizers import Finalizer
from tilewright.kernels.reducers import (
    ArgExtreme,
    Dot,
    Extreme,
    ScaledSum,
    State,
    Sum,
    initial_state,
)
from tilewright.language.arguments import known
from tilewright.language.kernel import Kernel, nested
from tilewright.language.module import DType
from tilewright.language.values import Int, Value, minimum, select
from tilewright.operations.pooling.geometry import Axis

_MOST_NEW_SOURCES = 9


class Indexing(NamedTuple):
    """How the positions of a plane are numbered, and the type that holds those numbers."""

    strides: tuple[Int, ...]
    dtype: DType
    planes: tuple[Int, ...] | None = None  # the strides of images and channels, if they count too


class Stage(NamedTuple):
    """Each target reduces its sources, and hands the state to the finalizer."""

    axes: tuple[Gather, ...]
    source: Data
    reducer: Sum | ScaledSum | Dot | Extreme | ArgExtreme
    finalizer: Finalizer
    indexing: Indexing | None = None  # where an argmax is found or read
    argmax: Data | None = None  # for the gradient of a max: the one target that a source counts for

    def start(self, first: Cursor) -> State:
        """The state before a target's first source, which is its argmax until another beats it."""
        state = initial_state(first.k, self.reducer, first.lanes)
        if isinstance(self.reducer, ArgExtreme) and self.reducer.in_order:
            return [state[0], self._index(first).broadcast(first.lanes)]
        return state

    def read(self, source: Cursor) -> State:
        """Load all that a source holds, which may then be added to several targets."""
        loaded = [source.read(self.source, self.reducer.dtype)]
        if self.argmax is not None and self.indexing is not None:
            loaded.append(source.read(self.argmax, self.indexing.dtype))
        return loaded

    def add(
        self,
        state: State,
        loaded: State,
        source: Cursor,
        target: Cursor,
        wanted: Value | None = None,
    ) -> State:
        """A target's state after one more source, of which perhaps only some lanes are wanted."""
        reducer, value = self.reducer, loaded[0]
        if wanted is not None:
            value = select(wanted, value, reducer.identity[0][0])
        if self.argmax is not None:
            own = self._with_plane(self._index(target), target)
            value = select(loaded[1].equals(own), value, 0)
        if not isinstance(reducer, ArgExtreme):
            return reducer.add(state, [value])
        index = self._index(source)
        if reducer.in_order:
            return reducer.add(state, [value, index])
        if wanted is not None:
            index = select(wanted, index, reducer.no_index)
        if not reducer.propagates_nan:  # a skipped NaN still ties with the identity for the index
            value = select(value.differs(value), reducer.identity[0][0], value)
        return reducer.merge(state, [value, index])

    def finalize(self, target: Cursor, state: State) -> None:
        if isinstance(self.reducer, ArgExtreme):
            state = [state[0], self._with_plane(state[1], target)]
        self.finalizer.finalize(target, target.coordinates(), state)

    def _index(self, cursor: Cursor) -> Value:
        assert self.indexing is not None
        return cursor.flat_index(self.indexing.strides, self.indexing.dtype)

    def _with_plane(self, index: Value, target: Cursor) -> Value:
        """An index within a plane as the operation numbers it."""
        assert self.indexing is not None
        _, dtype, planes = self.indexing
        return index if planes is None else index + target.plane_index(planes, dtype)

    @property
    def wraps(self) -> bool:
        """Whether a box of targets may have sources at both ends of an axis."""
        return any(axis.windows.wraps for axis in self.axes)

    def extents(self, space: Sequence[Axis]) -> list[int]:
        """For planners: the number of targets along each spatial axis."""
        pairs = zip(self.axes, space, strict=True)
        return [known(g.windows.outputs) if isinstance(g, Forward) else a.size for g, a in pairs]

    @property
    def advances(self) -> list[int] | None:
        """The sources that each next target adds along each axis, if they are few and even."""
        advances = [axis.advance or _MOST_NEW_SOURCES + 1 for axis in self.axes]
        return advances if math.prod(advances) <= _MOST_NEW_SOURCES else None

    def reach(self, targets: Region) -> Region:
        """A region that holds the sources of all these targets."""
        ranges = zip(self.axes, targets.starts[SPACE:], targets.stops[SPACE:], strict=True)
        starts, stops = zip(*(axis.reach(start, stop) for axis, start, stop in ranges), strict=True)
        return Region((*targets.starts[:SPACE], *starts), (*targets.stops[:SPACE], *stops))

    def first_source(self, target: Sequence[Int]) -> list[Int]:
        """A target's first source, along as many spatial axes as the target names."""
        pairs = zip(self.axes, target[SPACE:], strict=False)
        return [*target[:SPACE], *(axis.first(position) for axis, position in pairs)]

    @contextmanager
    def sources(self, k: Kernel, target: Sequence[Value]) -> Iterator[list[Value]]:
        """Loop over the sources of a target along as many spatial axes as it names."""
        pairs = zip(self.axes, target[SPACE:], strict=False)
        with nested(axis.sources(k, position) for axis, position in pairs) as inner:
            yield [*target[:SPACE], *inner]


def positions(k: Kernel, region: Region, axes: range) -> AbstractContextManager[list[Value]]:
    """Nested loops over some axes of a region."""
    return nested(k.loop(region.starts[i], region.stops[i]) for i in axes)


@contextmanager
def channel_tiles(k: Kernel, region: Region, width: int) -> Iterator[Value]:
    """Loop over the first channel of each tile. The last steps back, so that it is whole."""
    with k.loop(region.starts[CHANNEL], region.stops[CHANNEL], width) as channel:
        yield channel if width == 1 else minimum(channel, region.stops[CHANNEL] - width)


@contextmanager
def planes(k: Kernel, region: Region, width: int) -> Iterator[list[Value]]:
    """Loop over images and over tiles of channels."""
    images = k.loop(region.starts[IMAGE], region.stops[IMAGE])
    with images as image, channel_tiles(k, region, width) as channel:
        yield [image, channel]
