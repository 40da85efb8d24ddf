"""Products, norms, reductions, elementwise layers and detection."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilewright.compat.armnn import descriptors
from tilewright.compat.armnn.enums import (
    ActivationFunction,
    ComparisonOperation,
    DataLayout,
    NormalizationAlgorithmChannel,
    NormalizationAlgorithmMethod,
    UnaryOperation,
)
from tilewright.compat.armnn.expansions.images import (
    require_4d,
    with_axes,
    written_for,
)
from tilewright.errors import ShapeError, UnsupportedError
from tilewright.graph import layers
from tilewright.graph.layers.base import Apply
from tilewright.graph.layers.detection import DetectionPostProcess
from tilewright.graph.layers.normalization import LocalResponseNorm
from tilewright.graph.layers.views import Expand
from tilewright.operations.elements import is_half
from tilewright.operations.specs import Shape, broadcast_shapes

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
_UNARY = {
    UnaryOperation.Abs: layers.Activation("abs"),
    UnaryOperation.Exp: layers.Activation("exp"),
    UnaryOperation.Sqrt: layers.Activation("sqrt"),
    UnaryOperation.Rsqrt: layers.Activation("power", (-0.5,)),
    UnaryOperation.Neg: layers.Arithmetic("negative"),
}
_COMPARISONS = {
    ComparisonOperation.Equal: "equal",
    ComparisonOperation.Greater: "greater",
    ComparisonOperation.GreaterOrEqual: "greater_equal",
    ComparisonOperation.Less: "less",
    ComparisonOperation.LessOrEqual: "less_equal",
}


def fully_connected(
    apply: Apply, descriptor: descriptors.FullyConnectedDescriptor, x: Any, weights: Any, *bias: Any
) -> Any:
    if len(x.shape) < 2 or len(weights.shape) != 2:
        raise ShapeError(
            f"the input must have 2 or more axes and the weights 2, "
            f"got shapes {x.shape} and {weights.shape}"
        )
    if descriptor.m_TransposeWeightMatrix:
        weights = apply(layers.Transpose(), weights)
    y = apply(layers.MatMul(), apply(layers.Flatten(), x), weights)
    for vector in bias:
        if vector.shape != y.shape[1:]:
            raise ShapeError(f"the bias must have shape {y.shape[1:]}, got {vector.shape}")
        y = apply(layers.Arithmetic("add"), y, vector)
    return y


def batch_normalization(
    apply: Apply, descriptor: descriptors.BatchNormalizationDescriptor, x: Any, *vectors: Any
) -> Any:
    require_4d("the input", x)
    mean, variance, beta, gamma = vectors
    axis = 1 if descriptor.m_DataLayout == DataLayout.NCHW else 3
    return apply(layers.BatchNorm(descriptor.m_Eps, axis), x, gamma, beta, mean, variance)


@written_for(DataLayout.NCHW)
def instance_normalization(
    apply: Apply, descriptor: descriptors.InstanceNormalizationDescriptor, x: Any
) -> Any:
    vectors = (np.full(x.shape[1], n, np.float32) for n in (descriptor.m_Gamma, descriptor.m_Beta))
    return apply(layers.GroupNorm(epsilon=descriptor.m_Eps), x, *vectors)


def l2_normalization(
    apply: Apply, descriptor: descriptors.L2NormalizationDescriptor, x: Any
) -> Any:
    """An input of fewer than 4 axes lacks the first ones."""
    images = apply(layers.Reshape((1,) * (4 - len(x.shape)) + x.shape), _widened(apply, x))
    require_4d("the input", images)
    axis = 1 if descriptor.m_DataLayout == DataLayout.NCHW else 3
    squares = apply(layers.Reduce("sum_square", axis, keepdims=True), images)
    norms = apply(layers.Activation("sqrt"), apply(layers.Clip(low=descriptor.m_Eps), squares))
    return apply(layers.Reshape(x.shape), apply(layers.Arithmetic("divide"), images, norms))


@written_for(DataLayout.NCHW)
def normalization(apply: Apply, descriptor: descriptors.NormalizationDescriptor, x: Any) -> Any:
    if descriptor.m_NormMethodType != NormalizationAlgorithmMethod.LocalBrightness:
        raise UnsupportedError("as in Arm NN, the only method is LocalBrightness")
    radius, alpha, beta = descriptor.m_NormSize // 2, descriptor.m_Alpha, descriptor.m_Beta
    size = 2 * radius + 1
    if descriptor.m_NormChannelType == NormalizationAlgorithmChannel.Across:
        return apply(LocalResponseNorm(size, alpha * size, beta, descriptor.m_K), x)
    x = _widened(apply, x)
    window = layers.Pool("average", size, 1, radius, divisor="kernel")
    means = apply(window, apply(layers.Activation("square"), x))
    factors = apply(layers.Activation("power", (-beta, alpha * size**2, descriptor.m_K)), means)
    return apply(layers.Arithmetic("multiply"), factors, x)


def softmax(
    apply: Apply, descriptor: descriptors.SoftmaxDescriptor, x: Any, *, log: bool = False
) -> Any:
    if descriptor.m_Beta != 1:
        x = apply(layers.Activation("linear", (descriptor.m_Beta,)), _widened(apply, x))
    return apply(layers.Softmax(descriptor.m_Axis, log), x)


def mean(apply: Apply, descriptor: descriptors.MeanDescriptor, x: Any) -> Any:
    axes = sorted(set(descriptor.m_Axis)) or range(len(x.shape))
    return with_axes(apply, apply(layers.Reduce("mean", axes, descriptor.m_KeepDims), x))


def arg_min_max(apply: Apply, descriptor: descriptors.ArgMinMaxDescriptor, x: Any) -> Any:
    kind = f"arg{descriptor.m_Function.name.lower()}"
    return with_axes(apply, apply(layers.Reduce(kind, descriptor.m_Axis), x))


def activation(apply: Apply, descriptor: descriptors.ActivationDescriptor, x: Any) -> Any:
    if descriptor.m_Function == ActivationFunction.BoundedReLu:
        return apply(layers.Clip(low=descriptor.m_B, high=descriptor.m_A), x)
    kind, count = _ACTIVATIONS[descriptor.m_Function]
    return apply(layers.Activation(kind, (descriptor.m_A, descriptor.m_B)[:count]), x)


def unary(apply: Apply, descriptor: descriptors.ElementwiseUnaryDescriptor, x: Any) -> Any:
    return apply(_UNARY[descriptor.m_Operation], x)


def arithmetic(kind: str, apply: Apply, descriptor: object, *inputs: Any) -> Any:
    return apply(layers.Arithmetic(kind), *inputs)


def prelu(apply: Apply, descriptor: object, x: Any, slopes: Any) -> Any:
    if (shape := broadcast_shapes(x.shape, slopes.shape)) != x.shape:
        x = apply(Expand(shape), x)
    return apply(layers.Activation("prelu"), x, slopes)


def comparison(apply: Apply, descriptor: descriptors.ComparisonDescriptor, a: Any, b: Any) -> Any:
    if descriptor.m_Operation == ComparisonOperation.NotEqual:
        return apply(layers.Arithmetic("logical_not"), apply(layers.Arithmetic("equal"), a, b))
    return apply(layers.Arithmetic(_COMPARISONS[descriptor.m_Operation]), a, b)


def fill(apply: Apply, descriptor: descriptors.FillDescriptor, sizes: Any, *, shape: Shape) -> Any:
    """As in Arm NN, the shape is that of the output slot, whatever sizes the input holds."""
    if sizes.shape != (len(shape),):
        raise ShapeError(
            f"its input of shape {sizes.shape} must have a size for each axis of {shape}, "
            "the shape on its output slot"
        )
    return apply(Expand(shape), np.array(descriptor.m_Value, np.float32))


def detection(
    apply: Apply, descriptor: descriptors.DetectionPostProcessDescriptor, *inputs: Any
) -> Any:
    layer = DetectionPostProcess(
        labels=descriptor.m_NumClasses,
        most=descriptor.m_MaxDetections,
        scales=[getattr(descriptor, f"m_Scale{name}") for name in "YXHW"],
        score_threshold=descriptor.m_NmsScoreThreshold,
        overlap_threshold=descriptor.m_NmsIouThreshold,
        most_per_class=descriptor.m_DetectionsPerClass if descriptor.m_UseRegularNms else None,
        classes_per_box=descriptor.m_MaxClassesPerDetection,
    )
    return apply(layer, *inputs, results=4)


def _widened(apply: Apply, x: Any) -> Any:
    """Float16 as Float32, so that a chain of layers rounds only its result."""
    return apply(layers.Cast("float32"), x) if is_half(x.dtype) else x
