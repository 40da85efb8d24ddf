"""Networks under construction."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from graphlib import CycleError, TopologicalSorter
from inspect import Parameter, Signature
from typing import Any

import numpy as np

from tilewright.compat.armnn.backends import enabled_bias
from tilewright.compat.armnn.descriptors.windows import ConvolutionDescriptor
from tilewright.compat.armnn.errors import (
    InvalidArgumentException,
    LayerValidationException,
    WrongTypeError,
    expect,
)
from tilewright.compat.armnn.infos import TensorInfo
from tilewright.compat.armnn.kinds import copy_of_descriptor, slot_counts
from tilewright.compat.armnn.slots import IConnectableLayer
from tilewright.compat.armnn.steps import Step, new_guid
from tilewright.compat.armnn.structs import as_int32
from tilewright.compat.armnn.tensors import ConstTensor
from tilewright.graph.limits import MOST_LAYERS

_Adder = Callable[..., IConnectableLayer]


def _method(type: str, required: Sequence[str], optional: Sequence[str], add: _Adder) -> _Adder:
    """A method with PyArmNN's names for its parameters, which gives all of them to `add`."""
    kind = Parameter.POSITIONAL_OR_KEYWORD
    signature = Signature(
        [Parameter(name, kind) for name in ("self", *required)]
        + [Parameter(name, kind, default=None) for name in optional]
    )

    def method(*arguments: Any, **keywords: Any) -> IConnectableLayer:
        try:
            bound = signature.bind(*arguments, **keywords)
        except TypeError as error:
            raise WrongTypeError(f"Add{type}Layer: {error}") from None
        bound.apply_defaults()
        return add(*bound.args)

    method.__name__, method.__doc__ = f"Add{type}Layer", f"Add a {type} layer, and return it."
    vars(method)["__signature__"] = signature
    return method


def _adder(type: str, descriptor: str | None = None, constants: str = "") -> _Adder:
    """The method for a type of layer, from the names of its descriptor and its constants."""

    def add(network: INetwork, *arguments: Any) -> IConnectableLayer:
        given, *tensors, name = arguments if descriptor else (None, *arguments)
        return network._add(_step(type, name, given, tensors))

    return _method(type, [*filter(None, [descriptor]), *constants.split()], ["name"], add)


def _weighted_adder(type: str, descriptor: str) -> _Adder:
    """The method for a layer with weights. Without them it has slots for them, as in 24.02."""

    def add(
        network: INetwork, given: Any, weights: Any, biases: Any, name: Any
    ) -> IConnectableLayer:
        if isinstance(weights, str) and name is None:
            weights, name = None, weights
        given = copy_of_descriptor(type, given)
        if weights is not None or biases is not None:
            return network._add(_step(type, name, given, [weights, *enabled_bias(given, biases)]))
        if isinstance(given, ConvolutionDescriptor):  # there, a stride that is not set is 1
            given = replace(given, m_StrideX=given.m_StrideX or 1, m_StrideY=given.m_StrideY or 1)
        step = replace(_step(type, name, given), has_weight_slots=True)
        return network._add(step, (2 + given.m_BiasEnabled, 1))

    return _method(type, [descriptor], ["weights", "biases", "name"], add)


class INetwork:
    """Layers to connect and give to `Optimize`. Each copies its descriptor and its constants."""

    def __init__(self) -> None:
        self._layers: dict[str, IConnectableLayer] = {}  # by the keys of their steps

    def AddInputLayer(self, id: int, name: str | None = None) -> IConnectableLayer:
        return self._add(replace(_step("Input", name), binding=as_int32("an input's id", id)))

    def AddOutputLayer(self, id: int, name: str | None = None) -> IConnectableLayer:
        return self._add(replace(_step("Output", name), binding=as_int32("an output's id", id)))

    AddActivationLayer = _adder("Activation", "activationDescriptor")
    AddAdditionLayer = _adder("Addition")
    AddArgMinMaxLayer = _adder("ArgMinMax", "desc")
    AddBatchNormalizationLayer = _adder("BatchNormalization", "desc", "mean variance beta gamma")
    AddBatchToSpaceNdLayer = _adder("BatchToSpaceNd", "batchToSpaceNdDescriptor")
    AddComparisonLayer = _adder("Comparison", "comparisonDescriptor")
    AddConcatLayer = _adder("Concat", "concatDescriptor")
    AddConstantLayer = _adder("Constant", constants="input")
    AddConvolution2dLayer = _weighted_adder("Convolution2d", "convolution2dDescriptor")
    AddDepthToSpaceLayer = _adder("DepthToSpace", "depthToSpaceDescriptor")
    AddDepthwiseConvolution2dLayer = _weighted_adder(
        "DepthwiseConvolution2d", "convolution2dDescriptor"
    )
    AddDequantizeLayer = _adder("Dequantize")
    AddDetectionPostProcessLayer = _adder("DetectionPostProcess", "descriptor", "anchors")
    AddDivisionLayer = _adder("Division")
    AddElementwiseUnaryLayer = _adder("ElementwiseUnary", "elementwiseUnaryDescriptor")
    AddFillLayer = _adder("Fill", "fillDescriptor")
    AddFloorLayer = _adder("Floor")
    AddFullyConnectedLayer = _weighted_adder("FullyConnected", "fullyConnectedDescriptor")
    AddGatherLayer = _adder("Gather", "descriptor")
    AddInstanceNormalizationLayer = _adder("InstanceNormalization", "desc")
    AddL2NormalizationLayer = _adder("L2Normalization", "desc")
    AddLogSoftmaxLayer = _adder("LogSoftmax", "logSoftmaxDescriptor")
    AddMaximumLayer = _adder("Maximum")
    AddMeanLayer = _adder("Mean", "meanDescriptor")
    AddMinimumLayer = _adder("Minimum")
    AddMultiplicationLayer = _adder("Multiplication")
    AddNormalizationLayer = _adder("Normalization", "normalizationDescriptor")
    AddPadLayer = _adder("Pad", "padDescriptor")
    AddPermuteLayer = _adder("Permute", "permuteDescriptor")
    AddPooling2dLayer = _adder("Pooling2d", "pooling2dDescriptor")
    AddPreluLayer = _adder("Prelu")
    AddQuantizeLayer = _adder("Quantize")
    AddReshapeLayer = _adder("Reshape", "reshapeDescriptor")
    AddResizeLayer = _adder("Resize", "resizeDescriptor")
    AddSliceLayer = _adder("Slice", "sliceDescriptor")
    AddSoftmaxLayer = _adder("Softmax", "softmaxDescriptor")
    AddSpaceToBatchNdLayer = _adder("SpaceToBatchNd", "spaceToBatchNdDescriptor")
    AddSpaceToDepthLayer = _adder("SpaceToDepth", "spaceToDepthDescriptor")
    AddSplitterLayer = _adder("Splitter", "splitterDescriptor")
    AddStackLayer = _adder("Stack", "descriptor")
    AddStridedSliceLayer = _adder("StridedSlice", "stridedSliceDescriptor")
    AddSubtractionLayer = _adder("Subtraction")
    AddTransposeLayer = _adder("Transpose", "transposeDescriptor")
    AddTransposeConvolution2dLayer = _weighted_adder("TransposeConvolution2d", "descriptor")

    def _add(self, step: Step, slots: tuple[int, int] | None = None) -> IConnectableLayer:
        if step.key in self._layers:
            raise InvalidArgumentException(
                f"an {step.type} layer already exists with id {step.binding}"
            )
        if len(self._layers) >= MOST_LAYERS:
            raise InvalidArgumentException(f"a network has at most {MOST_LAYERS:,} layers")
        counts = slots or slot_counts(step.type, step.descriptor)
        layer = self._layers[step.key] = IConnectableLayer(self, step, *counts)
        return layer

    def _steps(self) -> list[Step]:
        """Snapshots of the layers, each after those that it reads."""
        steps = {key: layer._snapshot() for key, layer in self._layers.items()}
        owners = {tensor: key for key, step in steps.items() for tensor in step.keys}
        read = {key: [owners[tensor] for tensor in step.sources] for key, step in steps.items()}
        try:
            return [steps[key] for key in TopologicalSorter(read).static_order()]
        except CycleError as error:
            raise LayerValidationException(f"{steps[error.args[1][0]]} is in a cycle") from None


def _step(type: str, name: Any, descriptor: Any = None, constants: Sequence[Any] = ()) -> Step:
    """A step that is not connected yet. An empty constant is refused only by `Optimize`."""
    label = f"a constant of a {type} layer"
    tensors = [expect(label, tensor, ConstTensor) for tensor in constants]
    return Step(
        type,
        copy_of_descriptor(type, descriptor),
        inputs=tuple(TensorInfo(tensor.GetInfo()) for tensor in tensors),
        name="" if name is None else expect("the name of a layer", name, str),
        constants=tuple(
            np.array(t._array(label) if t.GetNumDimensions() else (), t.GetInfo()._dtype)
            for t in tensors
        ),
        guid=new_guid(),
    )
