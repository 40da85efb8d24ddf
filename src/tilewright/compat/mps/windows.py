"""The window that a pooling kernel and its gradient share, and automatic sizes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.compat._members import member
from tilewright.compat.mps.devices import MTLDevice
from tilewright.compat.mps.enums import MPSImageEdgeMode, MPSNNPaddingMethod
from tilewright.compat.mps.kernel import MPSKernel, Setting
from tilewright.compat.mps.regions import MPSOffset, positive
from tilewright.errors import ArgumentError
from tilewright.operations.parameters import integer
from tilewright.operations.pooling.geometry import PoolOptions
from tilewright.operations.windows import window_span

_Method = MPSNNPaddingMethod


def _as_padding(name: str, value: Any) -> MPSNNPaddingMethod | None:
    if value is None:
        return None
    method = member(_Method, name, value)
    for pair in (
        _Method.align_top_left | _Method.align_bottom_right,
        _Method.size_same | _Method.size_full,
    ):
        if pair in method:
            raise ArgumentError(f"{name} cannot be both {pair.name}")
    return method


class Window(MPSKernel):
    """A sliding window. Number o is centred on offset + o * stride; an even size leans top left.

    Where the kernel makes its destination, `padding` sets the offset, unless it is None.
    """

    padding = Setting[_Method | None](_as_padding, _Method.size_same)
    kernel_width = Setting(positive, 1, fixed=True)
    kernel_height = Setting(positive, 1, fixed=True)
    stride_in_pixels_x = Setting(positive, 1, fixed=True)
    stride_in_pixels_y = Setting(positive, 1, fixed=True)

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

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if name in ("offset", "secondary_offset"):  # the default policy yields to a chosen offset
            vars(self).setdefault("padding", None)

    @property
    def stride_x(self) -> int:
        return self.stride_in_pixels_x

    @property
    def stride_y(self) -> int:
        return self.stride_in_pixels_y

    # These pairs are all (y, x), like the axes of an image.

    @property
    def _taps(self) -> tuple[int, int]:
        return self.kernel_height, self.kernel_width

    @property
    def _strides(self) -> tuple[int, int]:
        return self.stride_y, self.stride_x

    @property
    def _dilation(self) -> tuple[int, int]:
        return 1, 1

    @property
    def _spans(self) -> list[int]:
        return list(map(window_span, self._taps, self._dilation))

    def _padded_offset(self, offset: MPSOffset, sizes: Sequence[int]) -> MPSOffset:
        """The offset that `padding` gives for a forward source of this height and width."""
        if self.padding is None:
            return offset
        axes = zip("yx", sizes, self._spans, self._strides, strict=True)
        y, x = (_automatic_offset(self.padding, *axis) for axis in axes)
        return MPSOffset(x, y, offset.z)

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


class AverageWindow(Window):
    zero_pad_size_x = Setting(lambda name, value: integer(name, value, least=0), 0)
    zero_pad_size_y = Setting(lambda name, value: integer(name, value, least=0), 0)

    def _edge_rule(self, edge_mode: MPSImageEdgeMode) -> PoolOptions:
        if edge_mode is MPSImageEdgeMode.zero:
            return {}
        counted = self.zero_pad_size_y, self.zero_pad_size_x
        return {"divisor": "padded", "divisor_padding": counted}


class DilatedWindow(Window):
    dilation_rate_x = Setting(positive, 1, fixed=True)
    dilation_rate_y = Setting(positive, 1, fixed=True)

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

    @property
    def _dilation(self) -> tuple[int, int]:
        return self.dilation_rate_y, self.dilation_rate_x


def automatic_size(method: MPSNNPaddingMethod, size: int, span: int, stride: int) -> int:
    growth = 1 if _Method.size_full in method else 0 if _Method.size_same in method else -1
    return -(-(size + growth * (span - 1)) // stride)


def _automatic_offset(
    method: MPSNNPaddingMethod, axis: str, size: int, span: int, stride: int
) -> int:
    missing = (automatic_size(method, size, span, stride) - 1) * stride + span - size
    if _Method.align_top_left in method:
        return span // 2 - missing
    if _Method.align_bottom_right in method:
        return span // 2
    late = {"x": _Method.add_remainder_to_top_right, "y": _Method.add_remainder_to_bottom_left}
    return span // 2 - int((missing + (late[axis] not in method)) / 2)  # toward zero, as in C
