"""What the convolutions share with their gradients: the weights, and where the windows lie."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from operator import methodcaller
from typing import Any

from tilewright.compat.mps import images
from tilewright.compat.mps import padding as policies
from tilewright.compat.mps.data_sources import MPSCNNConvolutionDataSource, ask, loaded
from tilewright.compat.mps.devices import MTLDevice, instance
from tilewright.compat.mps.encoding import Data, Encoder, view_of
from tilewright.compat.mps.enums import (
    MPSImageEdgeMode,
)
from tilewright.compat.mps.regions import MPSOffset, positive
from tilewright.compat.mps.settings import Numbers, Setting
from tilewright.compat.mps.weights import (
    MPSCNNConvolutionDescriptor,
    MPSCNNDepthWiseConvolutionDescriptor,
    read_weights,
)
from tilewright.compat.mps.windows import Dilated
from tilewright.errors import ArgumentError, ShapeError, UnsupportedError
from tilewright.operations.convolution import WindowOptions
from tilewright.operations.elements import DType
from tilewright.operations.intake import Array
from tilewright.operations.parameters import integer
from tilewright.operations.specs import Shape, TensorSpec
from tilewright.operations.windows import extent
from tilewright.runtime.routine import Prepared

_FROM_DESCRIPTOR = (
    *("kernel_width", "kernel_height", "input_feature_channels", "output_feature_channels"),
    *("stride_in_pixels_x", "stride_in_pixels_y", "dilation_rate_x", "dilation_rate_y", "groups"),
)


class Weighted(Dilated):
    """The base of the convolutions and their gradients, which hold a copy of their weights."""

    input_feature_channels = Setting(positive, 1, fixed=True)
    output_feature_channels = Setting(positive, 1, fixed=True)
    groups = Setting(positive, 1, fixed=True)
    channel_multiplier = Setting(partial(integer, least=0), 0, fixed=True)  # 0 unless depthwise
    kernel_weights = Numbers()
    bias_terms = Numbers()

    _data_source: MPSCNNConvolutionDataSource | None = None

    def __init__(self, device: MTLDevice, weights: MPSCNNConvolutionDataSource) -> None:
        super().__init__(device)
        with loaded(self._name, weights, "descriptor", "weights"):
            self._describe(descriptor := self._descriptor_of(weights))
            self._read(weights, descriptor)
            self.label = ask(weights, "label")
        self._data_source = weights

    @property
    def data_source(self) -> MPSCNNConvolutionDataSource | None:
        return self._data_source

    def reload_weights_and_biases_from_data_source(self) -> None:
        """Read the weights again. Work that is already encoded keeps the old ones."""
        if (source := self._data_source) is None:
            raise ArgumentError(f"{self._name} has no data source to reload from")
        with loaded(self._name, source):
            self._read(source, self._descriptor_of(source))

    def _descriptor_of(self, source: object) -> MPSCNNConvolutionDescriptor:
        descriptor = ask(source, "descriptor")
        return instance(MPSCNNConvolutionDescriptor, f"{self._name}: the descriptor", descriptor)

    def _describe(self, descriptor: MPSCNNConvolutionDescriptor) -> None:
        self._assign(**{name: getattr(descriptor, name) for name in _FROM_DESCRIPTOR})
        if isinstance(descriptor, MPSCNNDepthWiseConvolutionDescriptor):
            if self.groups != 1:
                raise ArgumentError(f"{self._name}: depthwise needs groups=1, got {self.groups}")
            self._assign(channel_multiplier=descriptor.channel_multiplier)

    def _read(self, source: object, descriptor: MPSCNNConvolutionDescriptor) -> None:
        w, bias = read_weights(self._name, source, descriptor, self._weights_shape)
        self._assign(kernel_weights=w, bias_terms=bias)
        self._settle()

    def _settle(self) -> None:
        super()._settle()
        shape, w, bias = self._weights_shape, self.kernel_weights, self.bias_terms
        if w is None or w.size != math.prod(shape) or not (bias is None or len(bias) == shape[0]):
            raise ShapeError(f"{self._name}: the weights or the bias do not fit shape {shape}")
        self._prepared = Prepared(self._arranged(w.reshape(shape)))

    def _arranged(self, w: Array) -> Array:
        """The weights as the kernel's operations take them, from those in MPS's order."""
        return w

    @property
    def _groups(self) -> int:
        return self.input_feature_channels if self.channel_multiplier else self.groups

    @property
    def _weights_shape(self) -> Shape:
        inputs, outputs = self.input_feature_channels, self.output_feature_channels
        if inputs % self._groups or outputs % self._groups:
            raise ShapeError(
                f"{self._name}: {inputs} input and {outputs} output channels "
                f"do not divide into {self._groups} groups"
            )
        return outputs, *self._taps, inputs // self._groups

    def _inputs(self, source: Array) -> Array:
        """The channels of a forward source that the filters read."""
        if source.shape[3] < self.input_feature_channels:
            raise ShapeError(
                f"{self._name} reads {self.input_feature_channels} channels, but the source has "
                f"{source.shape[3]} from its channel offset on"
            )
        return source[..., : self.input_feature_channels]

    def _window(
        self,
        before: Sequence[int],
        sizes: Sequence[int],
        windows: Sequence[int],
        edge_mode: MPSImageEdgeMode,
    ) -> WindowOptions:
        """The keywords for so many windows on an image, of which the first starts before it."""
        axes = zip(before, sizes, windows, self._strides, self._spans, strict=True)
        return {
            "padding": [(at, extent(*slide) - size - at) for at, size, *slide in axes],
            "padding_mode": images.PADDING_MODES[edge_mode],
            "stride": self._strides,
            "dilation": self._dilation,
            "groups": self._groups,
            "layout": "nhwc",
            "weights_layout": "ohwi",
        }

    def _before(self, centre: Sequence[int]) -> list[int]:
        """How far before the image the window around a (y, x) starts."""
        return [span // 2 - at for span, at in zip(self._spans, centre, strict=True)]


class Transposed(Weighted):
    """Result o is a window on the source with stride - 1 zeros between its pixels.

    That is centred on offset * stride + kernel_offset + o, and its weights are not flipped.
    """

    kernel_offset_x = Setting(integer, 0)
    kernel_offset_y = Setting(integer, 0)

    def _arranged(self, w: Array) -> Array:
        adjoint = adjoint_view(w, self._groups).copy()
        return adjoint.reshape(self.input_feature_channels, *self._taps, -1)

    def _placement(self, name: str, offset: MPSOffset) -> dict[str, Any]:
        """The kernel offsets that `padding` gives, and the offset of that name."""
        if (method := self._padding_method()) is None:
            return {}
        growth = policies.growth(method)
        y, x = ({-1: span // 2, 0: 0, 1: -((span - 1) // 2)}[growth] for span in self._spans)
        return {name: MPSOffset(z=offset.z), "kernel_offset_x": x, "kernel_offset_y": y}

    def _adjoint_window(
        self,
        offset: MPSOffset,
        edge_mode: MPSImageEdgeMode,
        x: Array,
        y: Array,
        skipped: Sequence[int] = (0, 0),
    ) -> WindowOptions:
        """The keywords of the convolution that takes the result y to the source x."""
        if edge_mode is not MPSImageEdgeMode.zero:
            raise UnsupportedError(f"{self._name} has only the edge mode zero")
        shifts = self.kernel_offset_y + skipped[0], self.kernel_offset_x + skipped[1]
        axes = zip(offset[1::-1], self._strides, shifts, self._spans, strict=True)
        before = [at * stride + shift + (span - 1) // 2 for at, stride, shift, span in axes]
        return self._window(before, y.shape[1:3], x.shape[1:3], edge_mode)


def adjoint_view(w: Array, groups: int) -> Array:
    """Weights as [group][input][row][column][output], with the window flipped."""
    return w.reshape(groups, -1, *w.shape[1:])[:, :, ::-1, ::-1].swapaxes(1, 4)


class Dense(Weighted):
    """The base of the fully connected layer and its gradient, whose window is the whole source."""

    def _settle(self) -> None:
        if max(*self._strides, *self._dilation, self._groups) != 1:
            raise ArgumentError(
                f"{self._name} needs strides, dilations and groups of 1, got {self._strides}, "
                f"{self._dilation} and {self._groups}"
            )
        super()._settle()

    def _inputs(self, source: Array) -> Array:
        if source.shape[1:3] != self._taps:
            raise ShapeError(
                f"{self._name}: the source has (height, width) {source.shape[1:3]}, "
                f"but must have the kernel's {self._taps}"
            )
        return super()._inputs(source)

    def _flattened(self, encoder: Encoder, pixels: Array, dtype: DType) -> Data:
        """The images as the rows of a matrix."""
        if not pixels[:1].flags.c_contiguous:
            pixels, scattered = encoder.temporary(TensorSpec(pixels.shape, dtype)), pixels
            encoder.map(images.values_in(scattered), into=pixels)
        return images.read(encoder, as_rows(pixels), dtype)


def as_rows(array: Array) -> Array:
    """A view of an array whose axes but the first are dense, with those merged."""
    return view_of(array, methodcaller("reshape", len(array), -1))
