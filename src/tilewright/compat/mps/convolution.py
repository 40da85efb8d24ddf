"""Convolution, its transpose, and the fully connected layer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

from tilewright.compat._members import member
from tilewright.compat.mps import images
from tilewright.compat.mps import padding as policies
from tilewright.compat.mps.data_sources import MPSCNNConvolutionDataSource
from tilewright.compat.mps.devices import MTLBuffer, MTLCommandBuffer, MTLDevice, instance, sole
from tilewright.compat.mps.encoding import Argument, Encoder
from tilewright.compat.mps.enums import (
    MPSCNNConvolutionFlags,
    MPSNNConvolutionAccumulatorPrecisionOption,
    MPSNNPaddingMethod,
)
from tilewright.compat.mps.images import MPSImage, MPSImageDescriptor
from tilewright.compat.mps.neurons import Fused
from tilewright.compat.mps.regions import MPSOffset
from tilewright.compat.mps.settings import Setting
from tilewright.compat.mps.weighted import Dense, Transposed, Weighted
from tilewright.compat.mps.weights import (
    MPSCNNConvolutionDescriptor,
)
from tilewright.compat.mps.windows import ForwardKernel, MPSNNGradientState
from tilewright.errors import ArgumentError, ShapeError
from tilewright.lazy import lazy
from tilewright.operations.convolution import Conv, ConvTranspose
from tilewright.operations.elements import FLOAT32
from tilewright.operations.intake import Array
from tilewright.operations.matmul import Matmul
from tilewright.operations.operation import Operation
from tilewright.operations.specs import TensorSpec
from tilewright.operations.windows import extent

_Precision = MPSNNConvolutionAccumulatorPrecisionOption


class MPSCNNConvolutionGradientState(MPSNNGradientState):
    """The gradients of the weights and the biases, in float32, summed over all that use it."""

    source_width: int | None = None
    source_height: int | None = None

    def __init__(self, kernel: _Convolution) -> None:
        super().__init__(kernel)
        self.convolution = kernel
        self._shape = kernel._weights_shape
        self._writer: MTLCommandBuffer | None = None  # the first command buffer to fill it

    @lazy
    def gradient_for_weights(self) -> MTLBuffer:
        return self.convolution.device.make_buffer(math.prod(self._shape) * FLOAT32.itemsize)

    @lazy
    def gradient_for_biases(self) -> MTLBuffer:
        return self.convolution.device.make_buffer(self._shape[0] * FLOAT32.itemsize)

    def _note(self, kernel: ForwardKernel, source: MPSImage) -> None:
        super()._note(kernel, source)
        self.source_width, self.source_height = source.width, source.height


class MPSCNNConvolutionTransposeGradientState(MPSCNNConvolutionGradientState):
    @property
    def convolution_transpose(self) -> _Convolution:
        return self.convolution


class _Convolution(Weighted, Fused, ForwardKernel):
    accumulator_precision_option = Setting(partial(member, _Precision), _Precision.float)

    _state_class = MPSCNNConvolutionGradientState

    def _describe(self, descriptor: MPSCNNConvolutionDescriptor) -> None:
        super()._describe(descriptor)
        self._take_neuron(descriptor._neuron())

    def _settle(self) -> None:
        super()._settle()
        self._check_slopes(self.neuron_slopes, self.output_feature_channels)

    def _sample(self) -> Operation:
        return Conv(TensorSpec((1, 4, 2, 2)), TensorSpec((4, 4, 1, 1)))

    def _sources(self, *pixels: Array) -> list[Array]:
        return [self._inputs(*super()._sources(*pixels))]

    def _constants(self) -> Sequence[Argument]:
        return self._prepared, self.bias_terms, self.neuron_slopes

    def _result_channels(self, *sources: Array) -> int:
        return self.output_feature_channels


class MPSCNNConvolution(_Convolution):
    """Filters, then a bias and a neuron. The weights come from a data source, or as they are."""

    _kind = "conv"

    def __init__(
        self,
        device: MTLDevice,
        weights: MPSCNNConvolutionDataSource | MPSCNNConvolutionDescriptor | None = None,
        kernel_weights: Any = None,
        bias_terms: Any = None,
        flags: MPSCNNConvolutionFlags | str = MPSCNNConvolutionFlags.none,
        *,
        convolution_descriptor: MPSCNNConvolutionDescriptor | None = None,
    ) -> None:
        member(MPSCNNConvolutionFlags, f"{self._name}: flags", flags)
        first = sole(self._name, weights=weights, convolution_descriptor=convolution_descriptor)
        is_descriptor = isinstance(first, MPSCNNConvolutionDescriptor)
        if not is_descriptor and kernel_weights is None and bias_terms is None:
            super().__init__(device, first)
            return
        source = SimpleNamespace(descriptor=first, weights=kernel_weights, bias_terms=bias_terms)
        super().__init__(device, source)
        self._data_source = None

    def _fill(self, encoder: Encoder, target: Array, source: Array, *constants: Any) -> None:
        w, bias, slopes = constants
        x = images.read(encoder, source, images.precision(source, target))
        before = self._before(self.offset[1::-1])
        window = self._window(before, x.shape[1:3], target.shape[1:3], self.edge_mode)
        operation = Conv(x, w, bias, post_ops=self._post_ops(slopes), **window)
        encoder.add(operation, x, *constants, into=[images.values_in(target)])


class MPSCNNFullyConnected(Dense, MPSCNNConvolution):
    """A convolution with one window, which is the whole source. It ignores the offset's x and y."""

    _kind = "matmul"
    padding = Setting[Any](
        policies.as_padding, MPSNNPaddingMethod.size_valid_only, is_recorded=False
    )

    def _arranged(self, w: Array) -> Array:
        return w.reshape(len(w), -1).T

    def _sample(self) -> Operation:
        return Matmul(TensorSpec((2, 4)), TensorSpec((4, 4)))

    def _result_sizes(self, sizes: Sequence[int]) -> Sequence[int]:
        return 1, 1

    def _gradient_settings(self) -> dict[str, Any]:
        pixel = self.clip_rect.size._replace(width=1, height=1)
        return super()._gradient_settings() | {"source_size": pixel}

    def _fill(self, encoder: Encoder, target: Array, source: Array, *constants: Any) -> None:
        if target.shape[1:3] != (1, 1):
            raise ShapeError(
                f"{self._name} writes one pixel, but clip_rect leaves (height, width) "
                f"{target.shape[1:3]} of the destination"
            )
        w, bias, slopes = constants
        x = self._flattened(encoder, source, images.precision(source, target))
        operation = Matmul(x, w, bias, post_ops=self._post_ops(slopes))
        encoder.add(operation, x, *constants, into=[images.values_in(target[:, 0, 0])])


class MPSCNNConvolutionTranspose(Transposed, _Convolution):
    """A convolution of the source with stride - 1 zeros between its pixels."""

    _kind = "conv_transpose"
    _state_class = MPSCNNConvolutionTransposeGradientState

    def encode(
        self,
        command_buffer: MTLCommandBuffer,
        source_image: Any,
        destination_image: Any = None,
        destination_state: Any = None,
        *,
        convolution_gradient_state: Any = None,
    ) -> MPSImage:
        """Add the work, and return the destination, given or new. A state may precede that.

        With the state of a convolution, it takes that one's destination back to its source.
        """
        if type(destination_image) is MPSCNNConvolutionGradientState:
            convolution_gradient_state, destination_image = destination_image, destination_state
            destination_state = None
        if convolution_gradient_state is None:
            return super().encode(
                command_buffer, source_image, destination_image, destination_state
            )
        name = f"{self._name}: convolution_gradient_state"
        state = instance(MPSCNNConvolutionGradientState, name, convolution_gradient_state)
        if state.source_width is None or state.source_height is None:
            raise ArgumentError(f"{name} has seen no source; pass it to the convolution's encode")
        before = state.convolution._before(state._settings["secondary_offset"][1::-1])
        top, left = (at - (span - 1) // 2 for at, span in zip(before, self._spans, strict=True))
        undoing = _Undoing(top, left, state.source_height, state.source_width)
        twin = self._twin({"padding": undoing, **undoing.settings(self)})
        return ForwardKernel.encode(
            twin, command_buffer, source_image, destination_image, destination_state
        )

    def _gradient_settings(self) -> dict[str, Any]:
        shifts = {"kernel_offset_x": self.kernel_offset_x, "kernel_offset_y": self.kernel_offset_y}
        return super()._gradient_settings() | shifts

    def _result_sizes(self, sizes: Sequence[int]) -> Sequence[int]:
        growth = policies.growth(self._sizing_method())
        axes = zip(sizes, self._strides, self._spans, strict=True)
        return [extent(size, stride, 1) + growth * (span - 1) for size, stride, span in axes]

    def _result_settings(self, *sources: Array) -> dict[str, Any]:
        return self._placement("offset", self.offset)

    def _fill(self, encoder: Encoder, target: Array, source: Array, *constants: Any) -> None:
        w, bias, slopes = constants
        x = images.read(encoder, source, images.precision(source, target))
        window = self._adjoint_window(self.offset, self.edge_mode, source, target)
        operation = ConvTranspose(x, w, bias, post_ops=self._post_ops(slopes), **window)
        encoder.add(operation, x, *constants, into=[images.values_in(target)])


class _Undoing(NamedTuple):
    """The padding policy of a transposed convolution that undoes a convolution."""

    top: int
    left: int
    height: int
    width: int

    def settings(self, kernel: MPSCNNConvolutionTranspose) -> dict[str, Any]:
        offset = MPSOffset(z=kernel.offset.z)
        return {"offset": offset, "kernel_offset_y": self.top, "kernel_offset_x": self.left}

    def padding_method(self) -> MPSNNPaddingMethod:
        return MPSNNPaddingMethod.custom

    def destination_image_descriptor(
        self, sources: Any, states: Any, kernel: Any, suggested: MPSImageDescriptor
    ) -> MPSImageDescriptor:
        kernel._assign(**self.settings(kernel))
        return replace(suggested, height=self.height, width=self.width)
