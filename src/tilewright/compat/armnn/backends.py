"""Arm NN's backends, which are our engines, and the layers that each supports."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from tilewright.compat._engines import working_engine
from tilewright.compat.armnn import descriptors
from tilewright.compat.armnn.errors import InvalidArgumentException, as_armnn_errors, expect
from tilewright.compat.armnn.infos import TensorInfo, copy_of_info
from tilewright.compat.armnn.kinds import copy_of_descriptor
from tilewright.compat.armnn.steps import Step
from tilewright.compat.armnn.translation import translate
from tilewright.compat.armnn.validation import validate
from tilewright.errors import Error, UnsupportedError
from tilewright.graph import rewrites
from tilewright.graph.layers.base import Kernel
from tilewright.planning.plans import plans
from tilewright.runtime.engine import Engine

_ENGINES: Mapping[str, str] = {"CpuAcc": "cpu", "CpuRef": "cpu", "GpuAcc": "cuda"}


class BackendId:
    """A backend's name. "CpuRef" and "CpuAcc" are the engine "cpu", and "GpuAcc" is "cuda"."""

    def __init__(self, id: str | BackendId) -> None:
        self._name: str = id.Get() if isinstance(id, BackendId) else expect("a backend", id, str)

    def Get(self) -> str:
        return self._name

    def IsCpuRef(self) -> bool:
        return self._name == "CpuRef"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BackendId | str) and self._name == str(other)

    def __hash__(self) -> int:
        return hash(self._name)

    def __repr__(self) -> str:
        return self._name


class IDeviceSpec:
    """The backends of this machine. `IRuntime.GetDeviceSpec` gives it."""

    def GetSupportedBackends(self) -> tuple[BackendId, ...]:
        return tuple(BackendId(name) for name in _ENGINES if is_available(name))

    def __repr__(self) -> str:
        names = ", ".join(map(str, self.GetSupportedBackends()))
        return f"IDeviceSpec {{ supportedBackends: [{names}]}}"


class Support(NamedTuple):
    """The answer to a query. It is true or false as `supported` is."""

    supported: bool
    reason: str = ""

    def __bool__(self) -> bool:
        return self.supported


class LayerSupportHandle:
    """Asks whether one backend would run a layer. `GetILayerSupportByBackendId` gives it."""

    def __init__(self, backend: BackendId | str) -> None:
        self._backend = BackendId(backend).Get()

    def IsBackendRegistered(self) -> bool:
        return is_available(self._backend)

    def IsInputSupported(self, input: TensorInfo) -> Support:
        return self._ask("Input", (), input)

    def IsOutputSupported(self, output: TensorInfo) -> Support:
        return self._ask("Output", [output], output)

    def IsPooling2dSupported(
        self, input: TensorInfo, output: TensorInfo, descriptor: descriptors.Pooling2dDescriptor
    ) -> Support:
        return self._ask("Pooling2d", [input], output, descriptor)

    def IsPadSupported(
        self, input: TensorInfo, output: TensorInfo, descriptor: descriptors.PadDescriptor
    ) -> Support:
        return self._ask("Pad", [input], output, descriptor)

    def IsMeanSupported(
        self, input: TensorInfo, output: TensorInfo, descriptor: descriptors.MeanDescriptor
    ) -> Support:
        return self._ask("Mean", [input], output, descriptor)

    def IsActivationSupported(
        self, input: TensorInfo, output: TensorInfo, descriptor: descriptors.ActivationDescriptor
    ) -> Support:
        return self._ask("Activation", [input], output, descriptor)

    def IsConvolution2dSupported(
        self,
        input: TensorInfo,
        output: TensorInfo,
        descriptor: descriptors.Convolution2dDescriptor,
        weights: TensorInfo,
        biases: TensorInfo | None = None,
    ) -> Support:
        inputs = [input, weights, *enabled_bias(descriptor, biases)]
        return self._ask("Convolution2d", inputs, output, descriptor)

    def IsDepthwiseConvolutionSupported(
        self,
        input: TensorInfo,
        output: TensorInfo,
        descriptor: descriptors.DepthwiseConvolution2dDescriptor,
        weights: TensorInfo,
        biases: TensorInfo | None = None,
    ) -> Support:
        inputs = [input, weights, *enabled_bias(descriptor, biases)]
        return self._ask("DepthwiseConvolution2d", inputs, output, descriptor)

    def IsBatchNormalizationSupported(
        self,
        input: TensorInfo,
        output: TensorInfo,
        mean: TensorInfo,
        var: TensorInfo,
        beta: TensorInfo,
        gamma: TensorInfo,
        descriptor: descriptors.BatchNormalizationDescriptor,
    ) -> Support:
        inputs = [input, mean, var, beta, gamma]
        return self._ask("BatchNormalization", inputs, output, descriptor)

    def IsAdditionSupported(
        self, input0: TensorInfo, input1: TensorInfo, output: TensorInfo
    ) -> Support:
        return self._ask("Addition", [input0, input1], output)

    def IsQuantizeSupported(self, input: TensorInfo, output: TensorInfo) -> Support:
        return self._ask("Quantize", [input], output)

    def IsDequantizeSupported(self, input: TensorInfo, output: TensorInfo) -> Support:
        return self._ask("Dequantize", [input], output)

    def _ask(
        self, type: str, inputs: Iterable[Any], output: Any, descriptor: Any = None
    ) -> Support:
        infos = tuple(copy_of_info("an input", info) for info in inputs)
        outputs = (copy_of_info("the output", output),)
        step = Step(type, copy_of_descriptor(type, descriptor), infos, outputs)
        try:
            validate(step)
            require_support(step, self._backend)
        except Error as error:
            return Support(False, str(error))
        return Support(True)


def GetILayerSupportByBackendId(backend: BackendId | str) -> LayerSupportHandle:
    """The queries of one backend. One that this machine lacks supports nothing."""
    return LayerSupportHandle(backend)


def engine_of(backend: str) -> Engine:
    if backend not in _ENGINES:
        raise UnsupportedError(f"there is no backend {backend!r}, only {', '.join(_ENGINES)}")
    with as_armnn_errors(f"backend {backend}"):
        return working_engine(_ENGINES[backend])


def is_available(backend: str) -> bool:
    try:
        engine_of(backend)
    except Error:
        return False
    return True


def require_support(step: Step, backend: str) -> None:
    """Raises unless the backend's engine has a plan for all the operations of a valid step."""
    engine = engine_of(backend)
    if not step.computes or step.graph:  # a model leaves to the CPU what its engine cannot run
        return
    sources = tuple(f"input {position}" for position in range(len(step.inputs)))
    graph = translate([replace(step, sources=sources, constants=())], step.keys)
    with as_armnn_errors(str(step)):
        graph = rewrites.optimize(graph, {name: graph.specs[name] for name in graph.inputs})
        for node in graph.nodes:
            if isinstance(node.layer, Kernel):
                plans(node.layer.operation(*(graph.specs[name] for name in node.inputs)), engine)


def enabled_bias(descriptor: Any, bias: Any) -> list[Any]:
    """The bias if the descriptor asks for one. Arm NN ignores any other."""
    if not getattr(descriptor, "m_BiasEnabled", False):
        return []
    if bias is None:
        raise InvalidArgumentException("m_BiasEnabled is set, so the biases cannot be empty")
    return [bias]
