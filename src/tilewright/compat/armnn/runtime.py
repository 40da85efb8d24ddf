"""The runtime, which compiles optimised networks and runs them."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tilewright.compat.armnn.backends import IDeviceSpec, engine_of
from tilewright.compat.armnn.errors import InvalidArgumentException, as_armnn_errors, expect
from tilewright.compat.armnn.infos import TensorInfo
from tilewright.compat.armnn.optimizer import IOptimizedNetwork
from tilewright.compat.armnn.steps import LayerType, Step
from tilewright.compat.armnn.structs import Struct, as_int32, boolean, member
from tilewright.compat.armnn.tensors import BaseTensor, Tensor, bindings
from tilewright.compat.armnn.translation import translate
from tilewright.graph import Model
from tilewright.operations.intake import Array


@dataclass(kw_only=True)
class CreationOptions(Struct):
    """Options of a runtime, kept for scripts that set them. They change nothing."""

    m_EnableGpuProfiling: bool = boolean()
    m_DynamicBackendsPath: str = member(partial(expect, kind=str), "")


@dataclass
class INetworkProperties(Struct):
    """Permissions to work in the caller's memory. They change nothing."""

    m_ImportEnabled: bool = boolean()
    m_ExportEnabled: bool = boolean()


class IRuntime:
    """Holds loaded networks by number. Any number of threads may run one at once."""

    def __init__(self, options: CreationOptions | None = None) -> None:
        if options is not None:
            expect("options", options, CreationOptions)
        self._networks: dict[int, _LoadedNetwork] = {}
        self._numbers = itertools.count()

    def GetDeviceSpec(self) -> IDeviceSpec:
        return IDeviceSpec()

    def LoadNetwork(
        self, network: IOptimizedNetwork, networkProperties: INetworkProperties | None = None
    ) -> tuple[int, str]:
        """Compile the network. Returns its number, and an empty message: a failure raises."""
        if networkProperties is not None:
            expect("networkProperties", networkProperties, INetworkProperties)
        loaded = _LoadedNetwork(expect("network", network, IOptimizedNetwork)._steps)
        number = next(self._numbers)
        self._networks[number] = loaded
        return number, ""

    def UnloadNetwork(self, networkId: int) -> None:
        self._network(networkId)
        self._networks.pop(networkId, None)

    def GetInputTensorInfo(self, networkId: int, layerId: int) -> TensorInfo:
        return _info("input", self._network(networkId).inputs, layerId)

    def GetOutputTensorInfo(self, networkId: int, layerId: int) -> TensorInfo:
        return _info("output", self._network(networkId).outputs, layerId)

    def EnqueueWorkload(
        self,
        networkId: int,
        inputTensors: Iterable[tuple[int, BaseTensor]],
        outputTensors: Iterable[tuple[int, Tensor]],
    ) -> None:
        """Run the network, and return when the output tensors hold its results."""
        network = self._network(networkId)
        inputs = _arrays("input", network.inputs, inputTensors, BaseTensor)
        outputs = _arrays("output", network.outputs, outputTensors, Tensor)
        arrays = {step.key: array for step, array in inputs}
        for model in network.models:
            arrays |= model.run({key: arrays[key] for key in model.inputs})
        # An input that is also a result may lie in the memory of an output tensor.
        arrays |= {step.key: array.copy() for step, array in inputs if step.key in network.results}
        for step, array in outputs:
            array[...] = arrays[step.sources[0]]

    def _network(self, number: Any) -> _LoadedNetwork:
        if (network := self._networks.get(as_int32("networkId", number))) is None:
            raise InvalidArgumentException(
                f"no network is loaded with id {number}; the ids are {list(self._networks)}"
            )
        return network


class _LoadedNetwork:
    def __init__(self, steps: Sequence[Step]) -> None:
        self.inputs = _by_id(steps, LayerType.Input)
        self.outputs = _by_id(steps, LayerType.Output)
        self.results = {step.sources[0] for step in self.outputs.values()}
        with as_armnn_errors("LoadNetwork"):
            self.models = [model.prepare() for model in _models(steps)]


def _by_id(steps: Sequence[Step], kind: LayerType) -> dict[int, Step]:
    return {step.binding: step for step in steps if step.type == kind and step.binding is not None}


def _models(steps: Sequence[Step]) -> Iterator[Model]:
    """A model for each run of consecutive layers on the same engine."""
    reads = Counter(key for step in steps for key in step.sources)
    computing = (step for step in steps if step.computes)
    for engine, group in itertools.groupby(computing, lambda step: engine_of(step.backend)):
        run = list(group)
        own_reads = Counter(key for step in run for key in step.sources)
        if kept := [step.key for step in run if reads[step.key] > own_reads[step.key]]:
            yield Model(translate(run, kept), engine)


def _info(role: str, steps: Mapping[int, Step], number: Any) -> TensorInfo:
    if as_int32("layerId", number) not in steps:
        raise InvalidArgumentException(f"no {role} has id {number}; the ids are {sorted(steps)}")
    return TensorInfo(steps[number].output)


def _arrays(
    role: str, steps: Mapping[int, Step], tensors: Any, kind: type[BaseTensor]
) -> list[tuple[Step, Array]]:
    given = bindings(f"{role}Tensors", tensors, kind)
    numbers = [number for number, _ in given]
    if len(numbers) != len(steps) or set(numbers) != steps.keys():
        raise InvalidArgumentException(
            f"EnqueueWorkload: the network's {role}s have ids {sorted(steps)}, got {numbers}"
        )
    with as_armnn_errors("EnqueueWorkload"):
        return [(steps[n], tensor._array(f"{role} {n}", steps[n].output)) for n, tensor in given]
