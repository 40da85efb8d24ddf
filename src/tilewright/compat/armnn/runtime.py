"""The runtime, which compiles optimised networks and runs them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tilewright.compat.armnn.backends import IDeviceSpec
from tilewright.compat.armnn.errors import InvalidArgumentException, as_armnn_errors, expect
from tilewright.compat.armnn.execution import LoadedNetwork
from tilewright.compat.armnn.infos import TensorInfo
from tilewright.compat.armnn.optimizer import IOptimizedNetwork
from tilewright.compat.armnn.profiler import IProfiler
from tilewright.compat.armnn.steps import Step
from tilewright.compat.armnn.structs import Struct, as_int32, boolean, member, text, unsigned
from tilewright.compat.armnn.tensors import BaseTensor, Tensor, bindings
from tilewright.operations.intake import Array


@dataclass(kw_only=True)
class ExternalProfilingOptions(Struct):
    """Options of Arm NN's link to an external profiler. They change nothing."""

    m_EnableProfiling: bool = boolean()
    m_TimelineEnabled: bool = boolean()
    m_OutgoingCaptureFile: str = text()
    m_IncomingCaptureFile: str = text()
    m_FileOnly: bool = boolean()
    m_CapturePeriod: int = unsigned(10_000)
    m_FileFormat: str = text("binary")


def _as_profiling_options(name: str, value: Any) -> ExternalProfilingOptions:
    kind = ExternalProfilingOptions
    return kind() if value is None else expect(name, value, kind)


@dataclass(kw_only=True)
class CreationOptions(Struct):
    """Options of a runtime, kept for scripts that set them. They change nothing."""

    m_EnableGpuProfiling: bool = boolean()
    m_DynamicBackendsPath: str = text()
    m_ProfilingOptions: ExternalProfilingOptions = member(_as_profiling_options, None)  # noqa: RUF009


@dataclass
class INetworkProperties(Struct):
    """Permissions to work in the caller's memory. They change nothing."""

    m_ImportEnabled: bool = boolean()
    m_ExportEnabled: bool = boolean()


class IRuntime:
    """Holds loaded networks by number. Any number of threads may run one at once."""

    def __init__(self, options: CreationOptions | None = None) -> None:
        if options is not None:
            profiling = expect("options", options, CreationOptions).m_ProfilingOptions
            if profiling.m_TimelineEnabled and not profiling.m_EnableProfiling:
                raise InvalidArgumentException("m_TimelineEnabled needs m_EnableProfiling")
        self._networks: dict[int, LoadedNetwork] = {}
        self._numbers = itertools.count()

    def GetDeviceSpec(self) -> IDeviceSpec:
        return IDeviceSpec()

    def LoadNetwork(
        self, network: IOptimizedNetwork, networkProperties: INetworkProperties | None = None
    ) -> tuple[int, str]:
        """Compile the network. Returns its number, and an empty message: a failure raises."""
        if networkProperties is not None:
            expect("networkProperties", networkProperties, INetworkProperties)
        steps = expect("network", network, IOptimizedNetwork)._steps
        with as_armnn_errors("LoadNetwork"):
            loaded = LoadedNetwork(steps)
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

    def GetProfiler(self, networkId: int) -> IProfiler:
        return self._network(networkId).profiler

    def EnqueueWorkload(
        self,
        networkId: int,
        inputTensors: Iterable[tuple[int, BaseTensor]],
        outputTensors: Iterable[tuple[int, Tensor]],
    ) -> None:
        """Run the network, and return when the output tensors hold its results."""
        network = self._network(networkId)
        with as_armnn_errors("EnqueueWorkload"):
            inputs = _arrays("input", network.inputs, inputTensors, BaseTensor)
            outputs = _arrays("output", network.outputs, outputTensors, Tensor)
            network.run(inputs, outputs)

    def _network(self, number: Any) -> LoadedNetwork:
        if (network := self._networks.get(as_int32("networkId", number))) is None:
            raise InvalidArgumentException(
                f"no network is loaded with id {number}; the ids are {list(self._networks)}"
            )
        return network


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
            f"the network's {role}s have ids {sorted(steps)}, got {numbers}"
        )
    return [(steps[n], tensor._array(f"{role} {n}", steps[n].output)) for n, tensor in given]
