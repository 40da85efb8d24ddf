"""Cuts a graph into segments, which run as networks, and the nodes that stay with PyTorch.

A view belongs to neither: whichever side reads it makes its own. A tensor that PyTorch reads lies
as it was traced, and the others lie as the networks choose.
"""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from torch import fx
from torch._ops import OpOverload

from tilewright.graph.memory import Workspaces
from tilewright.interop.torch._backend.lowering import lower
from tilewright.interop.torch._backend.networks import NO_CONSTANTS, Builder, Constants
from tilewright.interop.torch._backend.nodes import derive_sizes, is_pick, tensors_of, usual_size
from tilewright.interop.torch._core.operators import OPERATORS
from tilewright.runtime.engine import Engine
from tilewright.verbose import report

_ROLE = "tilewright"  # in a node's `meta`, which survives the partition
_FEW = 1 << 13  # elements, on which PyTorch is done before a network has started


class _Role(NamedTuple):
    is_lowered: bool = False
    is_pinned: bool = True  # whether PyTorch reads it


def classify(graph: fx.Graph, constants: Collection[fx.Node] = ()) -> set[fx.Node]:
    """Note in each node who will compute it and who will read it. Returns the views."""
    derive_sizes(graph)
    lowered = {n: found for n in graph.nodes if n not in constants and (found := lower(n))}
    views = {node for node, found in lowered.items() if found.is_view}
    picks = {n for source in lowered.keys() - views for n in source.users if is_pick(n)}
    ours, wanted, in_pytorch = {*lowered, *picks}, set[fx.Node](), set[fx.Node]()
    for node in reversed(graph.nodes):
        is_pinned = not in_pytorch.isdisjoint(node.users)
        if node in ours and (not wanted.isdisjoint(node.users) or _is_worthwhile(node, views)):
            wanted.add(node)
        is_lowered = node in wanted or node in views
        if not is_lowered or (node in views and is_pinned):
            in_pytorch.add(node)
        node.meta[_ROLE] = _Role(is_lowered, is_pinned)
    return views


def _is_worthwhile(node: fx.Node, views: Collection[fx.Node]) -> bool:
    """Whether a node belongs in a network even if nothing there reads it."""
    source = node.args[0] if is_pick(node) else node
    is_heavy = source.target in OPERATORS or max(map(usual_size, tensors_of(source))) > _FEW
    return node not in views and is_heavy


def assemble(
    module: fx.GraphModule, engine: Engine, constants: Constants = NO_CONSTANTS
) -> fx.GraphModule:
    """A classified graph with the call of a network in the place of each segment."""
    nodes = list(module.graph.nodes)
    marked = [node for node in nodes if _role(node).is_lowered]
    lowered = {node: found for node in marked if (found := lower(node))}
    views = {node for node, found in lowered.items() if found.is_view}
    kernels = lowered.keys() - views
    kernels |= {node for node in marked if is_pick(node) and node.args[0] in kernels}

    turns, builders = _turns(nodes, kernels, views), dict[int, Builder]()
    for node in filter(kernels.__contains__, nodes):
        if turns[node] not in builders:
            builders[turns[node]] = Builder(lowered, views, constants)
        builders[turns[node]].add(node)
    read = {node for builder in builders.values() for node in builder.reads}
    for node in reversed(nodes):
        if node not in kernels and (node in read or node.is_impure()):
            read.update([node, *node.all_input_nodes])

    graph, copies, workspaces = fx.Graph(), dict[fx.Node, fx.Node](), Workspaces(len(builders) or 1)
    # A view that PyTorch makes of a segment's result comes in the turn after that segment.
    for node in sorted(nodes, key=lambda n: turns[n] + (n not in kernels) * (turns[n] % 2)):
        if node in read and node not in kernels:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        elif node in kernels and (builder := builders.pop(turns[node], None)):
            results = {n: _role(n).is_pinned for n in builder.members if n in read}
            given = tuple(fx.map_arg(builder.arguments, copies.__getitem__))
            call = graph.call_function(builder.network(results, engine, workspaces), given)
            for position, result in enumerate(results):
                copies[result] = graph.call_function(operator.getitem, (call, position))
    left = Counter(
        str(n.target) for n in read - kernels - views if isinstance(n.target, OpOverload)
    )
    report(f"torch.compile: {len(kernels)} nodes run here; left to PyTorch: {dict(left) or 'none'}")
    return fx.GraphModule(module, graph)


def _role(node: fx.Node) -> _Role:
    """A node that the partition has added, or made an input, is PyTorch's."""
    role: _Role = node.meta.get(_ROLE, _Role()) if node.op == "call_function" else _Role()
    return role


def _turns(
    nodes: Sequence[fx.Node], kernels: Collection[fx.Node], views: Collection[fx.Node]
) -> dict[fx.Node, int]:
    """When each node's value is ready: PyTorch has the even turns, and segments the odd ones.

    Kernels keep their order, and so do nodes with effects, such as drawing random numbers.
    Nothing passes a node that changes a tensor in place.
    """
    turns, segment, effect, barrier = dict[fx.Node, int](), 1, 0, 0
    for node in nodes:
        turn = max([barrier, *(turns[source] for source in node.all_input_nodes)])
        if node in kernels:
            turn = segment = max(segment, turn | 1)
        elif node not in views:
            is_barrier = node.op == "output" or (
                isinstance(node.target, OpOverload) and node.target._schema.is_mutable
            )
            turn = max(turns.values(), default=0) if is_barrier else turn
            turn += turn % 2
            if node.is_impure():
                turn = effect = max(effect, turn)
            barrier = turn if is_barrier else barrier
        turns[node] = turn
    return turns
