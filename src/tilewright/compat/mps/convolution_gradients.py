"""The gradients of the convolutions, for their data and for their weights."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from operator import methodcaller
from typing import Any

import numpy as np

from tilewright import post
from tilewright.compat._members import member
from tilewright.compat.mps import images
from tilewright.compat.mps.convolution import (
    MPSCNNConvolutionGradientState,
    MPSCNNConvolutionTransposeGradientState,
)
from tilewright.compat.mps.devices import MTLCommandBuffer
from tilewright.compat.mps.encoding import Argument, Data, Encoder, view_of
from tilewright.compat.mps.enums import MPSCNNConvolutionGradientOption, MTLCommandBufferStatus
from tilewright.compat.mps.gradients import Given, MPSCNNGradientKernel
from tilewright.compat.mps.images import MPSImage
from tilewright.compat.mps.settings import Setting
from tilewright.compat.mps.weighted import Dense, Transposed, Weighted, adjoint_view, as_rows
from tilewright.errors import ArgumentError, ShapeError
from tilewright.operations.convolution import (
    Conv,
    ConvBackwardData,
    ConvBackwardWeights,
    WindowOptions,
)
from tilewright.operations.elements import FLOAT32
from tilewright.operations.intake import Array
from tilewright.operations.matmul import Matmul
from tilewright.operations.operation import Operation
from tilewright.operations.quantization import bare
from tilewright.operations.reduction import Reduce
from tilewright.operations.specs import TensorSpec

_Option = MPSCNNConvolutionGradientOption


class _ConvolutionGradient(Weighted, MPSCNNGradientKernel):
    """The gradient for the data is the result. Those for the weights and biases go to the state.

    As in MPS, a fused neuron is not undone: that is the work of `MPSCNNNeuronGradient`.
    """

    gradient_option = Setting(partial(member, _Option), _Option.all)

    _state_class = MPSCNNConvolutionGradientState

    @property
    def source_gradient_feature_channels(self) -> int:
        return self.output_feature_channels

    @property
    def source_image_feature_channels(self) -> int:
        return self.input_feature_channels

    def _sample(self) -> Operation:
        return ConvBackwardData(TensorSpec((1, 4, 2, 2)), TensorSpec((4, 4, 1, 1)), (1, 4, 2, 2))

    def _sources(self, *pixels: Array) -> list[Array]:
        dy, x = super()._sources(*pixels)
        return [dy, self._inputs(x)]

    def _constants(self) -> Sequence[Argument]:
        return [self._prepared]

    def _gradient_channels(self, x: Array) -> int:
        return self.output_feature_channels

    def _writes_all(self) -> bool:
        return _Option.gradient_with_data in self.gradient_option and super()._writes_all()

    def _add(self, encoder: Encoder, destination: Array, *sources: Any) -> None:
        if _Option.gradient_with_data in self.gradient_option:
            super()._add(encoder, destination, *sources)

    def _encode_with(
        self, state: Any, command_buffer: MTLCommandBuffer, result: Any, *given: Any
    ) -> MPSImage:
        if state._shape != self._weights_shape:
            raise ShapeError(
                f"{self._name} has weights of shape {self._weights_shape}, but the state is of a "
                f"convolution with {state._shape}"
            )
        with self._encoding(command_buffer):
            name = f"{self._name}: a source"
            inputs = [MPSImage._of(name, image) for image in given]
            is_wanted = _Option.gradient_with_weights_and_bias in self.gradient_option
            if is_wanted:  # first, since the destination may be one of the sources
                pixels = [image._to_read(name, command_buffer) for image in inputs]
                self._encode_sums(command_buffer, state, pixels)
            destination = self._encode(command_buffer, result, *inputs)
        if is_wanted and state._writer is None:
            state._writer = command_buffer
        return destination

    def _encode_sums(
        self,
        command_buffer: MTLCommandBuffer,
        state: MPSCNNConvolutionGradientState,
        pixels: list[Array],
    ) -> None:
        first = state._writer
        if (
            first is not None
            and first is not command_buffer
            and first.status < MTLCommandBufferStatus.committed
        ):
            raise ArgumentError(
                f"{self._name}: another command buffer fills the state, and must be committed first"
            )
        dw = state.gradient_for_weights.contents().view(FLOAT32).reshape(state._shape)
        dbias = state.gradient_for_biases.contents().view(FLOAT32)
        add = self._add_more_sums if first else self._add_first_sums
        self._record(command_buffer, add, [dw, dbias], pixels)

    def _add_first_sums(self, encoder: Encoder, dw: Array, dbias: Array, *pixels: Array) -> None:
        dy, x = self._sources(*pixels)
        first = self.offset.z
        given = self._given(dy, x, x[first : first + self._image_count(dy, x)])
        if given.dy.size:
            wide = np.promote_types(given.dtype, FLOAT32)  # float16 would round the sums
            self._sums(encoder, dw, dbias, given._replace(dtype=wide))
        else:
            for sums in (dw, dbias):
                encoder.clear(sums)

    def _add_more_sums(self, encoder: Encoder, dw: Array, dbias: Array, *pixels: Array) -> None:
        parts = [encoder.temporary(TensorSpec(sums.shape)) for sums in (dw, dbias)]
        self._add_first_sums(encoder, *parts, *pixels)
        for sums, part in zip((dw, dbias), parts, strict=True):
            encoder.map(sums, post.add(part), into=sums)

    def _sums(self, encoder: Encoder, dw: Array, dbias: Array, given: Given) -> None:
        """Add the work for the gradients of the weights, in MPS's order, and of the biases."""
        raise NotImplementedError


class MPSCNNConvolutionGradient(_ConvolutionGradient):
    """The gradients of `MPSCNNConvolution`."""

    _kind = "conv_backward"

    def _forward_window(self, given: Given) -> WindowOptions:
        before = self._before(self._centre(given))
        return self._window(before, given.x.shape[1:3], given.dy.shape[1:3], self.edge_mode)

    def _gradient(self, encoder: Encoder, into: Data | None, given: Given, *constants: Any) -> Data:
        dy, (w,) = images.read(encoder, given.dy, given.dtype), constants
        operation = ConvBackwardData(dy, w, given.x.shape, **self._forward_window(given))
        return encoder.add(operation, dy, w, into=[into])[0]

    def _sums(self, encoder: Encoder, dw: Array, dbias: Array, given: Given) -> None:
        dy, x = images.read(encoder, given.dy, given.dtype), images.values_in(given.x)
        window = self._forward_window(given)
        operation = ConvBackwardWeights(dy, x, dw.shape, with_bias=True, **window)
        encoder.add(operation, dy, x, into=[dw, dbias])


class MPSCNNFullyConnectedGradient(Dense, MPSCNNConvolutionGradient):
    """The gradients of `MPSCNNFullyConnected`."""

    _kind = "matmul_backward"

    def _arranged(self, w: Array) -> Array:
        return as_rows(w)

    def _dy(self, encoder: Encoder, given: Given) -> Data:
        """A row for each image."""
        if given.dy.shape[1:3] != (1, 1) or any(given.skipped):
            raise ShapeError(
                f"{self._name}: the gradient must be one pixel, but primary_offset and source_size "
                f"leave (height, width) {given.dy.shape[1:3]}"
            )
        return images.read(encoder, given.dy[:, 0, 0], given.dtype)

    def _gradient(self, encoder: Encoder, into: Data | None, given: Given, *constants: Any) -> Data:
        dy, (w,) = self._dy(encoder, given), constants
        if isinstance(into, np.ndarray) and into[:1].flags.c_contiguous:
            encoder.add(Matmul(dy, w), dy, w, into=[as_rows(into)])
            return into
        dx: Array = encoder.temporary(TensorSpec(given.x.shape, given.dtype))
        encoder.add(Matmul(dy, w), dy, w, into=[as_rows(dx)])
        return dx if into is None else encoder.map(dx, into=into)

    def _sums(self, encoder: Encoder, dw: Array, dbias: Array, given: Given) -> None:
        dy, x = self._dy(encoder, given), self._flattened(encoder, given.x, given.dtype)
        wide = encoder.as_type(dy, given.dtype)
        columns = view_of(bare(wide), np.transpose)
        encoder.add(Matmul(columns, x), columns, x, into=[as_rows(dw)])
        encoder.add(Reduce(wide, "sum", 0), wide, into=[dbias])

    def _first_pixel(self, x: Array, destination: Array) -> Sequence[int]:
        return self.clip_rect.origin[1::-1] if self.in_source_coordinates else (0, 0)


class MPSCNNConvolutionTransposeGradient(Transposed, _ConvolutionGradient):
    """The gradients of `MPSCNNConvolutionTranspose`."""

    _kind = "conv_transpose_backward"
    _state_class = MPSCNNConvolutionTransposeGradientState

    def _result_settings(self, *sources: Array) -> dict[str, Any]:
        return self._placement("secondary_offset", self.offset)

    def _first_pixel(self, x: Array, destination: Array) -> Sequence[int]:
        return self.clip_rect.origin[1::-1]

    def _window_on_dy(self, given: Given) -> WindowOptions:
        return self._adjoint_window(self.offset, self.edge_mode, given.x, given.dy, given.skipped)

    def _gradient(self, encoder: Encoder, into: Data | None, given: Given, *constants: Any) -> Data:
        dy, (w,) = images.read(encoder, given.dy, given.dtype), constants
        return encoder.add(Conv(dy, w, **self._window_on_dy(given)), dy, w, into=[into])[0]

    def _sums(self, encoder: Encoder, dw: Array, dbias: Array, given: Given) -> None:
        dy, x = (images.read(encoder, pixels, given.dtype) for pixels in (given.dy, given.x))
        shape = self.input_feature_channels, *self._taps, len(dw) // self._groups
        operation = ConvBackwardWeights(x, dy, shape, **self._window_on_dy(given))
        adjoint = encoder.temporary(TensorSpec(shape))
        encoder.add(operation, x, dy, into=[adjoint])
        grouped = view_of(adjoint, methodcaller("reshape", self._groups, -1, *shape[1:]))
        encoder.map(grouped, into=view_of(dw, partial(adjoint_view, groups=self._groups)))
        encoder.add(Reduce(dy, "sum", (0, 1, 2)), dy, into=[dbias])
