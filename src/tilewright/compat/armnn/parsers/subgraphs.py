"""The subgraphs of a TFLite file as layers. Importing this needs the `tflite` package."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import tflite
from flatbuffers import flexbuffers  # type: ignore[import, unused-ignore]

from tilewright.compat.armnn.descriptors import DetectionPostProcessDescriptor
from tilewright.compat.armnn.enums import DataType
from tilewright.compat.armnn.infos import TensorInfo
from tilewright.compat.armnn.network import INetwork
from tilewright.compat.armnn.parsers.base import Binding, add_graph, add_output, info_of
from tilewright.compat.armnn.slots import IOutputSlot
from tilewright.compat.armnn.tensors import ConstTensor
from tilewright.errors import FormatError, UnsupportedError
from tilewright.graph import Graph, Model, layers
from tilewright.graph.structure import Node
from tilewright.graph.tflite import importer, parsing
from tilewright.graph.tflite.parsing import File, Operator, Tensor

_MOST_SUBGRAPHS = 256  # a binding's id is its tensor's index times this, plus its subgraph's
_DETECTION = "custom operator 'TFLite_Detection_PostProcess'"
# For each member of the descriptor: its key among the operator's options, and how to read that.
_DETECTION_OPTIONS = {
    "m_MaxDetections": ("max_detections", "AsInt"),
    "m_MaxClassesPerDetection": ("max_classes_per_detection", "AsInt"),
    "m_DetectionsPerClass": ("detections_per_class", "AsInt"),
    "m_NmsScoreThreshold": ("nms_score_threshold", "AsFloat"),
    "m_NmsIouThreshold": ("nms_iou_threshold", "AsFloat"),
    "m_NumClasses": ("num_classes", "AsInt"),
    "m_UseRegularNms": ("use_regular_nms", "AsBool"),
    **{f"m_Scale{name}": (f"{name.lower()}_scale", "AsFloat") for name in "XYWH"},
}


def add_subgraphs(network: INetwork, data: bytes) -> Iterator[Sequence[Mapping[str, Binding]]]:
    """Add each subgraph of a file, and give the bindings of its inputs and of its outputs."""
    file = parsing.parse(data)
    if len(file.subgraphs) > _MOST_SUBGRAPHS:
        raise UnsupportedError(f"it has {len(file.subgraphs)} subgraphs, over {_MOST_SUBGRAPHS}")
    kinds = {operator.kind for source in file.subgraphs for operator in source.operators}
    if nesting := sorted(kinds & {"IF", "WHILE"}):
        raise UnsupportedError(
            f"it has {' and '.join(nesting)}, which a network cannot hold: use tw.load_model"
        )
    for number, source in enumerate(file.subgraphs):
        body, last = source, source.operators[-1] if source.operators else None
        # The reader has no custom operators, so it stops short of this one.
        if detection := last if last and last.kind == _DETECTION else None:
            if (len(detection.inputs), len(detection.outputs)) != (3, 4):
                raise FormatError(f"its {_DETECTION} must have 3 inputs and 4 outputs")
            others = [index for index in source.outputs if index not in detection.outputs]
            ends = [*others, *detection.inputs[:2]]
            body = source._replace(operators=source.operators[:-1], outputs=ends)
        inputs, slots = _add_body(network, file._replace(subgraphs=[body]), number)
        if detection:
            descriptor = _detection_descriptor(data, number, len(body.operators))
            slots |= _add_detection(network, descriptor, detection, source.tensors, slots)
        names = importer._named(Graph(), source.tensors, source.outputs, "output")
        yield (
            inputs,
            {n: add_output(network, n, _id(i, number), slots[i]) for n, i in names.items()},
        )


def _add_body(
    network: INetwork, file: File, number: int
) -> tuple[dict[str, Binding], dict[int, IOutputSlot]]:
    """Add a file's only subgraph. Give its inputs' bindings, and its outputs' slots by index."""
    (source,), (graph, taken, given) = file.subgraphs, importer.to_graph(file)
    graph.nodes = _with_armnn_arithmetic(graph.nodes)
    graph = Model(graph).graph({name: tensor.shape for name, tensor in taken.items()})
    inputs = {
        name: (_id(index, number), _info(graph, name, tensor))
        for (name, tensor), index in zip(taken.items(), dict.fromkeys(source.inputs), strict=True)
    }
    infos = [_info(graph, graph.outputs[name], tensor) for name, tensor in given.items()]
    slots = add_graph(network, graph, source.name, inputs, infos)
    return inputs, dict(zip(dict.fromkeys(source.outputs), slots, strict=True))


def _with_armnn_arithmetic(nodes: Sequence[Node]) -> list[Node]:
    # A pad keeps its scale and so rounds nothing, and its kernel has no choice of rounding.
    padded = {node.outputs[0] for node in nodes if isinstance(node.layer, layers.Pad)}

    def changed(node: Node) -> Node:
        if isinstance(node.layer, layers.Quantize) and node.inputs[0] not in padded:
            return replace(node, layer=replace(node.layer, rounding="armnn"))
        if isinstance(node.layer, layers.Pool):
            return replace(node, layer=replace(node.layer, convention="armnn"))
        return node

    return list(map(changed, nodes))


def _add_detection(
    network: INetwork,
    descriptor: DetectionPostProcessDescriptor,
    operator: Operator,
    tensors: Sequence[Tensor],
    slots: Mapping[int, IOutputSlot],
) -> dict[int, IOutputSlot]:
    holder, array = Graph(), (anchors := tensors[operator.inputs[2]]).array()
    constant = ConstTensor(_info(holder, holder._adopt("anchors", array), anchors), array)
    layer = network.AddDetectionPostProcessLayer(descriptor, constant, "DetectionPostProcess")
    sources = [slots[index] for index in operator.inputs[:2]]
    for position, source in enumerate(sources):
        source.Connect(layer.GetInputSlot(position))
    shapes = layer.InferOutputShapes([source.GetTensorInfo().GetShape() for source in sources])
    for slot, shape in zip(layer._outputs, shapes, strict=True):
        slot.SetTensorInfo(TensorInfo(shape, DataType.Float32))
    return dict(zip(operator.outputs, layer._outputs, strict=True))


def _detection_descriptor(data: bytes, subgraph: int, place: int) -> DetectionPostProcessDescriptor:
    members: dict[str, Any] = {}
    try:
        operator = tflite.Model.GetRootAs(data).Subgraphs(subgraph).Operators(place)
        options = flexbuffers.GetRoot(operator.CustomOptionsAsNumpy().tobytes()).AsMap
        for name, (key, reader) in _DETECTION_OPTIONS.items():
            with suppress(KeyError):
                members[name] = getattr(options[key], reader)
    except (struct.error, AttributeError, LookupError, TypeError, ValueError, OverflowError):
        raise FormatError(f"the options of its {_DETECTION} are damaged") from None
    return DetectionPostProcessDescriptor(**members)


def _info(graph: Graph, name: str, tensor: Tensor) -> TensorInfo:
    if tensor.quantization is None:
        return info_of(graph, name)
    scales, offsets, _ = tensor.quantization
    if scales.size != 1 or offsets.size != 1:
        raise UnsupportedError(f"{tensor.name!r} has {scales.size} scales, but a binding has one")
    return info_of(graph, name, scales.item(), offsets.item())


def _id(tensor: int, subgraph: int) -> int:
    return tensor * _MOST_SUBGRAPHS + subgraph
