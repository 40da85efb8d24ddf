"""A convolution with every keyword checked and resolved: where its windows lie."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilewright.errors import ArgumentError, ShapeError
from tilewright.operations import layouts
from tilewright.operations.layouts import Layout
from tilewright.operations.parameters import choice, integer, per_axis
from tilewright.operations.specs import Shape
from tilewright.operations.windows import (
    PADDING_MODES,
    Padding,
    Pads,
    PerAxis,
    Slide,
    extent,
    resolve_padding,
    slide,
    window_span,
)

ALGORITHMS = ("auto", "direct", "winograd", "paired", "fft", "reference")


@dataclass(frozen=True)
class Geometry:
    """A forward convolution from x to y, resolved. Its gradients share it."""

    batch: int
    groups: int
    in_channels: int  # the number of input channels in one group
    out_channels: int  # the number of output channels in one group
    slides: tuple[Slide, ...]
    padding_mode: str
    layout: Layout
    weights_layout: Layout

    @property
    def x_shape(self) -> Shape:
        sizes = (slide.size for slide in self.slides)
        return self.layout.physical((self.batch, self.groups * self.in_channels, *sizes))

    @property
    def y_shape(self) -> Shape:
        sizes = (slide.outputs for slide in self.slides)
        return self.layout.physical((self.batch, self.groups * self.out_channels, *sizes))

    @property
    def widths(self) -> Pads:
        """The padding along each axis of x, as `pad` takes it."""
        return self.layout.physical([(0, 0), (0, 0), *((s.before, s.after) for s in self.slides)])

    @property
    def plain_padding(self) -> Pads:
        """The padding with which `conv` turns x into y, along each spatial axis.

        An output padding of a stride or more leaves room for windows that y lacks. That is cut off.
        """
        return tuple((s.before, s.after - s.unread + s.unread % s.stride) for s in self.slides)

    def after_padding(self) -> Geometry:
        """The same convolution of an x to which any padding but zeros has already been added."""
        if self.padding_mode == "zeros":
            return self
        slides = (
            s._replace(size=s.size + s.before + s.after, before=0, after=0) for s in self.slides
        )
        return replace(self, slides=tuple(slides), padding_mode="zeros")


class Window:
    """The window keywords and the shape of the weights, checked."""

    def __init__(
        self,
        name: str,
        data_name: str,
        data_shape: Shape,
        w_shape: Shape,
        /,
        stride: PerAxis = 1,
        padding: Padding = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        padding_mode: str = "zeros",
        layout: str = "channels_first",
        weights_layout: str | None = None,
        algorithm: str = "auto",
        **unknown: object,
    ) -> None:
        if unknown:
            raise TypeError(f"{name} got an unexpected keyword argument {next(iter(unknown))!r}")
        self.name, self.padding, self.w_shape = name, padding, w_shape
        self.data_name, self.data_shape = data_name, data_shape
        self.layout = layouts.data_layout(f"{name}: {data_name}", layout, data_shape)
        self.weights_layout = layouts.weights_layout(name, weights_layout, self.layout)
        self.stride = per_axis(f"{name}: stride", stride, self.layout.rank, least=1)
        self.dilation = per_axis(f"{name}: dilation", dilation, self.layout.rank, least=1)
        self.groups = integer(f"{name}: groups", groups, least=1)
        self.padding_mode = choice(f"{name}: padding_mode", padding_mode, PADDING_MODES)
        self.algorithm = choice(f"{name}: algorithm", algorithm, ALGORITHMS)

        if len(w_shape) != self.weights_layout.ndim:
            raise ShapeError(
                f"{name}: the weights have shape {w_shape}, but need {self.weights_layout.ndim} "
                f"axes to go with {data_name} {data_shape} in layout {self.layout.name!r}"
            )
        self.filters, self.depth, *self.taps = self.weights_layout.logical(w_shape, 1)
        if 0 in self.taps:
            raise ShapeError(f"{name}: {self._weights} have an empty window")
        if self.filters % self.groups:
            raise ShapeError(
                f"{name}: {self._weights} have {self.filters} output channels, "
                f"which do not divide into {self.groups} groups"
            )
        if self.layout.name == "spatial" and self.filters != 1:
            raise ShapeError(f"{name}: layout 'spatial' has one channel, unlike {self._weights}")
        self.spans = list(map(window_span, self.taps, self.dilation))

    def geometry(self) -> Geometry:
        batch, _, *sizes = self._checked(self.depth * self.groups)
        pads = self._pads(sizes)
        columns = zip(sizes, self.taps, self.stride, self.dilation, pads, strict=True)
        return self._of(batch, [slide(self.name, i, *column) for i, column in enumerate(columns)])

    def transposed_geometry(self, output_padding: Shape) -> Geometry:
        batch, _, *counts = self._checked(self.filters)
        same_sizes = [count * stride for count, stride in zip(counts, self.stride, strict=True)]
        is_same = isinstance(self.padding, str) and self.padding.lower() == "same"
        slides = []
        for axis, pads in enumerate(self._pads(same_sizes)):
            stride, dilation, extra = self.stride[axis], self.dilation[axis], output_padding[axis]
            if extra >= (1 if is_same else max(stride, dilation)):
                rule = f"be below the stride {self.stride} or the dilation {self.dilation}"
                raise ArgumentError(
                    f"{self.name}: output_padding is {output_padding}, but must "
                    + ("be 0 with padding='same'" if is_same else rule)
                )
            size = extent(counts[axis], stride, self.spans[axis]) - sum(pads) + extra
            if size < 1 or counts[axis] < 1:
                raise ShapeError(
                    f"{self.name}: on spatial axis {axis}, size {counts[axis]}, window "
                    f"{self.spans[axis]}, stride {stride} and padding {pads} leave no output"
                )
            size = same_sizes[axis] if is_same else size
            slides.append(Slide(size, self.taps[axis], stride, dilation, *pads, counts[axis]))
        return self._of(batch, slides)

    def arguments(self, geometry: Geometry) -> dict[str, Any]:
        return {
            "stride": self.stride,
            "padding": tuple((slide.before, slide.after) for slide in geometry.slides),
            "dilation": self.dilation,
            "groups": self.groups,
            "padding_mode": self.padding_mode,
            "layout": self.layout.name,
            "weights_layout": self.weights_layout.name,
            "algorithm": self.algorithm,
        }

    @property
    def _weights(self) -> str:
        return f"the weights (shape {self.w_shape}, layout {self.weights_layout.name!r})"

    def _pads(self, sizes: Sequence[int]) -> Sequence[tuple[int, int]]:
        return resolve_padding(
            f"{self.name}: padding", self.padding, sizes, self.spans, self.stride
        )

    def _checked(self, channels: int) -> Shape:
        name, shape = self.data_name, self.data_shape
        logical = self.layout.logical(shape, 1)
        if logical[1] != channels:
            grouped = f" in {self.groups} groups" if self.groups > 1 else ""
            other = "channels_last" if self.layout.name == "channels_first" else "channels_first"
            raise ShapeError(
                f"{self.name}: {name} has {logical[1]} channels (shape {shape}, layout "
                f"{self.layout.name!r}), but {self._weights} expect {channels}{grouped}. "
                f"Check groups, or whether layout={other!r} is meant."
            )
        return logical

    def _of(self, batch: int, slides: list[Slide]) -> Geometry:
        if self.padding_mode != "zeros" and any(slide.size == 0 for slide in slides):
            raise ShapeError(
                f"{self.name}: padding_mode {self.padding_mode!r} has no data to repeat"
            )
        if len(slides) > layouts.MOST_WINDOWS:
            windowed = [axis for axis, slide in enumerate(slides) if slide.has_window]
            layouts.check_windows(f"{self.name}: {self.data_name}", self.data_shape, windowed)
        return Geometry(
            batch=batch,
            groups=self.groups,
            in_channels=self.depth,
            out_channels=self.filters // self.groups,
            slides=tuple(slides),
            padding_mode=self.padding_mode,
            layout=self.layout,
            weights_layout=self.weights_layout,
        )


def check_gradient(name: str, dy_shape: Shape, geometry: Geometry) -> None:
    if dy_shape == geometry.y_shape:
        return
    message = (
        f"{name}: dy has shape {dy_shape}, but convolving x of shape {geometry.x_shape} "
        f"gives {geometry.y_shape}."
    )
    if len(dy_shape) == len(geometry.y_shape):
        counts = geometry.layout.logical(dy_shape, 1)[2:]
        for axis, (count, s) in enumerate(zip(counts, geometry.slides, strict=True)):
            least = extent(count, s.stride, s.span) - s.before - s.after
            if count != s.outputs and count > 0 and least > 0:
                sizes = f"{least} to {least + s.stride - 1}" if s.stride > 1 else least
                message += f" On spatial axis {axis}, {count} outputs need a size of {sizes}."
    raise ShapeError(message)
