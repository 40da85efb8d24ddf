"""An ONNX backend: `prepare(model).run(inputs)`, `run_model`, `run_node` and `supports_device`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, helper
from onnx.backend.base import BackendRep, namedtupledict

from tilewright.errors import ArgumentError, Error, UnsupportedError
from tilewright.graph.loading import load
from tilewright.graph.model import Model
from tilewright.graph.onnx.importer import NEWEST_OPSET
from tilewright.planning.lookup import find_engine

__all__ = ["PreparedModel", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class PreparedModel(BackendRep):
    """A `Model` behind ONNX's interface."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._outputs = namedtupledict("Outputs", model.outputs)

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        """The outputs, by position or by name, from a list of inputs, a dict or one array."""
        if isinstance(inputs, list | tuple):
            names = list(self.model.inputs)
            if len(inputs) != len(names):
                raise ArgumentError(f"run: the model takes {names}, got {len(inputs)} inputs")
            inputs = dict(zip(names, inputs, strict=True))
        return self._outputs(*self.model.run(inputs).values())


def prepare(model: Any, device: str = "CPU", **options: Any) -> PreparedModel:
    """Load a `ModelProto`, or whatever else `tw.load_model` takes, for a device.

    The option `algorithm` is as in `tw.load_model`, here and in `run_model` and `run_node`.
    """
    return PreparedModel(load(model, _engine_name(device), options.get("algorithm")))


def run_model(model: Any, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
    """Prepare a model and run it once."""
    return prepare(model, device, **options).run(inputs)


def run_node(
    node: NodeProto, inputs: Sequence[Any] | Mapping[str, Any], device: str = "CPU", **options: Any
) -> tuple[Any, ...]:
    """Run one node, in the newest opset or in `opset_version`."""
    if not isinstance(inputs, Mapping):
        inputs = dict(zip(filter(None, node.input), inputs, strict=True))
    arrays = {name: np.asarray(value) for name, value in inputs.items()}
    declared = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(a.dtype), a.shape)
        for name, a in arrays.items()
    ]
    results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    opset = helper.make_opsetid("", options.get("opset_version", NEWEST_OPSET))
    graph = helper.make_graph([node], "node", declared, results)
    return run_model(helper.make_model(graph, opset_imports=[opset]), arrays, device, **options)


def is_compatible(model: Any, device: str = "CPU", **options: Any) -> bool:
    """Whether every operator of a model is supported."""
    try:
        prepare(model, device)
    except UnsupportedError:
        return False
    return True


def supports_device(device: str) -> bool:
    """Whether "CPU" or "CUDA" can be used here."""
    try:
        find_engine(_engine_name(device))
    except Error:
        return False
    return True


def _engine_name(device: str) -> str:
    return str(device).lower().removesuffix(":0")
