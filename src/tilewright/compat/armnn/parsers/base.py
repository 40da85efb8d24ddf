"""From the graph of a file to a layer of a network, with a `TensorInfo` for each of its ends."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from tilewright.compat.armnn.enums import DataType
from tilewright.compat.armnn.errors import ParseException, WrongTypeError, as_armnn_errors, expect
from tilewright.compat.armnn.infos import NUMPY_TYPES, QUANTIZED, TensorInfo
from tilewright.compat.armnn.network import INetwork
from tilewright.compat.armnn.slots import IOutputSlot
from tilewright.compat.armnn.steps import Step, new_guid
from tilewright.compat.armnn.translation import inline
from tilewright.errors import FormatError, UnsupportedError
from tilewright.graph import Graph, layers
from tilewright.operations.parameters import show
from tilewright.operations.specs import Shape, TensorSpec

Binding: TypeAlias = tuple[int, TensorInfo]

# Of the two types of int8, the later one is the general one. Arm NN's parsers narrow int64.
_TYPES = {dtype: kind for kind, dtype in NUMPY_TYPES.items()} | {
    np.dtype(np.int64): DataType.Signed32
}


@contextmanager
def reading(file: Any) -> Iterator[Path]:
    """Makes whatever is wrong with a file a `RuntimeError` that names it."""
    if not isinstance(file, str | os.PathLike):
        raise WrongTypeError(f"CreateNetworkFromBinaryFile takes a path, got {show(file)}")
    with as_armnn_errors(f"cannot parse {os.fspath(file)!r}"):
        if not (path := Path(file)).is_file():
            raise FormatError("there is no such file")
        try:
            yield path
        except OSError as error:
            raise FormatError(str(error)) from None


def info_of(graph: Graph, tensor: str, scale: float = 0.0, offset: int = 0) -> TensorInfo:
    """Arm NN's description of a tensor. Integers without a scale stand for themselves."""
    if (spec := graph.specs.get(tensor)) is None:
        raise UnsupportedError(
            f"the shape of {tensor!r} depends on values, which only tw.load_model allows"
        )
    if (kind := _TYPES.get(spec.dtype)) is None:
        raise UnsupportedError(f"{tensor!r} has type {spec.dtype}, which Arm NN lacks")
    return TensorInfo(spec.shape or (1,), kind, scale or float(kind in QUANTIZED), offset)


def add_graph(
    network: INetwork,
    graph: Graph,
    name: str,
    inputs: Mapping[str, Binding],
    outputs: Sequence[TensorInfo],
) -> list[IOutputSlot]:
    """Add a graph of known shapes and an input layer for each of its inputs. Give its slots."""
    whole = Graph()

    def converted(x: str, shape: Shape, dtype: Any) -> str:
        spec: TensorSpec = whole.specs[x]
        x = x if spec.shape == shape else whole.add(layers.Reshape(shape), x)
        return x if spec.dtype == dtype else whole.add(layers.Cast(dtype.name), x)

    given = [whole.input(key, info._sizes, info._dtype) for key, (_, info) in inputs.items()]
    taken = [converted(x, graph.specs[x].shape, graph.specs[x].dtype) for x in given]
    for key, y, info in zip(graph.outputs, inline(whole, graph, taken), outputs, strict=True):
        whole.output(converted(y, info._sizes, info._dtype), key)
    step = Step("PreCompiled", name=name, guid=new_guid(), graph=whole)
    layer = network._add(step, (len(inputs), len(outputs)))
    for index, (key, (number, info)) in enumerate(inputs.items()):
        slot = network.AddInputLayer(number, key).GetOutputSlot(0)
        slot.SetTensorInfo(info)
        slot.Connect(layer.GetInputSlot(index))
    for index, info in enumerate(outputs):
        layer.GetOutputSlot(index).SetTensorInfo(info)
    return list(layer._outputs)


def add_output(network: INetwork, name: str, number: int, slot: IOutputSlot) -> Binding:
    slot.Connect(network.AddOutputLayer(number, name).GetInputSlot(0))
    return number, slot.GetTensorInfo()


def binding_of(role: str, bindings: Mapping[str, Binding], name: Any) -> Binding:
    """A copy of the binding of an input or an output."""
    if expect(f"the name of an {role}", name, str) not in bindings:
        raise ParseException(f"the parsed file has no {role} {name!r}, only {list(bindings)}")
    number, info = bindings[name]
    return number, TensorInfo(info)
