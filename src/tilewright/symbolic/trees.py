"""Sizes within other data: in tuples, lists, mappings, dataclasses and operations."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import fields, is_dataclass
from operator import is_
from types import MappingProxyType
from typing import Any, TypeVar

from tilewright.symbolic.sizes import Size

T = TypeVar("T")


class Branch:
    """A class that is no dataclass, though its attributes may hold sizes."""


def mapped(tree: T, change: Callable[[Size], Any]) -> T:
    """The tree with each size changed. A branch that has none stays the same object.

    No constructor runs, so nothing is checked again.
    """
    copies: dict[int, Any] = {}

    def visit(item: Any) -> Any:
        if type(item) is Size:
            return change(item)
        if (kind := _KINDS[type(item)]) is None:
            return item
        if (copy := copies.get(id(item))) is None:
            old = kind.children(item)
            new = [child if type(child) is int else visit(child) for child in old]
            copy = copies[id(item)] = item if all(map(is_, old, new)) else kind.rebuilt(item, new)
        return copy

    result: T = visit(tree)
    return result


def sizes_in(tree: object) -> list[Size]:
    """The sizes in a tree, each once."""
    found: dict[int, Size] = {}
    mapped(tree, lambda size: found.setdefault(size.number, size))
    return list(found.values())


def filled(tree: T, sizes: Iterable[Size], values: Iterable[Any]) -> T:
    """The tree with a value in the place of each of its sizes, which `sizes_in` listed."""
    found = {size.number: value for size, value in zip(sizes, values, strict=True)}
    return mapped(tree, lambda size: found[size.number])


def structure(tree: Any) -> Any:
    """A key that is equal for trees which are equal in every run. Making it leaves no guard."""
    if type(tree) is Size:
        return Size, tree.number
    if (kind := _KINDS[type(tree)]) is None:
        return tree.hex() if isinstance(tree, float) else (type(tree), tree)
    return type(tree), *[n if type(n) is int else structure(n) for n in kind.children(tree)]


class _Sequence:
    def children(self, item: Any) -> Any:
        return item

    def rebuilt(self, item: Any, children: list[Any]) -> Any:
        return tuple.__new__(type(item), children) if isinstance(item, tuple) else children


class _Mapping(_Sequence):
    def children(self, item: Any) -> Any:
        return item.values()

    def rebuilt(self, item: Any, children: list[Any]) -> Any:
        return type(item)(dict(zip(item, children, strict=True)))


class _Object(_Sequence):
    """An object with these fields, or else with whatever attributes it has."""

    def __init__(self, names: list[str] | None) -> None:
        self._names = names

    def _of(self, item: Any) -> Any:
        return vars(item) if self._names is None else self._names

    def children(self, item: Any) -> Any:
        return [getattr(item, name) for name in self._of(item)]

    def rebuilt(self, item: Any, children: list[Any]) -> Any:
        copy = object.__new__(type(item))
        vars(copy).update(zip(self._of(item), children, strict=True))
        return copy


class _Kinds(dict[type, _Sequence | None]):
    """How to take apart the objects of each class, or None for a leaf."""

    def __missing__(self, cls: type) -> _Sequence | None:
        kind: _Sequence | None = None
        if issubclass(cls, tuple | list):
            kind = _Sequence()
        elif cls in (dict, MappingProxyType):
            kind = _Mapping()
        elif is_dataclass(cls):
            kind = _Object([field.name for field in fields(cls)])
        elif issubclass(cls, Branch):
            kind = _Object(None)
        return self.setdefault(cls, kind)


_KINDS = _Kinds()
