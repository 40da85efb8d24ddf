"""Where a vector's lanes lie. Every load and store of data in the pooling kernels is here."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from tilewright.cpu.blocks.streaming import stream
from tilewright.kernels.reducers import State
from tilewright.kernels.views import View, dot
from tilewright.language.kernel import Kernel
from tilewright.language.memory import Pointer
from tilewright.language.module import I32, I64, DType
from tilewright.language.tails import as_mask, load_first, store_first
from tilewright.language.values import Int, Value, is_known, select
from tilewright.runtime.arrays import CACHE_LINE

IMAGE, CHANNEL, SPACE = 0, 1, 2  # a kernel's axes; the spatial ones start at SPACE


class Region(NamedTuple):
    """The part of an array that a stage reads or writes for one box: a range along each axis."""

    starts: tuple[Int, ...]
    stops: tuple[Int, ...]
    ahead: tuple[Int, ...] = ()  # from any place to the one that is prefetched beside it
    streams: bool = False  # whether it is written past the caches


class Scratch(NamedTuple):
    """A thread's scratch, which holds just one region of an array."""

    view: View


Data: TypeAlias = View | Scratch


class Cursor(NamedTuple):
    """The position of one vector in a region, which loads and stores that vector in any array."""

    k: Kernel
    region: Region
    position: Sequence[Int]
    # From `position` to the first lane. It is kept apart so that a tile shares its address sums.
    shift: Sequence[int]
    along: int  # the axis whose stride separates the lanes in memory
    lanes: int
    columns: Sequence[int] = (0,)  # each lane's place on the last axis, counted from `position`
    channels: Sequence[int] = (0,)  # each lane's channel, counted likewise
    filled: Int | None = None  # how many lanes exist, if not all do
    prefetches: bool = True
    row_length: Int | None = None  # in elements, if the region's rows are stored whole and in order

    def coordinates(self) -> list[Value]:
        """The position along each spatial axis, as a vector where it differs between lanes."""
        *outer, last = map(self.k.integer, self.position[SPACE:])
        return [*outer, last + self.k.vector(self.columns, I64) if any(self.columns) else last]

    def flat_index(self, strides: Sequence[Int], dtype: DType) -> Value:
        """The flat position in the plane."""
        first = self.k.integer(dot(self.position[SPACE:], strides)).cast(dtype)
        if not any(self.columns):
            return first
        return first + self.k.vector(self.columns, dtype) * self.k.integer(strides[-1]).cast(dtype)

    def plane_index(self, strides: Sequence[Int], dtype: DType) -> Value:
        """What the image and the channel add to a flat position."""
        first = self.k.integer(dot(self.position[:SPACE], strides)).cast(dtype)
        step = self.k.integer(strides[CHANNEL]).cast(dtype)
        is_shared = len(set(self.channels)) == 1
        return first + step * (
            self.channels[0] if is_shared else self.k.vector(self.channels, dtype)
        )

    def read(self, data: Data, dtype: DType) -> Value:
        """The numbers that the lanes stand for. Those past a run-time count hold zero."""
        pointer, stride = self._locate(data)
        stored = load_first(self.k, pointer, self.lanes, self._count, stride)
        if (pointer.dtype, dtype) == (I64, I32):
            return _narrow_index(stored)
        value = pointer.decode(stored, dtype)
        if pointer.quantizer is not None or is_known(stride, 0):
            (value,) = self.masked([value], [self.k.constant(0, dtype, self.lanes)])
        return value

    def write(self, data: Data, value: Value) -> None:
        pointer, stride = self._replace(prefetches=not self.region.streams)._locate(data)
        stored = pointer.encode(value.broadcast(self.lanes))
        if self.region.streams:
            stream(self.k, pointer, stored, self.lanes)
        elif self.row_length is None or self.k.target.free_masks or not is_known(stride, 1):
            store_first(self.k, pointer, stored, self._count, stride)
        else:
            for overruns in self.k.cases(self._may_overrun(data, self.row_length)):
                store_first(self.k, pointer, stored, self.lanes if overruns else self._count)

    def masked(self, state: State, filler: State) -> State:
        """A state with the filler's fields in the lanes past a run-time count."""
        if not isinstance(self.filled, Value):
            return state
        exists = self.k.first_lanes(self.lanes, self.filled)
        return [select(exists, *fields) for fields in zip(state, filler, strict=True)]

    @property
    def _count(self) -> Int:
        return as_mask(self.k, self.lanes if self.filled is None else self.filled)

    def _may_overrun(self, data: Data, row_length: Int) -> Value:
        """Whether the spare lanes of a row's last vector fall on rows that are stored later."""
        pitch = (data.view if isinstance(data, Scratch) else data).strides[-2]
        later = (self.region.stops[-2] - 1 - self.position[-2]) * row_length
        return self.k.integer(pitch).equals(row_length) & (later >= self.lanes - self._count)

    def _locate(self, data: Data) -> tuple[Pointer, Int]:
        """The first lane and the stride between lanes."""
        view = data.view if isinstance(data, Scratch) else data
        if isinstance(data, Scratch):
            view = view.shifted(*(-start for start in self.region.starts))
        # The innermost loop's term comes last, so that the sum of the others is hoisted.
        inner = CHANNEL if self.along == CHANNEL else len(self.position) - 2
        outer = [0 if axis == inner else i for axis, i in enumerate(self.position)]
        pointer = view.at(*outer) + dot(self.position[inner:], view.strides[inner : inner + 1])
        pointer += dot(self.shift, view.strides)
        stride = view.strides[self.along] if self.lanes > 1 else 1
        if self.prefetches and not isinstance(data, Scratch):
            self._prefetch(pointer + dot(self.region.ahead, view.strides), stride)
        return pointer, stride

    def _prefetch(self, ahead: Pointer, stride: Int) -> None:
        """Prefetch a vector, as a rule from the same place in the next box.

        Memory then streams evenly in whatever order a microkernel visits its region, which the
        hardware alone cannot follow. Between them, a tile's vectors ask for each cache line once.
        """
        is_packed = self.lanes > 1 and is_known(stride, 1)
        line = CACHE_LINE // ahead.dtype.itemsize
        for lane in range(-self.shift[self.along] % line, self.lanes, line) if is_packed else [0]:
            (ahead + lane).prefetch()


def _narrow_index(index: Value) -> Value:
    """An int64 index as int32. A wild one must not turn into a real one, and becomes -1."""
    words = index.bitcast(I32)
    low, high = (words.shuffle(range(half, words.lanes, 2)) for half in (0, 1))
    return select(high.equals(0), low, -1)


def shift_along(axis: int, amount: int, rank: int, planes: int = 0) -> list[int]:
    """A shift along one of `rank` axes, and by a number of planes."""
    shift = [0] * rank
    shift[CHANNEL] = planes
    shift[axis] += amount
    return shift
