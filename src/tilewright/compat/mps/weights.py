"""Convolution descriptors, and the reading of the weights that they describe."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tilewright import post
from tilewright.compat._members import member
from tilewright.compat.mps.data_sources import ask
from tilewright.compat.mps.devices import instance
from tilewright.compat.mps.enums import (
    MPSCNNNeuronType,
    MPSCNNWeightsQuantizationType,
    MPSDataType,
)
from tilewright.compat.mps.images import values_in
from tilewright.compat.mps.neurons import MPSCNNNeuron, MPSNNNeuronDescriptor
from tilewright.compat.mps.regions import positive
from tilewright.compat.mps.resources import numbers_in
from tilewright.compat.mps.settings import as_epsilon, as_float32
from tilewright.errors import ArgumentError, DTypeError, ShapeError
from tilewright.functions.elementwise import elementwise
from tilewright.functions.normalization import batch_norm
from tilewright.operations.elements import FLOAT32
from tilewright.operations.intake import Array
from tilewright.operations.specs import Shape

_Quantization = MPSCNNWeightsQuantizationType


class _Normalization(NamedTuple):
    mean: Array
    variance: Array
    scale: Array | None
    shift: Array | None
    epsilon: float


@dataclass(slots=True)
class MPSCNNConvolutionDescriptor:
    """The sizes of a convolution, and what follows it. A kernel checks and copies it when made."""

    kernel_width: int = 3
    kernel_height: int = 3
    input_feature_channels: int = 1
    output_feature_channels: int = 1
    neuron_filter: MPSCNNNeuron | None = None  # the older way to give a neuron, which wins
    _: KW_ONLY
    stride_in_pixels_x: int = 1
    stride_in_pixels_y: int = 1
    dilation_rate_x: int = 1
    dilation_rate_y: int = 1
    groups: int = 1
    fused_neuron_descriptor: MPSNNNeuronDescriptor = field(default_factory=MPSNNNeuronDescriptor)
    _normalization: _Normalization | None = field(default=None, init=False, repr=False)

    @property
    def neuron(self) -> MPSCNNNeuron | None:
        return self.neuron_filter

    @neuron.setter
    def neuron(self, value: MPSCNNNeuron | None) -> None:
        self.neuron_filter = value

    def set_neuron_type(
        self,
        neuron_type: MPSCNNNeuronType | str,
        parameter_a: float | None = None,
        parameter_b: float | None = None,
    ) -> None:
        descriptor = MPSNNNeuronDescriptor(neuron_type, parameter_a, parameter_b)
        self.neuron_filter, self.fused_neuron_descriptor = None, descriptor

    def set_neuron_to_prelu(self, parameters_a: Any) -> None:
        descriptor = MPSNNNeuronDescriptor.prelu(parameters_a)
        self.neuron_filter, self.fused_neuron_descriptor = None, descriptor

    def set_batch_normalization_parameters_for_inference(
        self, mean: Any, variance: Any, gamma: Any, beta: Any, epsilon: float
    ) -> None:
        """Normalize the result before the neuron. That is folded into the weights and the bias."""
        if mean is None or variance is None:
            raise ArgumentError("a convolution's batch normalization needs a mean and a variance")
        shape = (positive("output_feature_channels", self.output_feature_channels),)
        self._normalization = _Normalization(
            floats("mean", mean, shape),
            floats("variance", variance, shape),
            None if gamma is None else floats("gamma", gamma, shape),
            None if beta is None else floats("beta", beta, shape),
            as_epsilon("epsilon", epsilon),
        )

    def _neuron(self) -> MPSNNNeuronDescriptor:
        if self.neuron_filter is None:
            return self.fused_neuron_descriptor
        return instance(MPSCNNNeuron, "neuron_filter", self.neuron_filter).fused_neuron_descriptor


class MPSCNNDepthWiseConvolutionDescriptor(MPSCNNConvolutionDescriptor):
    """Each input channel has filters of its own. The weights are [output][row][column]."""

    __slots__ = ()

    @property
    def channel_multiplier(self) -> int:
        outputs = positive("output_feature_channels", self.output_feature_channels)
        inputs = positive("input_feature_channels", self.input_feature_channels)
        if outputs % inputs:
            raise ShapeError(
                f"a depthwise convolution of {inputs} channels cannot give {outputs}: "
                "output_feature_channels must be a multiple of input_feature_channels"
            )
        return outputs // inputs


def floats(name: str, value: Any, shape: Shape) -> Array:
    """A float32 copy of what MPS takes as a pointer to floats."""
    return as_float32(name, numbers_in(name, value, FLOAT32, shape))


def read_weights(
    name: str, source: object, descriptor: MPSCNNConvolutionDescriptor, shape: Shape
) -> tuple[Array, Array | None]:
    """The weights, of the given shape, and the bias of a data source that is loaded."""
    kind = member(MPSDataType, f"{name}: data_type", ask(source, "data_type", "float32"))
    label = f"{name}: the array of weights, as (outputs, height, width, inputs of a group),"
    w = numbers_in(label, ask(source, "weights"), np.dtype(kind.name), shape)
    if (kind is MPSDataType.uint8) != (w.dtype == np.uint8):
        raise DTypeError(f"{name}: the weights have type {w.dtype}, but data_type is {kind.name}")
    w = _dequantized(name, source, w) if kind is MPSDataType.uint8 else as_float32(label, w)
    bias = ask(source, "bias_terms")
    bias = None if bias is None else floats(f"{name}: bias_terms", bias, shape[:1])
    if (given := descriptor._normalization) is None:
        return w, bias
    zeros = np.zeros(shape[0], FLOAT32)
    scaling = given._replace(mean=zeros, shift=None)._asdict()
    biases = (zeros if bias is None else bias)[None]
    return batch_norm(w, axis=0, **scaling).y, batch_norm(biases, **given._asdict()).y[0]


def _dequantized(name: str, source: object, steps: Array) -> Array:
    stated = ask(source, "weights_quantization_type", _Quantization.none)
    kind = member(_Quantization, f"{name}: weights_quantization_type", stated)
    table = None if kind is _Quantization.linear else ask(source, "lookup_table_for_uint8_kernel")
    if table is not None:
        chosen: Array = floats(f"{name}: the lookup table", table, (256,))[steps]
        return chosen
    ranges = None if kind is _Quantization.lookup_table else ask(source, "ranges_for_uint8_kernel")
    if ranges is None:
        raise ArgumentError(
            f"{name}: weights of uint8 need the ranges_for_uint8_kernel or the "
            f"lookup_table_for_uint8_kernel that weights_quantization_type ({kind.name}) allows"
        )
    low, high = floats(f"{name}: the ranges", ranges, (len(steps), 2)).T[..., None, None, None]
    lengths = elementwise(high, post.add(low, -1))
    scaled: Array = elementwise(values_in(steps), [post.multiply(lengths), post.add(low)])
    return scaled
