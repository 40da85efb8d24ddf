"""Tensors with their data, and the lists of them that `EnqueueWorkload` takes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Self, TypeVar

import numpy as np

from tilewright.compat.armnn.enums import DataType
from tilewright.compat.armnn.errors import InvalidArgumentException, WrongTypeError, expect
from tilewright.compat.armnn.infos import TensorInfo, TensorShape
from tilewright.compat.armnn.structs import as_int32
from tilewright.errors import DTypeError, ShapeError
from tilewright.graph.limits import require_memory
from tilewright.operations.intake import Array, as_array
from tilewright.operations.parameters import is_sequence, show
from tilewright.runtime.arrays import aligned_bytes

T = TypeVar("T")


class BaseTensor:
    """A `TensorInfo` with memory. A copy of a tensor shares that memory."""

    def __init__(self, source: BaseTensor | TensorInfo | None = None) -> None:
        self._info = TensorInfo()
        self._memory: Array | None = None
        if isinstance(source, BaseTensor):
            self._info, self._memory = TensorInfo(source._info), source._memory
        elif source is not None:
            self._info = TensorInfo(expect("a tensor's first argument", source, TensorInfo))

    def GetInfo(self) -> TensorInfo:
        return self._info

    def GetShape(self) -> TensorShape:
        return self._info.GetShape()

    def GetDataType(self) -> DataType:
        return self._info.GetDataType()

    def GetNumDimensions(self) -> int:
        return self._info.GetNumDimensions()

    def GetNumBytes(self) -> int:
        return self._info.GetNumBytes()

    def GetNumElements(self) -> int:
        return self._info.GetNumElements()

    def get_memory_area(self) -> Array | None:
        """The array that holds the data, or None for an empty tensor."""
        return self._memory

    def __copy__(self) -> Self:
        return type(self)(self)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}{{DataType: {self.GetDataType()}, "
            f"NumBytes: {self.GetNumBytes()}, NumDimensions: {self.GetNumDimensions()}, "
            f"NumElements: {self.GetNumElements()}}}"
        )

    def _array(self, name: str, info: TensorInfo | None = None) -> Array:
        """The data in the shape of `info`, by default the tensor's own."""
        if self._memory is None:
            raise InvalidArgumentException(f"{name} is an empty tensor")
        info = info or self._info
        _check_fit(name, self._memory, info)
        return self._memory.reshape(info._sizes or (0,))


class Tensor(BaseTensor):
    """Memory that a network writes to: `Tensor(info)`. PyArmNN ignores any further argument."""

    def __init__(self, source: Tensor | TensorInfo | None = None, *ignored: Any) -> None:
        if isinstance(source, ConstTensor):
            raise WrongTypeError("a Tensor cannot share the read-only memory of a ConstTensor")
        super().__init__(source)
        if isinstance(source, TensorInfo):
            require_memory(f"a Tensor of shape {source._sizes}", source.GetNumBytes())
            self._memory = aligned_bytes(source.GetNumBytes(), np.zeros).view(source._dtype)


class ConstTensor(BaseTensor):
    """A read-only view of an array that has the type and the size of the info."""

    def __init__(self, source: BaseTensor | TensorInfo | None = None, data: Any = None) -> None:
        super().__init__(source)
        if isinstance(source, TensorInfo) != (data is not None):
            raise WrongTypeError("a ConstTensor takes a TensorInfo and an array, or another tensor")
        if data is not None:
            self._memory = as_array("ConstTensor: the data", data).view()
            self._memory.flags.writeable = False
            _check_fit("ConstTensor: the data", self._memory, self._info)


_USUAL_PAIRS: dict[type, list[tuple[type, type]]] = {
    TensorInfo: [(int, TensorInfo)],
    BaseTensor: [(int, ConstTensor), (int, Tensor)],
    Tensor: [(int, Tensor)],
}


def make_input_tensors(
    inputs_binding_info: Sequence[tuple[int, TensorInfo]], input_data: Sequence[Any]
) -> list[tuple[int, ConstTensor]]:
    """The inputs of `EnqueueWorkload`, from (id, info) pairs and as many arrays."""
    infos = bindings("inputs_binding_info", inputs_binding_info, TensorInfo)
    if not is_sequence(input_data) or len(input_data) != len(infos):
        raise InvalidArgumentException(
            f"input_data must be a list of {len(infos)} arrays, one for each binding; "
            f"got {show(input_data)}"
        )
    pairs = zip(infos, input_data, strict=True)
    return [(number, ConstTensor(info, data)) for (number, info), data in pairs]


def make_output_tensors(
    outputs_binding_info: Iterable[tuple[int, TensorInfo]],
) -> list[tuple[int, Tensor]]:
    """The outputs of `EnqueueWorkload`, from (id, info) pairs."""
    infos = bindings("outputs_binding_info", outputs_binding_info, TensorInfo)
    return [(number, Tensor(info)) for number, info in infos]


def workload_tensors_to_ndarray(workload_tensors: Iterable[tuple[int, BaseTensor]]) -> list[Array]:
    """A view of each tensor's memory in its shape."""
    tensors = bindings("workload_tensors", workload_tensors, BaseTensor)
    return [tensor._array(f"tensor {number}") for number, tensor in tensors]


def bindings(name: str, pairs: Any, kind: type[T]) -> list[tuple[int, T]]:
    if type(pairs) is list:  # what `make_input_tensors` gives passes without the slower checks
        for pair in pairs:
            if type(pair) is not tuple or tuple(map(type, pair)) not in _USUAL_PAIRS[kind]:
                break
        else:
            return pairs
    listed: list[Any] = list(pairs) if isinstance(pairs, Iterable) else [None]
    if not all(is_sequence(pair) and len(pair) == 2 for pair in listed):
        raise WrongTypeError(f"{name} must list (id, {kind.__name__}) pairs, got {show(pairs)}")
    return [
        (as_int32(f"an id in {name}", number), expect(f"a value in {name}", value, kind))
        for number, value in listed
    ]


def _check_fit(name: str, array: Array, info: TensorInfo) -> None:
    if array.dtype is not info._dtype and array.dtype.name != info._dtype.name:
        raise DTypeError(
            f"{name} has type {array.dtype}, but DataType_{info.GetDataType().name} "
            f"needs {info._dtype}"
        )
    if array.size != info.GetNumElements():
        raise ShapeError(
            f"{name} has {array.size} elements, but shape {info._sizes} "
            f"needs {info.GetNumElements()}"
        )
