"""Takes views of the integers instead of the real numbers, so that kernels meet the integers."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from tilewright.graph.layers.base import View
from tilewright.graph.layers.quantization import Dequantize
from tilewright.graph.rewrites.fold_constants import Folder
from tilewright.graph.rewrites.quantizations import product_inputs
from tilewright.graph.structure import Graph, Node, compact
from tilewright.symbolic.traces import is_symbolic


def delay_dequantize(graph: Graph) -> Graph:
    if not any(isinstance(node.layer, Dequantize) for node in graph.nodes):
        return graph
    folder, decoders = Folder(graph._restarted(), product_inputs(graph)), dict[str, Node]()
    for node in graph.nodes:
        is_viewed = isinstance(node.layer, View) and node.outputs[0] in graph.specs
        decoder = decoders.get(node.inputs[0]) if is_viewed else None
        for step in (decoder and _swapped(folder.graph, decoder, node)) or [node]:
            if isinstance(step.layer, Dequantize):
                decoders[step.outputs[0]] = step
            folder.append(step)
    return folder.finish()


def _swapped(graph: Graph, decoder: Node, node: Node) -> list[Node] | None:
    (q, *parameters), view = decoder.inputs, node.layer
    assert isinstance(view, View)
    if not graph.constants.keys() >= {*parameters}:
        return None
    shape, numbers = graph.specs[decoder.outputs[0]].shape, [graph.constants[t] for t in parameters]
    if all(array.size == 1 for array in numbers):
        scales, zero_points = ([array.reshape(())] * len(node.outputs) for array in numbers)
    elif is_symbolic((shape, view)):
        return None
    else:
        scales, zero_points = (
            [compact(seen) for seen in view.view(np.broadcast_to(array, shape))]
            for array in numbers
        )
    if any(array.squeeze().ndim > 1 for array in (*scales, *zero_points)):
        return None  # no kernel takes numbers that vary along several axes
    pieces = tuple(graph._fresh(node.name) for _ in node.outputs)
    nodes = [replace(node, inputs=(q,), outputs=pieces)]
    for result, piece, *arrays in zip(node.outputs, pieces, scales, zero_points, strict=True):
        names = (graph._adopt(decoder.name, array) for array in arrays)
        nodes.append(replace(decoder, inputs=(piece, *names), outputs=(result,)))
    return nodes
