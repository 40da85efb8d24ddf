"""A dictionary that forgets."""

from __future__ import annotations

from collections import OrderedDict
from contextlib import suppress
from typing import Generic, TypeVar

Key = TypeVar("Key")
Item = TypeVar("Item")


class BoundedCache(Generic[Key, Item]):
    """Keeps the newest items. It takes no lock, so a hit costs one dictionary look-up."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._items: OrderedDict[Key, Item] = OrderedDict()
        self.get = self._items.get
        self.clear = self._items.clear

    def put(self, key: Key, item: Item) -> None:
        self._items[key] = item
        with suppress(KeyError):  # another thread emptied it first
            while len(self._items) > self._capacity:
                self._items.popitem(last=False)
