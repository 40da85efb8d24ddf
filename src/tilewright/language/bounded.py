"""A cache of bounded size that evicts its least recently used entry."""

from __future__ import annotations

import heapq
from dataclasses import dataclass
from itertools import count
from operator import attrgetter
from typing import Generic, TypeVar

Key = TypeVar("Key")
Item = TypeVar("Item")

_tick = count().__next__


@dataclass(slots=True)
class _Entry(Generic[Key, Item]):
    key: Key
    item: Item
    last_used: int


class BoundedCache(Generic[Key, Item]):
    """A mapping of at most `capacity` entries. It takes no lock, so a fork cannot leave one held.

    A hit only stamps its entry: reordering would hash the key again, and race with other threads.
    The search for the oldest stamp falls to `put`, whose item took far longer to make.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._entries: dict[Key, _Entry[Key, Item]] = {}
        self.clear = self._entries.clear

    def get(self, key: Key) -> Item | None:
        if (entry := self._entries.get(key)) is None:
            return None
        entry.last_used = _tick()
        return entry.item

    def put(self, key: Key, item: Item) -> None:
        self._entries[key] = _Entry(key, item, _tick())
        if len(self._entries) > self._capacity:
            entries = list(self._entries.values())  # in one step, which no thread interrupts
            excess = len(entries) - self._capacity
            for entry in heapq.nsmallest(excess, entries, key=attrgetter("last_used")):
                self._entries.pop(entry.key, None)
