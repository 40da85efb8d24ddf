"""Pooling as Android's Neural Networks API states it: a list of operands.

    explicit: input, left, right, top, bottom, stride x, stride y, width, height, activation
    implicit: input, scheme, stride x, stride y, width, height, activation

Either may end with one more operand, which is true for NCHW data.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilewright.compat.armnn.descriptors import ActivationDescriptor, Pooling2dDescriptor
from tilewright.compat.armnn.enums import ActivationFunction, DataLayout, PoolingAlgorithm
from tilewright.compat.armnn.errors import InvalidArgumentException, as_armnn_errors, expect
from tilewright.compat.armnn.infos import TensorInfo, copy_of_info
from tilewright.compat.armnn.network import INetwork
from tilewright.compat.armnn.pooling import InferPooling2dOutputShape, ValidatePooling2d
from tilewright.compat.armnn.slots import IConnectableLayer, IOutputSlot
from tilewright.compat.armnn.structs import as_int32
from tilewright.errors import ArgumentError, ShapeError
from tilewright.operations.parameters import flag, is_sequence, show
from tilewright.operations.windows import resolve_padding

__all__ = [
    "FUSED_NONE",
    "FUSED_RELU",
    "FUSED_RELU1",
    "FUSED_RELU6",
    "PADDING_SAME",
    "PADDING_VALID",
    "ConvertPooling2d",
    "Pooling2dOperation",
    "ReadPooling2dOperands",
]

PADDING_SAME, PADDING_VALID = 1, 2
FUSED_NONE, FUSED_RELU, FUSED_RELU1, FUSED_RELU6 = range(4)

_PADS = ("m_PadLeft", "m_PadRight", "m_PadTop", "m_PadBottom")
_WINDOW = ("m_StrideX", "m_StrideY", "m_PoolWidth", "m_PoolHeight")
_IMPLICIT_OPERANDS, _EXPLICIT_OPERANDS = 7, 10
_SCHEMES = {PADDING_SAME: "same", PADDING_VALID: "valid"}
# The function, its upper limit and its lower one.
_ACTIVATIONS = {
    FUSED_RELU: (ActivationFunction.ReLu, 0, 0),
    FUSED_RELU1: (ActivationFunction.BoundedReLu, 1, -1),
    FUSED_RELU6: (ActivationFunction.BoundedReLu, 6, 0),
}


class Pooling2dOperation(NamedTuple):
    descriptor: Pooling2dDescriptor
    activation: ActivationDescriptor | None
    output: TensorInfo  # with the input's type, scale and offset


def ReadPooling2dOperands(
    poolType: PoolingAlgorithm, operands: Sequence[Any]
) -> Pooling2dOperation:
    """What the operands ask for. The first is a `TensorInfo`, or an output slot that has one."""
    with as_armnn_errors("Android pooling"):
        source, padding, window, activation, is_nchw = _split(operands)
        if isinstance(source, IOutputSlot):
            source = source.GetTensorInfo()
        info = copy_of_info("the input operand", source)
        descriptor = Pooling2dDescriptor(
            m_PoolType=poolType,
            m_DataLayout=DataLayout.NCHW if is_nchw else DataLayout.NHWC,
            **dict(zip(_WINDOW, window, strict=True)),
        )
        if not all(window):
            raise ArgumentError(f"the strides and the window must be at least 1, got {window}")
        if len(padding) == 1:
            padding = _implicit_padding(padding[0], descriptor, info)
        for name, amount in zip(_PADS, padding, strict=True):
            setattr(descriptor, name, amount)
        info.SetShape(InferPooling2dOutputShape(info.GetShape(), descriptor))
        return Pooling2dOperation(descriptor, _activation(activation), info)


def ConvertPooling2d(
    network: INetwork,
    poolType: PoolingAlgorithm,
    operands: Sequence[Any],
    outputInfo: TensorInfo | None = None,
    name: str | None = None,
) -> IConnectableLayer:
    """Add the pooling and its activation after the output slot that is the first operand.

    Returns the last layer added, whose output slot has its `TensorInfo`.
    """
    descriptor, activation, inferred = ReadPooling2dOperands(poolType, operands)
    source = expect("the input operand", operands[0], IOutputSlot)
    if source.GetOwningIConnectableLayer()._network is not expect("network", network, INetwork):
        raise InvalidArgumentException("the input operand is a slot of another network")
    output = inferred if outputInfo is None else outputInfo
    ValidatePooling2d(source.GetTensorInfo(), output, descriptor)
    added = [network.AddPooling2dLayer(descriptor, name)]
    if activation is not None:
        added.append(network.AddActivationLayer(activation, name and f"{name}-activation"))
    for layer in added:
        source.Connect(layer.GetInputSlot(0))
        source = layer.GetOutputSlot(0)
        source.SetTensorInfo(output)
    return added[-1]


def _split(operands: Sequence[Any]) -> tuple[Any, list[Any], list[Any], Any, bool]:
    count = len(operands) if is_sequence(operands) else 0
    required = _EXPLICIT_OPERANDS if count >= _EXPLICIT_OPERANDS else _IMPLICIT_OPERANDS
    if count not in (required, required + 1):
        raise ArgumentError(
            "it takes 7 or 8 operands with a padding scheme, or 10 or 11 with four amounts; "
            f"got {show(operands)}"
        )
    source, *numbers, activation = operands[:required]
    is_nchw = count > required and flag("the layout operand", operands[-1])
    return source, numbers[: -len(_WINDOW)], numbers[-len(_WINDOW) :], activation, is_nchw


def _implicit_padding(scheme: Any, descriptor: Pooling2dDescriptor, info: TensorInfo) -> list[int]:
    if as_int32("the padding scheme", scheme) not in _SCHEMES:
        raise ArgumentError(f"the padding scheme must be 1 (same) or 2 (valid), got {scheme}")
    if len(shape := info._sizes) != 4:
        raise ShapeError(f"the input must have 4 axes, got shape {shape}")
    rows, columns = resolve_padding(
        "the padding scheme",
        _SCHEMES[scheme],
        shape[2:] if descriptor.m_DataLayout == DataLayout.NCHW else shape[1:3],
        (descriptor.m_PoolHeight, descriptor.m_PoolWidth),
        (descriptor.m_StrideY, descriptor.m_StrideX),
    )
    return [*columns, *rows]


def _activation(code: Any) -> ActivationDescriptor | None:
    if as_int32("the activation", code) == FUSED_NONE:
        return None
    if code not in _ACTIVATIONS:
        raise ArgumentError(f"the activation must be from 0 to 3, got {code}")
    return ActivationDescriptor(*_ACTIVATIONS[code])
