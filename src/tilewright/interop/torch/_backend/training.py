"""Rewrites of the joint graph of both passes, and its partition into one for each.

They settle what the forward pass must save. The fusions within a pass are those of any network.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx
from torch._functorch.partitioners import default_partition

from tilewright.interop.torch._backend import activations, segments
from tilewright.interop.torch._backend.nodes import (
    COPIES,
    is_pick,
    is_whole,
    named_arguments,
    value_of,
)
from tilewright.interop.torch._ops.convolution import can_join_gradients

aten, ours = torch.ops.aten, torch.ops.tilewright

_NORMS = [getattr(ours, f"{kind}_norm_backward").default for kind in ("batch", "layer", "group")]
_TAG = "partitioner_tag"


def partition(module: fx.GraphModule, *arguments: Any, **keywords: Any) -> Any:
    graph = module.graph
    graph.eliminate_dead_code()
    for node in graph.nodes:
        if node.target in _NORMS:
            _absorb_activation(node)
    graph.eliminate_dead_code()
    for node in graph.find_nodes(op="call_function", target=ours.conv_backward_data.default):
        _join_gradients(node)
    graph.eliminate_dead_code()
    _save_no_views(graph, segments.classify(graph))
    module.recompile()
    return default_partition(module, *arguments, **keywords)


def _source(node: Any) -> Any:
    """The node of which this one is a mere copy."""
    while isinstance(node, fx.Node) and node.target in COPIES:
        node = node.args[0]
    return node


def _absorb_activation(backward: fx.Node) -> None:
    """Have a norm's gradient pass through the activation after the norm, which it recomputes.

    The norm's own result is then not saved, so the forward pass can fuse the activation too.
    """
    arguments = named_arguments(backward)
    variance, found = _source(arguments["variance"]), activations.gradient(arguments["dy"])
    is_alone = len(arguments["dy"].users) == 1 and not arguments["post_ops"]
    if not (found and is_alone and is_pick(variance)):
        return
    y = _source(found.x)
    if activations.activation(y) == found.step and found.step[0] in ("relu", "leaky_relu"):
        y = _source(y.args[0]) if _reads_result(arguments["dy"]) else y
    if is_pick(y) and y.args == (variance.args[0], 0):
        kind, numbers = found.step
        arguments |= {"dy": found.dy, "post_ops": kind, "numbers": list(map(float, numbers))}
        backward.args, backward.kwargs = tuple(arguments.values()), {}


def _reads_result(gradient: fx.Node) -> bool:
    """Whether an activation's gradient may be given its result, which has the sign of its input."""
    is_relu = gradient.target is aten.threshold_backward.default
    return is_relu or bool(named_arguments(gradient)["self_is_result"])


def _join_gradients(of_data: fx.Node) -> None:
    """Compute dx and dw together, unless dx has a sum or an activation's gradient to take on."""
    dy, w, _, _, *window = of_data.args
    if any(user.target is aten.add.Tensor or activations.gradient(user) for user in of_data.users):
        return
    of_weights = of_data.next
    if of_weights.target is not ours.conv_backward_weights.default:
        return
    same_dy, x, _, _, *same_window = of_weights.args
    results = value_of(of_data), value_of(of_weights)
    is_same = (same_dy, same_window) == (dy, window) and all(
        is_whole(given, gradient) and value_of(given).dtype == value_of(gradient).dtype
        for given, gradient in [(x, of_data), (w, of_weights)]
    )
    if is_same and can_join_gradients(*results, window[-1]):
        with (graph := of_data.graph).inserting_before(of_data):
            both = graph.call_function(ours.conv_backward.default, (dy, x, w, *window))
            both.meta = of_data.meta | {"val": results}
            for position, node in enumerate((of_data, of_weights)):
                pick = graph.call_function(operator.getitem, (both, position))
                node.replace_all_uses_with(pick, propagate_meta=True)


def _save_no_views(graph: fx.Graph, views: set[fx.Node]) -> None:
    """Have the backward pass make its own views of what is saved, since networks copy theirs."""
    nodes = list(graph.nodes)
    last = max(
        (i for i, node in enumerate(nodes) if node.meta.get(_TAG) == "is_forward"), default=0
    )
    # The caller may change an input or an output in place, and a clone of it must not follow.
    exposed = {_root(node, views) for node in nodes[-1].all_input_nodes}
    exposed.update(graph.find_nodes(op="placeholder"))
    kept = {
        n for n in views if n.target is aten.clone.default and _root(n.args[0], views) in exposed
    }
    movable, copies = views.intersection(nodes[: last + 1]) - kept, dict[fx.Node, fx.Node]()

    def remade(node: fx.Node) -> fx.Node:
        if node in movable and node not in copies:
            copies[node] = graph.node_copy(node, remade)
            copies[node].meta[_TAG] = "is_backward"
        return copies.get(node, node)

    for node in nodes[last + 1 : -1]:
        with graph.inserting_before(node):
            node.args, node.kwargs = fx.map_arg((node.args, node.kwargs), remade)
    graph.eliminate_dead_code()


def _root(node: fx.Node, views: set[fx.Node]) -> fx.Node:
    while node in views:
        node = node.all_input_nodes[0]
    return node
