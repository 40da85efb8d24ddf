"""Folds a constant pad into the pooling or the convolution after it, under Arm NN's conditions.

Beyond those, it refuses wherever a shape or a value would change.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilewright.errors import Error
from tilewright.graph.layers.base import Layer
from tilewright.graph.layers.convolution import Conv
from tilewright.graph.layers.movement import Pad, PadKernel
from tilewright.graph.layers.pooling import Pool
from tilewright.graph.layers.quantization import Dequantize, Quantize
from tilewright.graph.rewrites.quantizations import quantization_of
from tilewright.graph.structure import Graph, Node
from tilewright.operations import convolution
from tilewright.operations.layouts import MOST_WINDOWS, Layout
from tilewright.operations.pooling.geometry import Axis, PoolGeometry, neutral
from tilewright.operations.specs import TensorSpec
from tilewright.operations.windows import Pads, Slide, flat


def fold_pad(graph: Graph) -> Graph:
    producers, nodes = graph._sole_producers(), []
    decoders = {n.outputs[0]: n for n in graph.nodes if isinstance(n.layer, Dequantize)}
    for node in graph.nodes:
        while node.inputs and node.inputs[0] in producers and node.outputs[0] in graph.specs:
            pad = producers[node.inputs[0]]
            pad = _pad_of_integers(graph, pad, producers, decoders) or pad
            if (layer := _folded(graph, pad, node)) is None:
                break
            name, inputs = f"folded-{pad.name}-into-{node.name}", (*pad.inputs, *node.inputs[1:])
            node = Node(name, layer, inputs, node.outputs)
        nodes.append(node)
    return graph._with_nodes(nodes)


def _pad_of_integers(
    graph: Graph, last: Node, producers: Mapping[str, Node], decoders: Mapping[str, Node]
) -> Node | None:
    """The pad in Dequantize, Pad, Quantize, Dequantize, if the last two change no value."""
    encoder = producers.get(last.inputs[0]) if isinstance(last.layer, Dequantize) else None
    pad = encoder and isinstance(encoder.layer, Quantize) and producers.get(encoder.inputs[0])
    if not (encoder and pad and isinstance(pad.layer, Pad) and pad.inputs[0] in decoders):
        return None
    first = decoders[pad.inputs[0]]
    steps = {quantization_of(graph, node) for node in (first, encoder, last)}
    if len(steps) > 1 or None in steps or pad.layer.value != 0:
        return None
    before, after = (
        [graph.specs[t].dtype for t in (n.inputs[0], *n.outputs)] for n in (first, last)
    )
    return pad if before == after and before[0].itemsize <= 2 else None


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
    if isinstance(node.layer, Pool) and node.layer.padding_mode == "ignore":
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
    if old.is_extreme:
        is_neutral = pad.value == neutral(old.kind)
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
    of_padding = geometry.initial if geometry.is_extreme else 0
    return geometry.empty == of_padding or all(map(_always_meets_data, geometry.axes))


def _always_meets_data(axis: Axis) -> bool:
    last_start = (axis.outputs - 1) * axis.stride - axis.before
    return axis.before < axis.span and last_start < axis.size and axis.dilation <= axis.size


def _summed(pad: PadKernel, layout: Layout, axes: Sequence[Axis | Slide]) -> Pads | None:
    """The pad's widths plus the window's own, if both only add cells around the image."""
    batch, channels, *space = layout.logical(pad.widths, (0, 0))
    if any((*batch, *channels)) or any(axis.before < 0 or axis.after < 0 for axis in axes):
        return None
    pairs = list(zip(space, axes, strict=True))
    if len(pairs) > MOST_WINDOWS and any(any(own) and not axis.has_window for own, axis in pairs):
        return None  # padding gives an axis a window, and few may have one
    return tuple((before + axis.before, after + axis.after) for (before, after), axis in pairs)
