"""Strided views of memory, as planners describe them and kernels index them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from tilewright.language.arguments import Fixed, known
from tilewright.language.memory import LONGEST_SHUFFLED_STRIDE, Pointer
from tilewright.language.values import Int, is_known

# A `View`, or the CUDA engine's view. Shared formulas look only at its `base`.
AnyView: TypeAlias = Any


def dot(index: Sequence[Int], strides: Sequence[Int]) -> Int:
    """The offset of an index, which may leave out the last axes."""
    total: Int = 0
    for position, stride in zip(index, strides, strict=False):
        if not (is_known(position, 0) or is_known(stride, 0)):
            total = position * stride + total
    return total


def find_in(tree: object, *kinds: type) -> Iterator[Any]:
    """The views, or other parts of the given kinds, in a kernel's tree of arguments."""
    if isinstance(tree, kinds):
        yield tree
    elif isinstance(tree, tuple):
        for branch in tree:
            yield from find_in(branch, *kinds)


def changed_in(tree: Any, change: Callable[[Any], Any], *kinds: type) -> Any:
    """A kernel's tree of arguments, with each part of the given kinds changed."""
    if isinstance(tree, kinds):
        return change(tree)
    if not isinstance(tree, tuple):
        return tree
    branches = [changed_in(branch, change, *kinds) for branch in tree]
    return tuple(branches) if type(tree) is tuple else type(tree)(*branches)


class View(NamedTuple):
    """A base and a stride for each axis. The extents travel apart, since tasks cut them up."""

    base: Pointer
    strides: tuple[Int, ...]
    # The order in which a sweep should nest the axes. Vectors lie along the last.
    order: tuple[int, ...] = ()

    @classmethod
    def of(cls, base: Pointer, strides: Sequence[int], order: Sequence[int]) -> View:
        """For planners: a view with its order compiled in, and a small stride along the vectors."""
        return cls(base, tuple(map(known, strides)), tuple(map(Fixed, order))).fixing(order[-1])

    def fixing(self, axis: int) -> View:
        """For planners: compile in the stride of an axis, if a vector access gains by that."""
        stride = self.strides[axis]
        assert isinstance(stride, int)
        if not -1 <= stride <= LONGEST_SHUFFLED_STRIDE:
            return self
        return self._replace(
            strides=(*self.strides[:axis], Fixed(stride), *self.strides[axis + 1 :])
        )

    @property
    def fast(self) -> int:
        """The axis that vectors lie along."""
        return self.order[-1]

    def at(self, *index: Int) -> Pointer:
        return self.base + dot(index, self.strides)

    def shifted(self, *index: Int) -> View:
        """The view whose origin is the given index of this one."""
        return self._replace(base=self.at(*index))

    def moved(self, offset: Int) -> View:
        return self._replace(base=self.base + offset)
