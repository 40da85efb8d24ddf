"""Resizing and its adjoint."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.functions.dispatch import call
from tilewright.functions.shortcut import shortcut
from tilewright.operations.quantization import Quantize, Tensor
from tilewright.operations.resize import Resize, ResizeBackward
from tilewright.operations.windows import PerAxis
from tilewright.planning.lookup import EngineLike


@shortcut(Resize)
def resize(
    x: Tensor,
    size: PerAxis | None = None,
    *,
    mode: str = "linear",
    convention: str = "pytorch",
    align_corners: bool = False,
    antialias: bool | str = False,
    layout: str = "channels_first",
    axes: PerAxis | None = None,
    scales: float | Sequence[float] | None = None,
    coordinates: str | None = None,
    region: Sequence[Sequence[float]] | None = None,
    nearest: str | None = None,
    index_arithmetic: str | None = None,
    cubic_coefficient: float | None = None,
    exclude_outside: bool | None = None,
    quantize: Quantize = None,
    rounding: str | None = None,
    out: Any = None,
    engine: EngineLike = None,
) -> Any:
    """Resample `x` to another size along its spatial axes.

    Args:
        x: Data with 1 to 3 spatial axes. It decides the type and the memory order of the result.
            Integers keep their type, and their scale: they are rounded, and saturate.
        size: The size of the result: one integer, or one per axis.
        mode: "nearest", "linear", "cubic", or "lanczos" with three lobes.
        convention: "pytorch", "onnx", "tflite", "armnn" or "opencv": that system's defaults for
            `coordinates` and the keywords after it.
        align_corners: Whether the first and the last sample lie on the first and the last input.
        antialias: Whether shrinking averages all the inputs, by the convention's filter. A name
            chooses one: the mode's own, "stretched", or the "area" that an output covers.
        layout: "channels_first" for (N, C, ...), "channels_last" for (N, ..., C), or "spatial"
            for data with neither batch nor channels. Names like "nchw" and "nhwc" work too.
            "spatial" takes any number of axes.
        axes: In place of `layout`: the axes to resize, any number of them.
        scales: The outputs per input: one number, or one per axis. They space the samples, and
            give the size if that is None. By default, the ratios of the sizes.
        coordinates: Where the samples lie, by ONNX's names: "half_pixel", "asymmetric",
            "align_corners", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"
            or "tf_crop_and_resize".
        region: For "tf_crop_and_resize": a (start, end) pair per axis, where 0 is the first input
            and 1 the last.
        nearest: Which input mode "nearest" picks: "floor", "ceil", "round_prefer_floor",
            "round_prefer_ceil", or "floor_when_enlarging" and else the ceiling.
        index_arithmetic: How mode "nearest" computes a place: "exact", times a "float32_step" or
            a "float64_step" of inputs per output, or over a "float32_scale".
        cubic_coefficient: The parameter of Keys's cubic, usually -0.75 or -0.5.
        exclude_outside: Whether taps outside `x` are left out. If not, they repeat its edge.
        quantize: (scale, zero_point, dtype), perhaps with an axis, for a `Quantized` result.
        rounding: How an integer result is rounded: "half_even", "armnn" (halves away from zero)
            or "down".
        out: An array for the result. It may overlap `x`.
            An array of integers gets the result rounded and saturated.
        engine: Only "cpu" has this operation.
    """
    return call(Resize, locals())


@shortcut(ResizeBackward)
def resize_backward(
    dy: Tensor,
    x_shape: Sequence[int],
    *,
    mode: str = "linear",
    convention: str = "pytorch",
    align_corners: bool = False,
    antialias: bool | str = False,
    layout: str = "channels_first",
    axes: PerAxis | None = None,
    scales: float | Sequence[float] | None = None,
    coordinates: str | None = None,
    region: Sequence[Sequence[float]] | None = None,
    nearest: str | None = None,
    index_arithmetic: str | None = None,
    cubic_coefficient: float | None = None,
    exclude_outside: bool | None = None,
    out: Any = None,
    engine: EngineLike = None,
) -> Any:
    """The gradient of `resize` for x, given the gradient `dy` for its result: the exact adjoint.

    `x_shape` is the whole shape of x, and the keywords are those of the forward call. An element of
    x that no output gives weight gets 0.
    """
    return call(ResizeBackward, locals())
