"""How a thread finds its elements: from a number to an index, and from an index to an address.

A planner describes each array by a stride for every axis of the problem. `nest` then sorts and
merges those axes, so a kernel sees the same views along fewer of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from tilewright.cuda.divisors import Divisor
from tilewright.kernels.views import dot
from tilewright.language.arguments import Fixed, known
from tilewright.language.gpu import GpuKernel, joined, lanes_of
from tilewright.language.memory import Pointer
from tilewright.language.module import DType
from tilewright.language.values import Int, Value, is_known

ZERO = Fixed(0)


class Space(NamedTuple):
    """Some axes, whose points are numbered with the last axis varying fastest."""

    size: Int
    inner: tuple[Int, ...]  # the sizes of all axes but the first

    @classmethod
    def of(cls, sizes: Sequence[int]) -> Space:
        return cls(prod(sizes), tuple(Divisor(max(1, size)) for size in sizes[1:]))

    @classmethod
    def fixed(cls, sizes: Sequence[int]) -> Space:
        return cls(Fixed(prod(sizes)), tuple(map(Fixed, sizes[1:])))

    @property
    def origin(self) -> tuple[int, ...]:
        return (0,) * (1 + len(self.inner))

    @property
    def points(self) -> list[tuple[Int, ...]]:
        """Every index of a space whose sizes are compiled in."""
        return [self.locate(number) for number in range(known(self.size))]

    def locate(self, number: Int) -> tuple[Int, ...]:
        index: tuple[Int, ...] = ()
        for size in reversed(self.inner):
            outer = 0 if is_known(number, 0) else number // size
            number, index = outer, (number - dot([outer], [size]), *index)
        return number, *index


class Cursor(NamedTuple):
    """An index, which may leave out the last axes, and how many neighbours go with it."""

    k: GpuKernel
    at: tuple[Int, ...]
    lanes: int = 1

    def read(self, view: View, dtype: DType | None = None, *inner: Int) -> Value:
        """The numbers that the elements stand for, or without a type the elements themselves."""
        stored = view.load(view.offset(self, *inner), self.lanes)
        return stored if dtype is None else view.base.decode(stored, dtype)

    def write(self, view: View, value: Value) -> None:
        first = view.base + view.offset(self)
        stored = view.base.encode(value.broadcast(self.lanes))
        if self.lanes == 1 or isinstance(view.lane, int):
            first.store(stored)
            return
        for i, element in enumerate(lanes_of(stored)):
            first[dot([i], [view.lane])] = element

    def position(self, iota: Iota) -> Value:
        first = self.k.integer(iota.origin + dot(self.at, iota.strides))
        if iota.is_scalar:
            return first
        return joined([first + dot([i], [iota.lane]) for i in range(self.lanes)])

    def first_position(self, iota: Iota) -> Value:
        return self.position(iota).lane(0)


class View(NamedTuple):
    """An array along the axes of a problem. Strides and the origin count elements."""

    base: Pointer
    strides: tuple[Int, ...]
    origin: Int = ZERO
    inner: tuple[Int, ...] = ()  # strides for positions that the kernel works out itself
    lane: Int = ZERO  # the stride from lane to lane; compiled in as 1 only if they load as one
    is_aligned: bool = True

    def along(self, axes: Sequence[int | None]) -> View:
        """For planners: the view whose axes are these of this one. It repeats along a None."""
        return self._replace(strides=tuple(0 if a is None else self.strides[a] for a in axes))

    def as_stored(self) -> View:
        """The view that reads and writes quantised elements as the integers that they are."""
        return self._replace(base=self.base.quantized(None))

    def offset(self, cursor: Cursor, *positions: Int) -> Int:
        return self.origin + dot(cursor.at, self.strides) + dot(positions, self.inner)

    def load(self, offset: Int, lanes: int) -> Value:
        """The elements as they are stored."""
        first = self.base + offset
        if lanes == 1 or isinstance(self.lane, int):
            return first.load(lanes, stride=self.lane if lanes > 1 else 1)
        return joined([first[dot([i], [self.lane])] for i in range(lanes)])


class Iota(NamedTuple):
    """An integer that rises evenly along each axis, such as a coordinate."""

    strides: tuple[Int, ...]
    origin: Int = ZERO
    inner: tuple[Int, ...] = ()
    lane: Int = ZERO
    is_scalar: bool = True  # whether it has to be the same in all lanes

    @classmethod
    def coordinate(cls, axis: int, rank: int) -> Iota:
        return cls(tuple(int(other == axis) for other in range(rank)))
