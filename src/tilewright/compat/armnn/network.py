"""Networks under construction."""

from __future__ import annotations

from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np

from tilewright.compat.armnn import descriptors
from tilewright.compat.armnn.backends import enabled_bias
from tilewright.compat.armnn.errors import (
    InvalidArgumentException,
    LayerValidationException,
    expect,
)
from tilewright.compat.armnn.infos import TensorInfo
from tilewright.compat.armnn.slots import IConnectableLayer
from tilewright.compat.armnn.steps import LayerType, Step, new_guid
from tilewright.compat.armnn.structs import as_int32
from tilewright.compat.armnn.tensors import ConstTensor
from tilewright.graph.limits import MOST_LAYERS


class INetwork:
    """Layers to connect and give to `Optimize`. Each copies its descriptor and its constants."""

    def __init__(self) -> None:
        self._layers: dict[str, IConnectableLayer] = {}  # by the keys of their steps

    def AddInputLayer(self, id: int, name: str | None = None) -> IConnectableLayer:
        return self._add(LayerType.Input, name, binding=as_int32("the id of an input", id))

    def AddOutputLayer(self, id: int, name: str | None = None) -> IConnectableLayer:
        return self._add(LayerType.Output, name, binding=as_int32("the id of an output", id))

    def AddPooling2dLayer(
        self, pooling2dDescriptor: descriptors.Pooling2dDescriptor, name: str | None = None
    ) -> IConnectableLayer:
        return self._add(LayerType.Pooling2d, name, pooling2dDescriptor)

    def AddPadLayer(
        self, padDescriptor: descriptors.PadDescriptor, name: str | None = None
    ) -> IConnectableLayer:
        return self._add(LayerType.Pad, name, padDescriptor)

    def AddConvolution2dLayer(
        self,
        convolution2dDescriptor: descriptors.Convolution2dDescriptor,
        weights: ConstTensor,
        biases: ConstTensor | None = None,
        name: str | None = None,
    ) -> IConnectableLayer:
        constants = [weights, *enabled_bias(convolution2dDescriptor, biases)]
        return self._add(LayerType.Convolution2d, name, convolution2dDescriptor, constants)

    def AddDepthwiseConvolution2dLayer(
        self,
        convolution2dDescriptor: descriptors.DepthwiseConvolution2dDescriptor,
        weights: ConstTensor,
        biases: ConstTensor | None = None,
        name: str | None = None,
    ) -> IConnectableLayer:
        constants = [weights, *enabled_bias(convolution2dDescriptor, biases)]
        return self._add(LayerType.DepthwiseConvolution2d, name, convolution2dDescriptor, constants)

    def AddBatchNormalizationLayer(
        self,
        desc: descriptors.BatchNormalizationDescriptor,
        mean: ConstTensor,
        variance: ConstTensor,
        beta: ConstTensor,
        gamma: ConstTensor,
        name: str | None = None,
    ) -> IConnectableLayer:
        return self._add(LayerType.BatchNormalization, name, desc, [mean, variance, beta, gamma])

    def AddMeanLayer(
        self, meanDescriptor: descriptors.MeanDescriptor, name: str | None = None
    ) -> IConnectableLayer:
        return self._add(LayerType.Mean, name, meanDescriptor)

    def AddActivationLayer(
        self, activationDescriptor: descriptors.ActivationDescriptor, name: str | None = None
    ) -> IConnectableLayer:
        return self._add(LayerType.Activation, name, activationDescriptor)

    def AddAdditionLayer(self, name: str | None = None) -> IConnectableLayer:
        return self._add(LayerType.Addition, name)

    def AddQuantizeLayer(self, name: str | None = None) -> IConnectableLayer:
        return self._add(LayerType.Quantize, name)

    def AddDequantizeLayer(self, name: str | None = None) -> IConnectableLayer:
        return self._add(LayerType.Dequantize, name)

    def _add(
        self,
        kind: LayerType,
        name: str | None,
        descriptor: Any = None,
        constants: Sequence[Any] = (),
        binding: int | None = None,
    ) -> IConnectableLayer:
        label = f"a constant of a {kind.name} layer"
        tensors = [expect(label, tensor, ConstTensor) for tensor in constants]
        step = Step(
            kind,
            kind.copy_of(descriptor),
            inputs=tuple(TensorInfo(tensor.GetInfo()) for tensor in tensors),
            name="" if name is None else expect("the name of a layer", name, str),
            constants=tuple(np.array(t._array(label), t.GetInfo()._dtype) for t in tensors),
            binding=binding,
            guid=new_guid(),
        )
        if step.key in self._layers:
            raise InvalidArgumentException(f"an {kind.name} layer already exists with id {binding}")
        if len(self._layers) >= MOST_LAYERS:
            raise InvalidArgumentException(f"a network has at most {MOST_LAYERS:,} layers")
        layer = self._layers[step.key] = IConnectableLayer(self, step)
        return layer

    def _steps(self) -> list[Step]:
        """Snapshots of the layers, each after those that it reads."""
        steps = {key: layer._snapshot() for key, layer in self._layers.items()}
        sorter = TopologicalSorter({key: step.sources for key, step in steps.items()})
        try:
            return [steps[key] for key in sorter.static_order()]
        except CycleError as error:
            raise LayerValidationException(f"{steps[error.args[1][0]]} is in a cycle") from None
