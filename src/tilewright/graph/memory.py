"""Where each tensor lies in a run's one block of memory. Those that never meet share a place."""

from __future__ import annotations

from bisect import insort
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from tilewright.graph.layers.base import View
from tilewright.graph.structure import Node
from tilewright.operations.specs import TensorSpec
from tilewright.runtime.arrays import CACHE_LINE


class MemoryPlan(NamedTuple):
    offsets: Mapping[str, int]  # in bytes, of each tensor that is neither a view nor a constant
    size: int


def plan_memory(
    nodes: Sequence[Node],
    specs: Mapping[str, TensorSpec],
    inputs: Collection[str],
    kept: Collection[str],
) -> MemoryPlan:
    """`kept` tensors stay to the end. No node's result overlaps anything that the node reads."""
    owners = {name: name for name in inputs}
    born: list[Collection[str]] = [inputs]
    last_use = dict.fromkeys(inputs, 0)
    for time, node in enumerate(nodes, start=1):
        is_view = isinstance(node.layer, View)
        born.append(() if is_view else node.outputs)
        for name in node.outputs:
            owners[name] = owners.get(node.inputs[0], node.inputs[0]) if is_view else name
        last_use |= {owners.get(name, name): time for name in (*node.inputs, *node.outputs)}
    last_use |= {owners.get(name, name): len(born) for name in kept}

    offsets: dict[str, int] = {}
    live: list[tuple[int, int]] = []  # starts and ends, in order
    dying: dict[int, list[tuple[int, int]]] = defaultdict(list)
    size = 0
    for time, names in enumerate(born):
        for name in names:
            length = specs[name].nbytes + -specs[name].nbytes % CACHE_LINE
            start = offsets[name] = _first_gap(live, length)
            insort(live, (start, start + length))
            dying[last_use[name]].append((start, start + length))
            size = max(size, start + length)
        for block in dying.pop(time, ()):
            live.remove(block)
    return MemoryPlan(offsets, size)


def _first_gap(live: Sequence[tuple[int, int]], length: int) -> int:
    """The lowest place that fits, since low memory is the likeliest to be in a cache."""
    free_from = 0
    for start, end in live:
        if start - free_from >= length:
            break
        free_from = max(free_from, end)
    return free_from
