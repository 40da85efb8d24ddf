"""The memory that all the stages and shapes of a model share: its weights and its arenas."""

from __future__ import annotations

from collections import deque
from collections.abc import Hashable
from weakref import WeakValueDictionary

from tilewright.operations.intake import Array
from tilewright.runtime.arrays import aligned_bytes
from tilewright.runtime.routine import Prepared
from tilewright.runtime.sequence import Arrays, Layout, Sequence

_MOST_SPARE_ARENAS = 8
_RECENT_RUNS = 16
_MOST_PLACEMENTS = 16


class Weights:
    """A model's prepared constants."""

    def __init__(self) -> None:
        self._prepared: WeakValueDictionary[Hashable, Prepared] = WeakValueDictionary()

    def prepared(self, array: Array) -> Prepared:
        """Constants never change, so the array itself is the snapshot."""
        # Each executable makes its own views of a constant, so go by where the elements lie.
        key = (array.ctypes.data, array.shape, array.strides, array.dtype)
        return self._prepared.setdefault(key, Prepared(array))


class Workspace:
    """The arena of one run at a time, with the arrays that were last placed in it."""

    def __init__(self) -> None:
        self.block, self.needed = aligned_bytes(0), 0  # the bytes that this run has asked for
        self._placed: dict[Sequence, tuple[Layout, Arrays]] = {}

    def placed(self, sequence: Sequence, layout: Layout) -> Arrays:
        self.needed = max(self.needed, layout.arena_bytes)
        known, arrays = self._placed.get(sequence, (None, {}))
        if known is not layout:
            if len(self._placed) >= _MOST_PLACEMENTS or self.needed > len(self.block):
                self._placed.clear()
            if self.needed > len(self.block):
                self.block = aligned_bytes(0)  # so that the old one goes first
                self.block = aligned_bytes(self.needed + self.needed // 8)  # inputs often grow
            self._placed[sequence] = layout, (arrays := sequence.placed_in(self.block, layout))
        return arrays


class Workspaces:
    """A workspace for each concurrent run. One that recent runs have left half empty is dropped."""

    def __init__(self, graphs: int = 1) -> None:
        """`graphs` is the number of graphs that take turns in them."""
        self._spare: list[Workspace] = []
        self._recent: deque[int] = deque(maxlen=_RECENT_RUNS * graphs)

    def borrow(self) -> Workspace:
        try:
            return self._spare.pop()
        except IndexError:
            return Workspace()

    def give_back(self, workspace: Workspace) -> None:
        self._recent.append(workspace.needed)
        workspace.needed, most = 0, 2 * max(self._recent.copy())
        self._spare.append(workspace)
        if len(self._spare) > _MOST_SPARE_ARENAS or any(len(w.block) > most for w in self._spare):
            self._spare.clear()
