"""Splits a kernel's arguments into what is compiled in and what is passed at run time.

Arguments are trees of tuples and named tuples. Their leaves:

- `int`, `float` and `Address` are passed at run time. The kernel sees an int64 value, a float64
  value and a pointer, so a new size, stride or number needs no new code. They may be symbolic.
- Everything else (`Fixed`, `bool`, `str`, `None`, types, frozen dataclasses) is compiled in, and
  so is part of the kernel's key. Its `repr` must tell it from every other such value.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilewright.language.memory import Pointer
from tilewright.language.module import F64, I64, DType
from tilewright.language.quantizer import Quantizer
from tilewright.language.values import Int
from tilewright.symbolic.sizes import Size
from tilewright.symbolic.traces import pinned


class Fixed(int):
    """An integer argument that is compiled into the kernel."""


def known(number: Int) -> int:
    """A number that a planner holds, and that only becomes a run-time value in the kernel."""
    assert isinstance(number, int)
    return +number


class Address(Pointer):
    """A place in a named region of memory. It stands in for a pointer while a plan is made."""

    __slots__ = ("offset", "region")

    def __init__(
        self, region: Any, dtype: DType, offset: int = 0, quantizer: Quantizer | None = None
    ) -> None:
        self.region, self.dtype, self.offset = region, dtype, offset  # the offset is in bytes
        self.quantizer = quantizer

    def __add__(self, offset: Int) -> Address:
        assert isinstance(offset, int)
        moved = self.offset + offset * self.dtype.itemsize
        return Address(self.region, self.dtype, moved, self.quantizer)

    def quantized(self, quantizer: Quantizer | None) -> Address:
        return Address(self.region, self.dtype, self.offset, quantizer)

    def cast(self, dtype: DType) -> Address:
        return Address(self.region, dtype, self.offset)

    def __repr__(self) -> str:
        return f"Address({self.region!r}, {self.dtype}, {self.offset}, {self.quantizer})"


class Hole(NamedTuple):
    """The placeholder that stands in a skeleton for a run-time argument."""

    dtype: DType
    is_pointer: bool = False

    def __repr__(self) -> str:  # part of each key of the disk cache; a type's own repr is slow
        return f"{'*' if self.is_pointer else '?'}{self.dtype.str}"


class _Branch(NamedTuple):
    kind: type[tuple[Any, ...]]
    children: tuple[Hashable, ...]

    def __repr__(self) -> str:
        return f"{self.kind.__module__}.{self.kind.__qualname__}{self.children}"


class _QuantizedPointer(NamedTuple):
    """A pointer taken apart, so that the numbers of its quantizer can be passed at run time."""

    pointer: Pointer
    quantizer: Quantizer


Leaf: TypeAlias = int | float | Address
_INTEGER, _FLOAT = Hole(I64), Hole(F64)
_NUMBERS = {int, float, Size}


def split(tree: Any, leaves: list[Leaf]) -> Hashable:
    """Append the run-time leaves to `leaves`, and return the skeleton that is left."""
    if type(tree) in _NUMBERS:
        leaves.append(tree)
        return _INTEGER if isinstance(tree, int) else _FLOAT
    if isinstance(tree, tuple):
        return _Branch(type(tree), tuple([split(child, leaves) for child in tree]))
    if isinstance(tree, Address):
        if tree.quantizer is not None:
            return split(_QuantizedPointer(tree.quantized(None), tree.quantizer), leaves)
        leaves.append(tree)
        return Hole(tree.dtype, is_pointer=True)
    return split(tree.item(), leaves) if isinstance(tree, np.number) else pinned(tree)


def fill(skeleton: Hashable, supply: Callable[[Hole], object]) -> Any:
    """The tree of arguments that a skeleton stands for, with `supply(hole)` for each hole."""
    if isinstance(skeleton, Hole):
        return supply(skeleton)
    if isinstance(skeleton, _Branch):
        children = [fill(child, supply) for child in skeleton.children]
        if skeleton.kind is _QuantizedPointer:
            return children[0].quantized(children[1])
        return tuple(children) if skeleton.kind is tuple else skeleton.kind(*children)
    return int(skeleton) if isinstance(skeleton, Fixed) else skeleton
