"""Pooling, convolutions and resizing."""

from __future__ import annotations

from typing import Any

from tilewright.compat.armnn import descriptors
from tilewright.compat.armnn.descriptors.windows import ConvolutionDescriptor, Window
from tilewright.compat.armnn.enums import (
    DataLayout,
    OutputShapeRounding,
    PaddingMethod,
    ResizeMethod,
)
from tilewright.compat.armnn.expansions.images import (
    LAYOUTS,
    image_axes,
    require_4d,
    require_positive,
)
from tilewright.errors import ArgumentError, ShapeError
from tilewright.graph import layers
from tilewright.graph.layers.base import Apply
from tilewright.operations.windows import Pads

_DIVISORS = {PaddingMethod.Exclude: "valid", PaddingMethod.IgnoreValue: "padded"}


def pooling(apply: Apply, descriptor: descriptors.Pooling2dDescriptor, x: Any) -> Any:
    require_4d("the input", x)
    window: dict[str, Any] = {}
    if descriptor.m_StrideX or descriptor.m_StrideY:
        if not (descriptor.m_StrideX and descriptor.m_StrideY):
            raise ArgumentError(
                f"m_StrideX is {descriptor.m_StrideX} and m_StrideY is {descriptor.m_StrideY}, "
                "but a stride can only be 0 in global pooling, where both are"
            )
        require_positive(descriptor, "m_PoolWidth", "m_PoolHeight")
        window = {
            "size": (descriptor.m_PoolHeight, descriptor.m_PoolWidth),
            "stride": (descriptor.m_StrideY, descriptor.m_StrideX),
            "padding": _pads(descriptor),
            "ceil": descriptor.m_OutputShapeRounding == OutputShapeRounding.Ceiling,
        }
    pool = layers.Pool(
        descriptor.m_PoolType.name.lower(),
        convention="armnn",
        divisor=_DIVISORS[descriptor.m_PaddingMethod],
        layout=LAYOUTS[descriptor.m_DataLayout],
        **window,
    )
    return apply(pool, x)


def convolution(
    apply: Apply, descriptor: ConvolutionDescriptor, x: Any, weights: Any, *bias: Any
) -> Any:
    require_4d("the input", x)
    require_4d("the weights", weights)
    order = "oihw" if descriptor.m_DataLayout == DataLayout.NCHW else "ohwi"
    return apply(_conv(descriptor, order), x, weights, *bias)


def depthwise_convolution(
    apply: Apply, descriptor: ConvolutionDescriptor, x: Any, weights: Any, *bias: Any
) -> Any:
    require_4d("the input", x)
    require_4d("the weights", weights)
    multiplier, channels, *window = weights.shape
    by_channel = apply(layers.Transpose((1, 0, 2, 3)), weights)
    filters = apply(layers.Reshape((channels * multiplier, 1, *window)), by_channel)
    return apply(_conv(descriptor, "oihw", channels), x, filters, *bias)


def depthwise_convolution_of_slots(
    apply: Apply, descriptor: ConvolutionDescriptor, x: Any, weights: Any, *bias: Any
) -> Any:
    require_4d("the input", x)
    require_4d("the weights", weights)
    channels = x.shape[1 if descriptor.m_DataLayout == DataLayout.NCHW else 3]
    if weights.shape[0] != 1 or not channels or weights.shape[3] % channels:
        raise ShapeError(
            f"weights on an input slot must be [1, H, W, I * M] with I = {channels}, "
            f"got shape {weights.shape}"
        )
    filters = apply(layers.Transpose((3, 0, 1, 2)), weights)
    return apply(_conv(descriptor, "oihw", channels), x, filters, *bias)


def transposed_convolution(
    apply: Apply,
    descriptor: descriptors.TransposeConvolution2dDescriptor,
    x: Any,
    weights: Any,
    *bias: Any,
) -> Any:
    require_4d("the input", x)
    require_4d("the weights", weights)
    require_positive(descriptor, "m_StrideX", "m_StrideY")
    layout, pads = descriptor.m_DataLayout, _pads(descriptor)
    strides, wanted = (descriptor.m_StrideY, descriptor.m_StrideX), descriptor.m_OutputShape
    if descriptor.m_OutputShapeEnabled:
        if len(wanted) != 4:
            raise ShapeError(f"m_OutputShape must have 4 sizes, got {wanted}")
        pads = tuple(
            (before, (x.shape[axis] - 1) * stride + weights.shape[axis] - before - wanted[axis])
            for axis, stride, (before, _) in zip(image_axes(layout), strides, pads, strict=True)
        )
    # Our layer takes the weights of the convolution whose gradient it is, with O and I swapped.
    order, axes = ("oihw", (1, 0, 2, 3)) if layout == DataLayout.NCHW else ("ohwi", (3, 1, 2, 0))
    layer = layers.ConvTranspose(
        stride=strides, padding=pads, layout=LAYOUTS[layout], weights_layout=order
    )
    return apply(layer, x, apply(layers.Transpose(axes), weights), *bias)


def resize(apply: Apply, descriptor: descriptors.ResizeDescriptor, x: Any) -> Any:
    require_4d("the input", x)
    require_positive(descriptor, "m_TargetWidth", "m_TargetHeight")
    if descriptor.m_AlignCorners and descriptor.m_HalfPixelCenters:
        raise ArgumentError("m_AlignCorners and m_HalfPixelCenters cannot both be set")
    places = "half_pixel" if descriptor.m_HalfPixelCenters else "asymmetric"
    layer = layers.Resize(
        sizes=(descriptor.m_TargetHeight, descriptor.m_TargetWidth),
        axes=image_axes(descriptor.m_DataLayout),
        mode="linear" if descriptor.m_Method == ResizeMethod.Bilinear else "nearest",
        coordinates="align_corners" if descriptor.m_AlignCorners else places,
        rounding=None,
        convention="armnn",
    )
    return apply(layer, x)


def _conv(descriptor: ConvolutionDescriptor, order: str, groups: int = 1) -> layers.Conv:
    require_positive(descriptor, "m_StrideX", "m_StrideY", "m_DilationX", "m_DilationY")
    return layers.Conv(
        stride=(descriptor.m_StrideY, descriptor.m_StrideX),
        padding=_pads(descriptor),
        dilation=(descriptor.m_DilationY, descriptor.m_DilationX),
        groups=groups,
        layout=LAYOUTS[descriptor.m_DataLayout],
        weights_layout=order,
    )


def _pads(window: Window) -> Pads:
    return (window.m_PadTop, window.m_PadBottom), (window.m_PadLeft, window.m_PadRight)
