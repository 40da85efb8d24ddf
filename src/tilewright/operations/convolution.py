"""Convolution, its two gradients and its transpose."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypedDict, Unpack

from tilewright.errors import ArgumentError, ShapeError
from tilewright.operations import layouts
from tilewright.operations.intake import Array
from tilewright.operations.layouts import Layout
from tilewright.operations.operation import Operation, each_out, result_spec
from tilewright.operations.parameters import choice, flag, integer, per_axis
from tilewright.operations.post_ops import PostOps, resolve_post_ops
from tilewright.operations.promotion import (
    as_rounding,
    chosen_result,
    first_input,
    later_input,
    parameter,
    usual_result,
)
from tilewright.operations.quantization import Quantize
from tilewright.operations.specs import (
    Shape,
    TensorSpec,
    as_shape,
    describe,
)
from tilewright.operations.sums import IntegerSums
from tilewright.operations.windows import (
    PADDING_MODES,
    Padding,
    PerAxis,
    Slide,
    resolve_padding,
    slide,
    window_span,
)

ALGORITHMS = ("auto", "direct", "winograd", "fft", "reference")


class WindowOptions(TypedDict, total=False):
    """The keywords that all four convolutions share."""

    stride: PerAxis
    padding: Padding
    dilation: PerAxis
    groups: int
    padding_mode: str
    layout: str
    weights_layout: str | None
    algorithm: str


class WeightGradients(NamedTuple):
    dw: Array
    dbias: Array


@dataclass(frozen=True)
class Geometry:
    """A forward convolution from x to y, resolved. Its gradients share it."""

    batch: int
    groups: int
    in_channels: int  # of one group
    out_channels: int  # of one group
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


class Convolution(Operation):
    """What the four convolutions share."""

    geometry: Geometry
    sums: IntegerSums | None = None  # for quantised bytes; other types are summed as floats

    def _factors(self, name: str, data: Any, w: Any) -> tuple[TensorSpec, TensorSpec]:
        """The specs of the data and of the weights, which follow it into a 16-bit float."""
        data, self.compute_type = first_input(f"{self.name}: {name}", data)
        return data, parameter(f"{self.name}: w", w, usual_result(data, self.compute_type).dtype)

    def _plan_sums(self, data: TensorSpec, w: TensorSpec, *, is_adjoint: bool) -> None:
        geometry = self.geometry
        summed, kept = geometry.in_channels, geometry.out_channels
        summed, kept = (kept, summed) if is_adjoint else (summed, kept)
        terms = summed * math.prod(slide.taps for slide in geometry.slides)
        if is_adjoint and geometry.padding_mode != "zeros":  # an element collects from its copies
            terms *= math.prod(1 + max(s.before, 0) + max(s.after, 0) for s in geometry.slides)
        w_axis = geometry.weights_layout.axes[is_adjoint]
        self.sums = IntegerSums.of(self.name, data, w, w_axis, geometry.groups * kept, terms)

    def _result(self, shape: Shape, data: TensorSpec, quantize: Quantize, out: Any) -> TensorSpec:
        (out,) = each_out(self.name, out, 1)
        element = chosen_result(self.name, usual_result(data, self.compute_type), quantize, out)
        return result_spec(self.name, shape, element, data, out)

    def _bias(self, bias: Any, result: TensorSpec) -> TensorSpec | None:
        if bias is None:
            return None
        name, channels = f"{self.name}: bias", self.geometry.layout.logical(result.shape, 1)[1]
        spec = describe(name, bias)
        if spec.shape != (channels,) and (spec.shape, channels) != ((), 1):
            raise ShapeError(f"{name} has shape {spec.shape}, but needs ({channels},)")
        if self.sums is not None:
            spec = self.sums.as_bias(name, spec)
        return parameter(name, spec, self.compute_type)

    def _best_order(self, name: str, rank: int) -> Shape:
        geometry, space = self.geometry, range(2, 2 + self.geometry.layout.rank)
        if name in ("w", "dw"):
            return geometry.weights_layout.order((*space, 1, 0))
        if rank == geometry.layout.ndim:
            return geometry.layout.order((0, *space, 1))
        return super()._best_order(name, rank)


class Conv(Convolution):
    """y[n, o, p] = bias[o] + sum of x[n, i, p * stride + j * dilation - padding] * w[o, i, j]"""

    name = "conv"
    _arrays = ("x", "w", "bias")

    def __init__(
        self,
        x: Any,
        w: Any,
        bias: Any = None,
        *,
        post_ops: PostOps = (),
        quantize: Quantize = None,
        rounding: str | None = None,
        out: Any = None,
        **options: Unpack[WindowOptions],
    ) -> None:
        x, w = self._factors("x", x, w)
        window = _Window(self.name, "x", x.shape, w.shape, **options)
        self.geometry = window.geometry("x", x.shape)
        self._plan_sums(x, w, is_adjoint=False)
        y = self._result(self.geometry.y_shape, x, quantize, out)
        self._define(
            {"y": y},
            x=x,
            w=w,
            bias=self._bias(bias, y),
            post_ops=resolve_post_ops(self.name, post_ops, y, self.compute_type),
            **as_rounding(self.name, rounding, y),
            **window.arguments(self.geometry),
        )


class ConvBackwardData(Convolution):
    """The gradient of `Conv` for x: its exact adjoint."""

    name = "conv_backward_data"
    _arrays = ("dy", "w")

    def __init__(
        self,
        dy: Any,
        w: Any,
        x_shape: Sequence[int],
        *,
        post_ops: PostOps = (),
        quantize: Quantize = None,
        rounding: str | None = None,
        out: Any = None,
        **options: Unpack[WindowOptions],
    ) -> None:
        dy, w = self._factors("dy", dy, w)
        x_shape = as_shape(f"{self.name}: x_shape", x_shape)
        window = _Window(self.name, "x_shape", x_shape, w.shape, **options)
        self.geometry = window.geometry("x_shape", x_shape)
        _check_gradient(self.name, dy.shape, self.geometry)
        self._plan_sums(dy, w, is_adjoint=True)
        dx = self._result(x_shape, dy, quantize, out)
        self._define(
            {"dx": dx},
            dy=dy,
            w=w,
            x_shape=x_shape,
            post_ops=resolve_post_ops(self.name, post_ops, dx, self.compute_type),
            **as_rounding(self.name, rounding, dx),
            **window.arguments(self.geometry),
        )


class ConvBackwardWeights(Convolution):
    """The gradient of `Conv` for w and, with `with_bias`, for the bias."""

    name = "conv_backward_weights"
    _arrays = ("dy", "x")

    def __init__(
        self,
        dy: Any,
        x: Any,
        w_shape: Sequence[int],
        *,
        with_bias: bool = False,
        out: Any = None,
        **options: Unpack[WindowOptions],
    ) -> None:
        dy, self.compute_type = first_input(f"{self.name}: dy", dy)
        x = later_input(f"{self.name}: x", x, self.compute_type)
        w_shape = as_shape(f"{self.name}: w_shape", w_shape)
        with_bias = flag(f"{self.name}: with_bias", with_bias)
        window = _Window(self.name, "x", x.shape, w_shape, **options)
        self.geometry = window.geometry("x", x.shape)
        _check_gradient(self.name, dy.shape, self.geometry)
        outs = each_out(self.name, out, 1 + with_bias)
        element = usual_result(dy, self.compute_type)
        outputs = {"dw": result_spec(self.name, w_shape, element, dy, outs[0])}
        if with_bias:
            outputs["dbias"] = result_spec(self.name, (window.filters,), element, None, outs[1])
        self._define(
            outputs,
            dy=dy,
            x=x,
            w_shape=w_shape,
            with_bias=with_bias,
            **window.arguments(self.geometry),
        )

    def _bundle(self, results: list[Any]) -> Any:
        return WeightGradients(*results) if len(results) > 1 else results[0]


class ConvTranspose(Convolution):
    """The adjoint of the `Conv` that has these weights, applied to x, plus a bias.

    Its `geometry` is that of the `Conv`, so it runs from the geometry's y to its x.
    """

    name = "conv_transpose"
    _arrays = ("x", "w", "bias")

    def __init__(
        self,
        x: Any,
        w: Any,
        bias: Any = None,
        *,
        output_padding: PerAxis = 0,
        post_ops: PostOps = (),
        quantize: Quantize = None,
        rounding: str | None = None,
        out: Any = None,
        **options: Unpack[WindowOptions],
    ) -> None:
        x, w = self._factors("x", x, w)
        window = _Window(self.name, "x", x.shape, w.shape, **options)
        extra = per_axis(
            f"{self.name}: output_padding", output_padding, window.layout.rank, least=0
        )
        self.geometry = window.transposed_geometry(x.shape, extra)
        self._plan_sums(x, w, is_adjoint=True)
        y = self._result(self.geometry.x_shape, x, quantize, out)
        self._define(
            {"y": y},
            x=x,
            w=w,
            bias=self._bias(bias, y),
            output_padding=tuple(
                s.size + s.before + s.after - (s.outputs - 1) * s.stride - s.span
                for s in self.geometry.slides
            ),
            post_ops=resolve_post_ops(self.name, post_ops, y, self.compute_type),
            **as_rounding(self.name, rounding, y),
            **window.arguments(self.geometry),
        )


class _Window:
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

    def geometry(self, x_name: str, x_shape: Shape) -> Geometry:
        batch, _, *sizes = self._checked(x_name, x_shape, self.depth * self.groups)
        pads = self._pads(sizes)
        columns = zip(sizes, self.taps, self.stride, self.dilation, pads, strict=True)
        return self._of(batch, [slide(self.name, i, *column) for i, column in enumerate(columns)])

    def transposed_geometry(self, y_shape: Shape, output_padding: Shape) -> Geometry:
        batch, _, *counts = self._checked("x", y_shape, self.filters)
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
            size = (counts[axis] - 1) * stride + self.spans[axis] - sum(pads) + extra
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

    def _checked(self, name: str, shape: Shape, channels: int) -> Shape:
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


def _check_gradient(name: str, dy_shape: Shape, geometry: Geometry) -> None:
    if dy_shape == geometry.y_shape:
        return
    message = (
        f"{name}: dy has shape {dy_shape}, but convolving x of shape {geometry.x_shape} "
        f"gives {geometry.y_shape}."
    )
    if len(dy_shape) == len(geometry.y_shape):
        counts = geometry.layout.logical(dy_shape, 1)[2:]
        for axis, (count, s) in enumerate(zip(counts, geometry.slides, strict=True)):
            least = (count - 1) * s.stride + s.span - s.before - s.after
            if count != s.outputs and count > 0 and least > 0:
                sizes = f"{least} to {least + s.stride - 1}" if s.stride > 1 else least
                message += f" On spatial axis {axis}, {count} outputs need a size of {sizes}."
    raise ShapeError(message)
