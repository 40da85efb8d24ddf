"""The pooling kernels and their gradients."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from tilewright.compat.mps import images
from tilewright.compat.mps.devices import MTLDevice
from tilewright.compat.mps.encoding import Data, Encoder
from tilewright.compat.mps.enums import MPSImageEdgeMode
from tilewright.compat.mps.gradients import Given, MPSCNNGradientKernel
from tilewright.compat.mps.settings import Setting
from tilewright.compat.mps.windows import Dilated, ForwardKernel, Window
from tilewright.operations.intake import Array
from tilewright.operations.operation import Operation
from tilewright.operations.parameters import integer
from tilewright.operations.pooling import Pool, PoolBackward
from tilewright.operations.pooling.geometry import PoolOptions
from tilewright.operations.specs import TensorSpec

_SAMPLE = TensorSpec((1, 4, 2, 2), order="channels_last")


class _PoolingWindow(Window):
    def __init__(
        self,
        device: MTLDevice,
        kernel_width: int,
        kernel_height: int,
        stride_in_pixels_x: int = 1,
        stride_in_pixels_y: int = 1,
    ) -> None:
        super().__init__(device)
        self._assign(
            kernel_width=kernel_width,
            kernel_height=kernel_height,
            stride_in_pixels_x=stride_in_pixels_x,
            stride_in_pixels_y=stride_in_pixels_y,
        )

    def _options(
        self, centre: Sequence[int], windows: Sequence[int], edge_mode: MPSImageEdgeMode
    ) -> PoolOptions:
        """The keywords of a pooling whose first window lies around `centre`."""
        return {
            "stride": self._strides,
            "dilation": self._dilation,
            "padding": [(span // 2 - at, 0) for span, at in zip(self._spans, centre, strict=True)],
            "windows": windows,
            "convention": "mps",
            "layout": "channels_last",
            **self._edge_rule(edge_mode),
        }

    def _edge_rule(self, edge_mode: MPSImageEdgeMode) -> PoolOptions:
        if edge_mode is MPSImageEdgeMode.zero:
            return {"padding_mode": "zeros"} if self._kind == "max" else {}
        return {"padding_mode": "edge"} if self._kind == "l2" else {}


class _AverageWindow(_PoolingWindow):
    zero_pad_size_x = Setting(lambda name, value: integer(name, value, least=0), 0)
    zero_pad_size_y = Setting(lambda name, value: integer(name, value, least=0), 0)

    def _edge_rule(self, edge_mode: MPSImageEdgeMode) -> PoolOptions:
        if edge_mode is MPSImageEdgeMode.zero:
            return {}
        counted = self.zero_pad_size_y, self.zero_pad_size_x
        return {"divisor": "padded", "divisor_padding": counted}


class _DilatedWindow(Dilated, _PoolingWindow):
    def __init__(
        self,
        device: MTLDevice,
        kernel_width: int,
        kernel_height: int,
        dilation_rate_x: int,
        dilation_rate_y: int,
        stride_in_pixels_x: int = 1,
        stride_in_pixels_y: int = 1,
    ) -> None:
        super().__init__(
            device, kernel_width, kernel_height, stride_in_pixels_x, stride_in_pixels_y
        )
        self._assign(dilation_rate_x=dilation_rate_x, dilation_rate_y=dilation_rate_y)


class MPSCNNPooling(_PoolingWindow, ForwardKernel):
    """The base of the pooling kernels."""

    def _gradient_settings(self) -> dict[str, Any]:
        counted = {name: getattr(self, name) for name in self._recorded if "zero_pad" in name}
        return super()._gradient_settings() | counted

    def _sample(self) -> Operation:
        return Pool(_SAMPLE, self._kind, 1)

    def _fill(self, encoder: Encoder, target: Array, source: Array, *constants: Any) -> None:
        x = images.read(encoder, source, images.precision(source, target))
        options = self._options((self.offset.y, self.offset.x), target.shape[1:3], self.edge_mode)
        encoder.add(Pool(x, self._kind, self._taps, **options), x, into=[images.values_in(target)])


class MPSCNNPoolingMax(MPSCNNPooling):
    _kind = "max"


class MPSCNNPoolingAverage(_AverageWindow, MPSCNNPooling):
    _kind = "average"


class MPSCNNPoolingL2Norm(MPSCNNPooling):
    """The root of each window's sum of squares."""

    _kind = "l2"


class MPSCNNDilatedPoolingMax(_DilatedWindow, MPSCNNPooling):
    _kind = "max"


class MPSCNNPoolingGradient(_PoolingWindow, MPSCNNGradientKernel):
    """The base of the pooling kernels' gradients."""

    _archive_defaults: ClassVar[Mapping[str, Any]] = {
        "padding": None,
        "in_source_coordinates": True,
    }

    def _sample(self) -> Operation:
        return PoolBackward(_SAMPLE, _SAMPLE, self._kind, 1)

    def _gradient(self, encoder: Encoder, into: Data | None, given: Given, *constants: Any) -> Data:
        dy = images.read(encoder, given.dy, given.dtype)
        x = None if self._kind == "average" else images.read(encoder, given.x, given.dtype)
        options = self._options(self._centre(given), dy.shape[1:3], self.edge_mode)
        operation = PoolBackward(
            dy, given.x.shape if x is None else x, self._kind, self._taps, **options
        )
        return encoder.add(operation, dy, x, into=[into])[0]


class MPSCNNPoolingMaxGradient(MPSCNNPoolingGradient):
    _kind = "max"


class MPSCNNPoolingAverageGradient(_AverageWindow, MPSCNNPoolingGradient):
    _kind = "average"


class MPSCNNPoolingL2NormGradient(MPSCNNPoolingGradient):
    """dx is the sum of dy * x / y over the windows, in which one with y = 0 gives 0."""

    _kind = "l2"


class MPSCNNDilatedPoolingMaxGradient(_DilatedWindow, MPSCNNPoolingGradient):
    _kind = "max"
