"""Layers, and the slots by which they are connected."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace

from tilewright.compat.armnn.descriptors import BaseDescriptor
from tilewright.compat.armnn.errors import (
    InvalidArgumentException,
    LayerValidationException,
    expect,
)
from tilewright.compat.armnn.infos import TensorInfo, TensorShape, checked_index, copy_of_info
from tilewright.compat.armnn.steps import Step
from tilewright.compat.armnn.structs import MOST_SLOTS, as_list
from tilewright.compat.armnn.validation import inferred_shapes, validate


class IInputSlot:
    """Where a layer takes a tensor from at most one output slot."""

    def __init__(self, owner: IConnectableLayer) -> None:
        self._owner = owner
        self._source: IOutputSlot | None = None

    def GetConnection(self) -> IOutputSlot | None:
        return self._source

    def GetOwningIConnectableLayer(self) -> IConnectableLayer:
        return self._owner


class IOutputSlot:
    """Where a layer gives a tensor to any number of input slots."""

    def __init__(self, owner: IConnectableLayer, index: int) -> None:
        self._owner, self._index = owner, index
        self._info = TensorInfo()
        self._is_set = False
        self._connections: list[IInputSlot] = []

    def Connect(self, destination: IInputSlot) -> int:
        """Connect this slot to an input slot, and return the index of the connection."""
        reader = expect("the destination", destination, IInputSlot)._owner
        if reader._network is not self._owner._network:
            raise InvalidArgumentException(f"{self._owner} and {reader} are in different networks")
        if destination._source is not None:
            raise InvalidArgumentException(f"that input slot of {reader} already has a connection")
        destination._source = self
        self._connections.append(destination)
        return len(self._connections) - 1

    def Disconnect(self, slot: IInputSlot) -> None:
        if expect("the slot", slot, IInputSlot)._source is self:
            slot._source = None
            self._connections.remove(slot)

    def GetNumConnections(self) -> int:
        return len(self._connections)

    def GetConnection(self, index: int) -> IInputSlot:
        return self._connections[checked_index("connection", index, len(self._connections))]

    def SetTensorInfo(self, tensorInfo: TensorInfo) -> None:
        self._info, self._is_set = copy_of_info("tensorInfo", tensorInfo), True

    def GetTensorInfo(self) -> TensorInfo:
        return self._info

    def IsTensorInfoSet(self) -> bool:
        return self._is_set

    def CalculateIndexOnOwner(self) -> int:
        return self._index

    def GetOwningLayerGuid(self) -> int:
        return self._owner.GetGuid()

    def GetOwningIConnectableLayer(self) -> IConnectableLayer:
        return self._owner

    def __iter__(self) -> Iterator[IInputSlot]:
        return iter(tuple(self._connections))

    __len__ = GetNumConnections
    __getitem__ = GetConnection


class IConnectableLayer:
    """A layer of an `INetwork`, whose `Add...Layer` methods make them."""

    def __init__(self, network: object, step: Step, inputs: int, outputs: int) -> None:
        self._network = network
        self._step = step  # not connected: its inputs are only its constants
        self._inputs = [IInputSlot(self) for _ in range(inputs)]
        self._outputs = [IOutputSlot(self, index) for index in range(outputs)]

    def GetName(self) -> str:
        return self._step.name

    def GetGuid(self) -> int:
        return self._step.guid

    def GetParameters(self) -> BaseDescriptor:
        """A copy of the descriptor, or a `NullDescriptor`."""
        return deepcopy(self._step.descriptor)

    def GetNumInputSlots(self) -> int:
        return len(self._inputs)

    def GetNumOutputSlots(self) -> int:
        return len(self._outputs)

    def GetInputSlot(self, index: int) -> IInputSlot:
        return self._inputs[checked_index("input slot", index, len(self._inputs))]

    def GetOutputSlot(self, index: int) -> IOutputSlot:
        return self._outputs[checked_index("output slot", index, len(self._outputs))]

    def InferOutputShapes(self, inputShapes: Sequence[TensorShape]) -> list[TensorShape]:
        """The shape for each output slot, given one for each input slot."""
        shapes = as_list(
            "inputShapes", inputShapes, lambda _, shape: tuple(TensorShape(shape)), MOST_SLOTS
        )
        if len(shapes) != len(self._inputs):
            raise InvalidArgumentException(
                f"{self} has {len(self._inputs)} input slots, but got {len(shapes)} shapes"
            )
        if not self._step.computes:
            return [TensorShape(slot._info.GetShape()) for slot in self._outputs]
        step = replace(self._step, outputs=tuple(slot._info for slot in self._outputs))
        shapes += [constant._sizes for constant in self._step.inputs]
        return list(map(TensorShape, inferred_shapes(step, shapes)))

    def ValidateTensorShapesFromInputs(self) -> None:
        """Raises unless the layer is connected, and its shapes and types fit its descriptor."""
        validate(self._snapshot(), mixes_floats=True)

    def __repr__(self) -> str:
        return str(self._step)

    def _snapshot(self) -> Step:
        sources = []
        for index, slot in enumerate(self._inputs):
            if slot._source is None:
                raise LayerValidationException(f"{self}: input slot {index} is not connected")
            sources.append(slot._source)
        return replace(
            self._step,
            inputs=(*(TensorInfo(source._info) for source in sources), *self._step.inputs),
            outputs=tuple(TensorInfo(slot._info) for slot in self._outputs or sources),
            sources=tuple(source._owner._step.key_of(source._index) for source in sources),
        )
