"""Where each tensor lies in a run's one block of memory. Those that never meet share a place."""

from __future__ import annotations

from bisect import insort
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tilewright.graph.layers.base import View
from tilewright.graph.layers.copying import Joined
from tilewright.graph.structure import Node
from tilewright.operations.specs import TensorSpec
from tilewright.runtime.arrays import CACHE_LINE


class MemoryPlan(NamedTuple):
    offsets: Mapping[str, int]  # in bytes, of each tensor that is neither a view nor a constant
    size: int


class _Place(NamedTuple):
    owner: str  # the tensor in whose memory another lies
    offset: int = 0


def plan_memory(
    nodes: Sequence[Node],
    specs: Mapping[str, TensorSpec],
    inputs: Collection[str],
    kept: Collection[str],
    in_place: Mapping[str, Collection[int]],
) -> MemoryPlan:
    """`kept` tensors stay to the end.

    `in_place` gives, by a node's first result, the positions of the inputs that it may replace.
    Otherwise no result overlaps anything that its node reads.
    """
    places = {name: _Place(name) for name in inputs} | _places(nodes, specs)
    owners = {name: place.owner for name, place in places.items()}
    last_use = dict.fromkeys(inputs, 0)
    for time, node in enumerate(nodes, start=1):
        if isinstance(node.layer, View) and node.inputs[0] in owners:
            owners |= dict.fromkeys(node.outputs, owners[node.inputs[0]])
        last_use |= {owners[t]: time for t in (*node.inputs, *node.outputs) if t in owners}
    last_use |= {owners[name]: len(nodes) + 1 for name in kept if name in owners}

    def spent_input(node: Node, time: int) -> str | None:
        """One that the first result can replace, which saves fetching other memory."""
        result = node.outputs[0]
        allowed = in_place.get(result, ())
        others = {owners.get(name) for i, name in enumerate(node.inputs) if i not in allowed}
        for name in (node.inputs[position] for position in allowed):
            viewers = {other for other in node.inputs if owners.get(other) == name}
            is_spent = last_use.get(name) == time and name not in others and name not in inputs
            if is_spent and viewers == {name} and specs[name] == specs[result]:
                return name
        return None

    arena, dying = _Arena(), defaultdict(list)
    for name, time in last_use.items():
        dying[time].append(name)
    for name in inputs:
        arena.allocate(name, specs[name].nbytes)
    for time, node in enumerate(nodes, start=1):
        for name in dying[time - 1]:
            arena.free(name)
        for owner in (places[name].owner for name in node.outputs if name in places):
            if owner in arena.starts:
                continue
            if owner == node.outputs[0] and (spent := spent_input(node, time)):
                arena.hand_over(spent, owner)
            else:
                arena.allocate(owner, specs[owner].nbytes)
    offsets = {name: arena.starts[owner] + offset for name, (owner, offset) in places.items()}
    return MemoryPlan(offsets, arena.size)


def _places(nodes: Sequence[Node], specs: Mapping[str, TensorSpec]) -> dict[str, _Place]:
    """Each result owns its memory, unless it is a piece of a concatenation."""
    places: dict[str, _Place] = {}
    for node in reversed(nodes):
        if not isinstance(node.layer, View):
            places |= {name: _Place(name) for name in node.outputs if name not in places}
        if isinstance(node.layer, Joined):
            owner, start = places[whole := node.outputs[0]]
            offsets = node.layer.offsets([specs[name] for name in node.inputs], specs[whole])
            for name, offset in zip(node.inputs, offsets, strict=True):
                places[name] = _Place(owner, start + offset)
    return places


class _Arena:
    """Gives out the lowest place that fits, since low memory is the likeliest to be in a cache."""

    def __init__(self) -> None:
        self.size = 0
        self.starts: dict[str, int] = {}
        self._held: dict[str, tuple[int, int]] = {}
        self._taken: list[tuple[int, int]] = []  # starts and ends, in order

    def allocate(self, name: str, size: int) -> None:
        length, start = size + -size % CACHE_LINE, 0
        for taken_start, taken_end in self._taken:
            if taken_start - start >= length:
                break
            start = max(start, taken_end)
        self.starts[name], self._held[name] = start, (start, start + length)
        insort(self._taken, self._held[name])
        self.size = max(self.size, start + length)

    def hand_over(self, giver: str, taker: str) -> None:
        self.starts[taker], self._held[taker] = self.starts[giver], self._held.pop(giver)

    def free(self, name: str) -> None:
        if name in self._held:
            self._taken.remove(self._held.pop(name))
