"""A pooling descriptor on its own: its output shape, its validity, and its GPU attributes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.compat.armnn.descriptors import Pooling2dDescriptor
from tilewright.compat.armnn.enums import PaddingMethod, PoolingAlgorithm
from tilewright.compat.armnn.errors import expect
from tilewright.compat.armnn.infos import TensorInfo, TensorShape, copy_of_info
from tilewright.compat.armnn.kinds import copy_of_descriptor
from tilewright.compat.armnn.steps import Step
from tilewright.compat.armnn.validation import inferred_shapes, validate

_POOLING_TYPES = {
    PoolingAlgorithm.Max: "MAX",
    PoolingAlgorithm.Average: "AVG",
    PoolingAlgorithm.L2: "L2",
}


class Padding2D(NamedTuple):
    left: int
    right: int
    top: int
    bottom: int


class Size2D(NamedTuple):
    width: int
    height: int


class Pool2dAttributes(NamedTuple):
    """A pooling as the Arm Compute Library's GPU fusion takes it, with no rounding or layout."""

    pool_type: str  # "MAX", "AVG" or "L2"
    pad: Padding2D
    pool_size: Size2D
    stride: Size2D
    exclude_padding: bool


def InferPooling2dOutputShape(
    inputShape: TensorShape | Sequence[int], descriptor: Pooling2dDescriptor
) -> TensorShape:
    """The shape of the result. Global pooling, with both strides 0, gives planes of 1 x 1."""
    step = Step("Pooling2d", copy_of_descriptor("Pooling2d", descriptor))
    return TensorShape(inferred_shapes(step, [tuple(TensorShape(inputShape))])[0])


def ValidatePooling2d(
    input: TensorInfo, output: TensorInfo, descriptor: Pooling2dDescriptor
) -> None:
    """Raises, with the reason, unless the descriptor takes such an input to such an output."""
    x, y = copy_of_info("input", input), copy_of_info("output", output)
    validate(Step("Pooling2d", copy_of_descriptor("Pooling2d", descriptor), (x,), (y,)))


def CreatePool2dAttributes(descriptor: Pooling2dDescriptor) -> Pool2dAttributes:
    """The attributes that Arm NN hands to the GPU for this descriptor."""
    expect("descriptor", descriptor, Pooling2dDescriptor)
    return Pool2dAttributes(
        _POOLING_TYPES[descriptor.m_PoolType],
        Padding2D(
            descriptor.m_PadLeft, descriptor.m_PadRight, descriptor.m_PadTop, descriptor.m_PadBottom
        ),
        Size2D(descriptor.m_PoolWidth, descriptor.m_PoolHeight),
        Size2D(descriptor.m_StrideX, descriptor.m_StrideY),
        descriptor.m_PaddingMethod == PaddingMethod.Exclude,
    )
