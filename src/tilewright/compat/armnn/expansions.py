"""Each type of Arm NN layer in terms of the layers of our graph, on real numbers.

An expansion takes `apply`, the descriptor and the inputs, of which it reads only the shapes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from tilewright.compat.armnn.descriptors import (
    ActivationDescriptor,
    BaseDescriptor,
    BatchNormalizationDescriptor,
    ConvolutionDescriptor,
    MeanDescriptor,
    PadDescriptor,
    Pooling2dDescriptor,
)
from tilewright.compat.armnn.enums import (
    ActivationFunction,
    DataLayout,
    OutputShapeRounding,
    PaddingMethod,
    PaddingMode,
)
from tilewright.compat.armnn.steps import LayerType
from tilewright.errors import ArgumentError, ShapeError
from tilewright.graph import layers
from tilewright.graph.layers.base import Apply
from tilewright.operations.windows import Pads

_LAYOUTS = {DataLayout.NCHW: "channels_first", DataLayout.NHWC: "channels_last"}
_DIVISORS = {PaddingMethod.Exclude: "valid", PaddingMethod.IgnoreValue: "padded"}
_PADDING_MODES = {
    PaddingMode.Constant: "zeros",
    PaddingMode.Reflect: "reflect",
    PaddingMode.Symmetric: "symmetric",
}
# The post-op, and how many of m_A and m_B are its numbers.
_ACTIVATIONS = {
    ActivationFunction.Sigmoid: ("sigmoid", 0),
    ActivationFunction.TanH: ("tanh", 2),
    ActivationFunction.Linear: ("linear", 2),
    ActivationFunction.ReLu: ("relu", 0),
    ActivationFunction.SoftReLu: ("softplus", 0),
    ActivationFunction.LeakyReLu: ("leaky_relu", 1),
    ActivationFunction.Abs: ("abs", 0),
    ActivationFunction.Sqrt: ("sqrt", 0),
    ActivationFunction.Square: ("square", 0),
    ActivationFunction.Elu: ("elu", 1),
    ActivationFunction.HardSwish: ("hard_swish", 0),
}


def _pooling(apply: Apply, descriptor: Pooling2dDescriptor, x: Any) -> Any:
    _require_4d("the input", x)
    window: dict[str, Any] = {}
    if descriptor.m_StrideX or descriptor.m_StrideY:
        if not (descriptor.m_StrideX and descriptor.m_StrideY):
            raise ArgumentError(
                f"m_StrideX is {descriptor.m_StrideX} and m_StrideY is {descriptor.m_StrideY}, "
                "but a stride can only be 0 in global pooling, where both are"
            )
        _require_positive(descriptor, "m_PoolWidth", "m_PoolHeight")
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
        layout=_LAYOUTS[descriptor.m_DataLayout],
        **window,
    )
    return apply(pool, x)


def _pad(apply: Apply, descriptor: PadDescriptor, x: Any) -> Any:
    widths, mode = descriptor.m_PadList, descriptor.m_PaddingMode
    if len(widths) != len(x.shape):
        raise ShapeError(f"m_PadList needs a pair for each axis of {x.shape}, got {widths}")
    if mode != PaddingMode.Constant:
        for size, pair in zip(x.shape, widths, strict=True):
            if max(pair) > (most := size - (mode == PaddingMode.Reflect)):
                raise ShapeError(
                    f"PaddingMode_{mode.name} pads an axis of {size} by at most {most}, got {pair}"
                )
    return apply(layers.Pad(widths, _PADDING_MODES[mode], descriptor.m_PadValue), x)


def _convolution(
    apply: Apply, descriptor: ConvolutionDescriptor, x: Any, weights: Any, *bias: Any
) -> Any:
    _require_4d("the input", x)
    _require_4d("the weights", weights)
    order = "oihw" if descriptor.m_DataLayout == DataLayout.NCHW else "ohwi"
    return apply(_conv(descriptor, order), x, weights, *bias)


def _depthwise_convolution(
    apply: Apply, descriptor: ConvolutionDescriptor, x: Any, weights: Any, *bias: Any
) -> Any:
    _require_4d("the input", x)
    _require_4d("the weights", weights)
    multiplier, channels, *window = weights.shape
    by_channel = apply(layers.Transpose((1, 0, 2, 3)), weights)
    filters = apply(layers.Reshape((channels * multiplier, 1, *window)), by_channel)
    return apply(_conv(descriptor, "oihw", channels), x, filters, *bias)


def _batch_normalization(
    apply: Apply, descriptor: BatchNormalizationDescriptor, x: Any, *vectors: Any
) -> Any:
    _require_4d("the input", x)
    mean, variance, beta, gamma = vectors
    axis = 1 if descriptor.m_DataLayout == DataLayout.NCHW else 3
    return apply(layers.BatchNorm(descriptor.m_Eps, axis), x, gamma, beta, mean, variance)


def _mean(apply: Apply, descriptor: MeanDescriptor, x: Any) -> Any:
    axes = sorted(set(descriptor.m_Axis)) or range(len(x.shape))
    y = apply(layers.Reduce("mean", axes, descriptor.m_KeepDims), x)
    return y if y.shape else apply(layers.Reshape((1,)), y)


def _activation(apply: Apply, descriptor: ActivationDescriptor, x: Any) -> Any:
    if descriptor.m_Function == ActivationFunction.BoundedReLu:
        return apply(layers.Clip(low=descriptor.m_B, high=descriptor.m_A), x)
    kind, count = _ACTIVATIONS[descriptor.m_Function]
    return apply(layers.Activation(kind, (descriptor.m_A, descriptor.m_B)[:count]), x)


def _addition(apply: Apply, descriptor: BaseDescriptor, a: Any, b: Any) -> Any:
    return apply(layers.Arithmetic("add"), a, b)


def _unchanged(apply: Apply, descriptor: BaseDescriptor, x: Any) -> Any:
    return x


EXPANSIONS: Mapping[LayerType, Callable[..., Any]] = {
    LayerType.Activation: _activation,
    LayerType.Addition: _addition,
    LayerType.BatchNormalization: _batch_normalization,
    LayerType.ConvertFp16ToFp32: _unchanged,
    LayerType.ConvertFp32ToFp16: _unchanged,
    LayerType.Convolution2d: _convolution,
    LayerType.DepthwiseConvolution2d: _depthwise_convolution,
    LayerType.Dequantize: _unchanged,
    LayerType.Mean: _mean,
    LayerType.Pad: _pad,
    LayerType.Pooling2d: _pooling,
    LayerType.Quantize: _unchanged,
}


def _conv(descriptor: ConvolutionDescriptor, order: str, groups: int = 1) -> layers.Conv:
    _require_positive(descriptor, "m_StrideX", "m_StrideY", "m_DilationX", "m_DilationY")
    return layers.Conv(
        stride=(descriptor.m_StrideY, descriptor.m_StrideX),
        padding=_pads(descriptor),
        dilation=(descriptor.m_DilationY, descriptor.m_DilationX),
        groups=groups,
        layout=_LAYOUTS[descriptor.m_DataLayout],
        weights_layout=order,
    )


def _pads(window: Pooling2dDescriptor | ConvolutionDescriptor) -> Pads:
    return (window.m_PadTop, window.m_PadBottom), (window.m_PadLeft, window.m_PadRight)


def _require_4d(what: str, tensor: Any) -> None:
    if len(tensor.shape) != 4:
        raise ShapeError(f"{what} must have 4 axes, got shape {tensor.shape}")


def _require_positive(descriptor: BaseDescriptor, *members: str) -> None:
    if zeros := [name for name in members if not getattr(descriptor, name)]:
        raise ArgumentError(f"{' and '.join(zeros)} must be at least 1, got 0")
