"""The parser of ONNX files."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from tilewright.compat.armnn.errors import expect
from tilewright.compat.armnn.infos import TensorShape
from tilewright.compat.armnn.network import INetwork
from tilewright.compat.armnn.parsers.base import (
    Binding,
    add_graph,
    add_output,
    binding_of,
    info_of,
    reading,
)
from tilewright.errors import ArgumentError
from tilewright.graph import loading
from tilewright.graph.structure import Input
from tilewright.operations.specs import Shape


class IOnnxParser:
    """Reads ONNX files, and tells the bindings of the one that it read last."""

    def __init__(self) -> None:
        self._inputs: dict[str, Binding] = {}
        self._outputs: dict[str, Binding] = {}

    def CreateNetworkFromBinaryFile(
        self,
        graphFile: str | os.PathLike[str],
        inputShapes: Mapping[str, TensorShape | Sequence[int]] | None = None,
    ) -> INetwork:
        """The network of a file. An open first axis has the size 1, unless a shape is given."""
        given = {} if inputShapes is None else expect("inputShapes", inputShapes, dict)
        shapes, network = {n: tuple(TensorShape(shape)) for n, shape in given.items()}, INetwork()
        with reading(graphFile) as path:
            model = loading.load(path)
            rest = {n: _usual_shape(n, x) for n, x in model.inputs.items() if n not in shapes}
            graph = model.graph(shapes | rest)
            inputs = {name: (i, info_of(graph, name)) for i, name in enumerate(graph.inputs)}
            infos = [info_of(graph, tensor) for tensor in graph.outputs.values()]
            slots = zip(
                graph.outputs, add_graph(network, graph, path.name, inputs, infos), strict=True
            )
        self._inputs = inputs
        self._outputs = {n: add_output(network, n, i, slot) for i, (n, slot) in enumerate(slots)}
        return network

    def GetNetworkInputBindingInfo(self, name: str) -> Binding:
        return binding_of("input", self._inputs, name)

    def GetNetworkOutputBindingInfo(self, name: str) -> Binding:
        return binding_of("output", self._outputs, name)


def _usual_shape(name: str, declared: Input) -> Shape:
    if declared.shape is None or not all(isinstance(size, int) for size in declared.shape[1:]):
        raise ArgumentError(f"input {name!r} is {declared}, so inputShapes must give its shape")
    return tuple(size if isinstance(size, int) else 1 for size in declared.shape)
