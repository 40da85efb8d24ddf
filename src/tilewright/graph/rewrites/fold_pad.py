"""Folds a constant pad into the pooling or the convolution after it, under Arm NN's conditions.

Beyond those, it refuses wherever a shape or a value would change.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

from tilewright.errors import Error
from tilewright.graph.layers.base import Layer
from tilewright.graph.layers.convolution import Conv
from tilewright.graph.layers.movement import Pad, PadKernel
from tilewright.graph.layers.pooling import Pool
from tilewright.graph.structure import Graph, Node
from tilewright.operations import convolution
from tilewright.operations.layouts import Layout
from tilewright.operations.pooling.geometry import Axis, PoolGeometry
from tilewright.operations.specs import TensorSpec
from tilewright.operations.windows import Pads, Slide, flat


def fold_pad(graph: Graph) -> Graph:
    producers, nodes = graph._sole_producers(), []
    for node in graph.nodes:
        while node.inputs and node.inputs[0] in producers and node.outputs[0] in graph.specs:
            pad = producers[node.inputs[0]]
            if (layer := _folded(graph, pad, node)) is None:
                break
            name, inputs = f"folded-{pad.name}-into-{node.name}", (*pad.inputs, *node.inputs[1:])
            node = Node(name, layer, inputs, node.outputs)
        nodes.append(node)
    return graph._with_nodes(nodes)


def _folded(graph: Graph, before: Node, node: Node) -> Layer | None:
    if not isinstance(before.layer, Pad):
        return None
    x, inputs = graph.specs[before.inputs[0]], [graph.specs[name] for name in node.inputs]
    pad = before.layer.resolved(x.ndim)
    if pad.mode != "zeros" or any(width < 0 for width in flat(pad.widths)):
        return None
    if isinstance(node.layer, Conv):
        operation = node.layer.operation(*inputs)
        assert isinstance(operation, convolution.Conv)
        return _into_conv(pad, node.layer, operation.geometry)
    if isinstance(node.layer, Pool):
        return _into_pool(pad, node.layer, x, inputs[0])
    return None


def _into_conv(pad: PadKernel, conv: Conv, geometry: convolution.Geometry) -> Conv | None:
    padding = _summed(pad, geometry.layout, geometry.slides)
    if padding is None or pad.value != 0 or conv.padding_mode != "zeros":
        return None
    return replace(conv, padding=padding)


def _into_pool(pad: PadKernel, pool: Pool, x: TensorSpec, padded: TensorSpec) -> Pool | None:
    old = pool.operation_with(padded).geometry
    padding = _summed(pad, old.layout, old.axes)
    if padding is None or pool.size is None or pool.return_indices:
        return None
    divisor = pool.asked_divisor()
    if pool.kind == "max":
        is_neutral = pad.value == -math.inf
    else:
        has_own_padding = any(axis.before or axis.after for axis in old.axes)
        is_neutral = pad.value == 0 and not (divisor == "valid" and has_own_padding)
    folded = replace(pool, padding=padding, divisor="kernel" if divisor == "kernel" else "padded")
    try:
        new = folded.operation_with(x).geometry
    except Error:  # the padding alone made room for the window
        return None
    return folded if is_neutral and new.y_shape == old.y_shape and _keeps_values(new) else None


def _keeps_values(geometry: PoolGeometry) -> bool:
    """A window that lay on the pad alone is now empty, and must still give what it gave."""
    of_padding = geometry.initial if geometry.kind == "max" else 0
    return geometry.empty == of_padding or all(map(_always_meets_data, geometry.axes))


def _always_meets_data(axis: Axis) -> bool:
    last_start = (axis.outputs - 1) * axis.stride - axis.before
    return axis.before < axis.span and last_start < axis.size and axis.dilation <= axis.size


def _summed(pad: PadKernel, layout: Layout, axes: Sequence[Axis | Slide]) -> Pads | None:
    """The pad's widths plus the window's own, if both only add cells around the image."""
    batch, channels, *space = layout.logical(pad.widths, (0, 0))
    if any((*batch, *channels)) or any(axis.before < 0 or axis.after < 0 for axis in axes):
        return None
    pairs = zip(space, axes, strict=True)
    return tuple((before + axis.before, after + axis.after) for (before, after), axis in pairs)
