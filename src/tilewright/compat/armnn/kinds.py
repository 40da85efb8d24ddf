"""The types of layer: for each, its expansion, its slots and the types of its tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from copy import deepcopy
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

from tilewright.compat.armnn import descriptors
from tilewright.compat.armnn.descriptors import BaseDescriptor, NullDescriptor
from tilewright.compat.armnn.enums import DataType
from tilewright.compat.armnn.errors import InvalidArgumentException, expect
from tilewright.compat.armnn.expansions import movement, numeric, windows
from tilewright.compat.armnn.infos import QUANTIZED
from tilewright.compat.armnn.structs import MOST_SLOTS

Types = tuple[DataType, ...]

FLOATS = (DataType.Float32, DataType.Float16)
BYTES = (DataType.QAsymmU8, DataType.QAsymmS8, DataType.QSymmS8)
_REALS = (*FLOATS, DataType.QAsymmU8, DataType.QAsymmS8, DataType.QSymmS16)
_INTEGERS = (DataType.Signed32,)
_NUMBERS = (*_REALS, *_INTEGERS)
_ALL = tuple(DataType)


class Reads(Enum):
    """What an expansion takes a quantised input for."""

    REALS = auto()
    RESULTS = auto()  # integers at the scale of the result
    BITS = auto()  # its own integers, which the result then holds at whatever scale it has


class Kind(NamedTuple):
    """What a type of layer does."""

    expand: Callable[..., Any] = movement.unchanged
    slots: int = 1  # for inputs, unless the descriptor counts them
    takes: tuple[Types, ...] = (_REALS,)  # for each input; the last serves all further ones
    gives: Types | None = None  # by default the type of the first input
    reads: Reads = Reads.REALS
    has_weights: bool = False  # and perhaps a bias, whose types follow from the first input's


def _arithmetic(name: str) -> Kind:
    return Kind(partial(numeric.arithmetic, name), 2, (_NUMBERS,))


_copy = partial(Kind, takes=(_ALL,), reads=Reads.BITS)
_move = partial(Kind, takes=(_ALL,), reads=Reads.RESULTS)

_KINDS: Mapping[str, Kind] = {
    "Activation": Kind(numeric.activation),
    "Addition": _arithmetic("add"),
    "ArgMinMax": Kind(numeric.arg_min_max, takes=(_NUMBERS,), gives=_INTEGERS),
    "BatchNormalization": Kind(numeric.batch_normalization),
    "BatchToSpaceNd": _move(movement.batch_to_space),
    "Comparison": Kind(numeric.comparison, 2, (_NUMBERS,), (DataType.Boolean,)),
    "Concat": _move(movement.concat),
    "Constant": _copy(slots=0),
    "ConvertFp16ToFp32": Kind(takes=(FLOATS,), gives=FLOATS),
    "ConvertFp32ToFp16": Kind(takes=(FLOATS,), gives=FLOATS),
    "Convolution2d": Kind(windows.convolution, has_weights=True),
    "DepthToSpace": _copy(movement.depth_to_space),
    "DepthwiseConvolution2d": Kind(windows.depthwise_convolution, has_weights=True),
    "Dequantize": Kind(takes=(QUANTIZED,), gives=FLOATS),
    "DetectionPostProcess": Kind(numeric.detection, 2, gives=FLOATS),
    "Division": _arithmetic("divide"),
    "ElementwiseUnary": Kind(numeric.unary),
    "Fill": Kind(numeric.fill, takes=(_INTEGERS,), gives=_NUMBERS),
    "Floor": Kind(partial(numeric.arithmetic, "floor")),
    "FullyConnected": Kind(numeric.fully_connected, has_weights=True),
    "Gather": Kind(movement.gather, 2, (_ALL, _INTEGERS), reads=Reads.RESULTS),
    "Input": Kind(slots=0),
    "InstanceNormalization": Kind(numeric.instance_normalization),
    "L2Normalization": Kind(numeric.l2_normalization),
    "LogSoftmax": Kind(partial(numeric.softmax, log=True)),
    "Maximum": _arithmetic("maximum"),
    "Mean": Kind(numeric.mean),
    "Minimum": _arithmetic("minimum"),
    "Multiplication": _arithmetic("multiply"),
    "Normalization": Kind(numeric.normalization),
    "Output": Kind(),
    "Pad": Kind(movement.pad, reads=Reads.RESULTS),
    "Permute": _copy(movement.permute),
    "Pooling2d": Kind(windows.pooling),
    "PreCompiled": Kind(),  # all the layers of a parsed file, as a graph
    "Prelu": Kind(numeric.prelu, 2),
    "Quantize": Kind(takes=(FLOATS + QUANTIZED,), gives=QUANTIZED),
    "Reshape": _copy(movement.reshape),
    "Resize": Kind(windows.resize),
    "Slice": _copy(movement.plain_slice),
    "Softmax": Kind(numeric.softmax),
    "SpaceToBatchNd": _move(movement.space_to_batch),
    "SpaceToDepth": _move(movement.space_to_depth),
    "Splitter": Kind(movement.splitter, takes=(_ALL,)),
    "Stack": _move(movement.stack),
    "StridedSlice": _copy(movement.strided_slice),
    "Subtraction": _arithmetic("subtract"),
    "Transpose": _copy(movement.transpose),
    "TransposeConvolution2d": Kind(windows.transposed_convolution, has_weights=True),
}
kind_of = _KINDS.__getitem__


def copy_of_descriptor(type: str, descriptor: Any) -> BaseDescriptor:
    """A copy of a descriptor, which must be of the class that is named after the type of layer."""
    kind: Any = getattr(descriptors, f"{type}Descriptor", None)
    if kind is None:
        return NullDescriptor()
    checked: BaseDescriptor = expect(f"the descriptor of a {type} layer", descriptor, kind)
    return deepcopy(checked)


def slot_counts(type: str, descriptor: BaseDescriptor) -> tuple[int, int]:
    """The numbers of input slots and of output slots, not counting any for weights."""
    match descriptor:
        case descriptors.ConcatDescriptor():
            counts = descriptor.GetNumViews(), 1
        case descriptors.SplitterDescriptor():
            counts = 1, descriptor.GetNumViews()
        case descriptors.StackDescriptor():
            counts = descriptor.m_NumInputs, 1
        case descriptors.DetectionPostProcessDescriptor():
            return 2, 4
        case _:
            return kind_of(type).slots, int(type != "Output")
    if not 1 <= min(counts) <= max(counts) <= MOST_SLOTS:
        raise InvalidArgumentException(
            f"a {type} layer needs 1 to {MOST_SLOTS} slots on each side, got {counts}"
        )
    return counts
