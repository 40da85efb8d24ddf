"""How a thread finds its elements: from a number to an index, and from an index to an address.

A planner describes each array by a stride for every axis of the problem. `nest` then sorts and
merges those axes, so a kernel sees the same views along fewer of them.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import NamedTuple, overload

import numpy as np

from tilewright.kernels.views import dot
from tilewright.language.arguments import Fixed
from tilewright.language.gpu import GpuKernel, joined, lanes_of
from tilewright.language.memory import Pointer
from tilewright.language.module import I64, DType
from tilewright.language.values import Int, Value

ZERO = Fixed(0)
_U32, _U64 = np.dtype(np.uint32), np.dtype(np.uint64)


class Divisor(NamedTuple):
    """A divisor with a multiplier in its place, since a GPU has no instruction that divides."""

    value: Int
    multiplier: Int | None = None  # None for a value that is compiled in
    shift: Int | None = None

    @classmethod
    def of(cls, value: int) -> Divisor:
        shift = (value - 1).bit_length()
        multiplier = (((1 << shift) - value) << 32) // value + 1
        return cls(value, multiplier - (multiplier >> 31 << 32), shift)

    @classmethod
    def unless_one(cls, value: int) -> Divisor:
        return cls(Fixed(1)) if value == 1 else cls.of(value)

    @overload
    def quotient(self, number: Value) -> Value: ...
    @overload
    def quotient(self, number: Int) -> Int: ...
    def quotient(self, number: Int) -> Int:
        """The quotient, rounded down, of a number that is not negative."""
        multiplier, shift = self.multiplier, self.shift
        if not (isinstance(multiplier, Value) and isinstance(shift, Value)) or shift.dtype == I64:
            return number // self.value
        if not isinstance(number, Value):
            return number and number // self.value
        bits = number.cast(_U32)
        high = (bits.cast(_U64) * multiplier.cast(_U32).cast(_U64) >> 32).cast(_U32)
        return ((high + bits) >> shift.cast(_U32)).cast(number.dtype)

    def divide(self, number: Int) -> tuple[Int, Int]:
        quotient = self.quotient(number)
        return quotient, number - dot([quotient], [self.value])


class Space(NamedTuple):
    """Some axes, whose points are numbered with the last axis varying fastest."""

    size: Int
    inner: tuple[Divisor, ...]  # the sizes of all axes but the first

    @classmethod
    def of(cls, sizes: Sequence[int]) -> Space:
        return cls(prod(sizes), tuple(Divisor.of(max(1, size)) for size in sizes[1:]))

    @classmethod
    def fixed(cls, sizes: Sequence[int]) -> Space:
        return cls(Fixed(prod(sizes)), tuple(Divisor(Fixed(size)) for size in sizes[1:]))

    @property
    def origin(self) -> tuple[int, ...]:
        return (0,) * (1 + len(self.inner))

    def locate(self, number: Int) -> tuple[Int, ...]:
        index: tuple[Int, ...] = ()
        for size in reversed(self.inner):
            number, position = size.divide(number)
            index = (position, *index)
        return number, *index


class Cursor(NamedTuple):
    """An index, which may leave out the last axes, and how many neighbours go with it."""

    k: GpuKernel
    at: tuple[Int, ...]
    lanes: int = 1

    def read(self, view: View, dtype: DType | None = None) -> Value:
        """The numbers that the elements stand for, or without a type the elements themselves."""
        stored = view.load(view.offset(self), self.lanes)
        return stored if dtype is None else view.base.decode(stored, dtype)

    def write(self, view: View, value: Value) -> None:
        view.write(self, value)

    def position(self, iota: Iota) -> Value:
        return iota.value(self)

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

    def offset(self, cursor: Cursor, *positions: Int) -> Int:
        return self.origin + dot(cursor.at, self.strides) + dot(positions, self.inner)

    def load(self, offset: Int, lanes: int) -> Value:
        """The elements as they are stored."""
        first = self.base + offset
        if lanes == 1 or isinstance(self.lane, int):
            return first.load(lanes, stride=self.lane if lanes > 1 else 1)
        return joined([first[dot([i], [self.lane])] for i in range(lanes)])

    def read(self, cursor: Cursor, dtype: DType, *positions: Int) -> Value:
        return self.base.decode(self.load(self.offset(cursor, *positions), cursor.lanes), dtype)

    def write(self, cursor: Cursor, value: Value) -> None:
        first = self.base + self.offset(cursor)
        stored = self.base.encode(value.broadcast(cursor.lanes))
        if cursor.lanes == 1 or isinstance(self.lane, int):
            first.store(stored)
            return
        for i, element in enumerate(lanes_of(stored)):
            first[dot([i], [self.lane])] = element


class Iota(NamedTuple):
    """An integer that rises evenly along each axis, such as a coordinate."""

    strides: tuple[Int, ...]
    origin: Int = ZERO
    lane: Int = ZERO
    is_scalar: bool = True  # whether it has to be the same in all lanes

    @classmethod
    def coordinate(cls, axis: int, rank: int) -> Iota:
        return cls(tuple(int(other == axis) for other in range(rank)))

    def value(self, cursor: Cursor) -> Value:
        first = cursor.k.integer(self.origin + dot(cursor.at, self.strides))
        if self.is_scalar:
            return first
        return joined([first + dot([i], [self.lane]) for i in range(cursor.lanes)])
