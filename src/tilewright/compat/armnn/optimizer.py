"""`Optimize`: from a network to checked and folded layers, each with its backend."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tilewright.compat.armnn.backends import BackendId, IDeviceSpec, is_available, require_support
from tilewright.compat.armnn.dot import as_dot
from tilewright.compat.armnn.errors import InvalidArgumentException, WrongTypeError, expect
from tilewright.compat.armnn.network import INetwork
from tilewright.compat.armnn.passes import (
    fix_softmax_scales,
    fold_pads,
    reduce_to_float16,
    with_signed_bytes,
)
from tilewright.compat.armnn.steps import Step
from tilewright.compat.armnn.structs import Struct, boolean
from tilewright.compat.armnn.translation import translate
from tilewright.compat.armnn.validation import validate
from tilewright.errors import Error, UnsupportedError
from tilewright.graph import Model
from tilewright.operations.parameters import show
from tilewright.planning.lookup import EngineLike


@dataclass
class OptimizerOptions(Struct):
    """The options of `Optimize`. Only `m_ReduceFp32ToFp16` changes what is computed."""

    m_ReduceFp32ToFp16: bool = boolean()
    m_Debug: bool = boolean()
    m_ReduceFp32ToBf16: bool = boolean()
    m_ImportEnabled: bool = boolean()


class IOptimizedNetwork:
    """The network that `Optimize` gives. It can be loaded any number of times."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps

    def SerializeToDot(self, fileName: str | os.PathLike[str]) -> None:
        """Write the layers, their parameters and their backends as a Graphviz file."""
        if not isinstance(fileName, str | os.PathLike):
            raise WrongTypeError(f"SerializeToDot takes a path, got {show(fileName)}")
        Path(fileName).write_text(as_dot(self._steps), encoding="utf-8")

    def to_model(self, engine: EngineLike = None) -> Model:
        """The network as a model, whose tensors are named as in "input_0" and "output_0"."""
        return Model(translate(self._steps), engine)

    def to_tosa(self) -> str:
        """The network in the TOSA dialect of MLIR.

        TOSA has no unsigned bytes, so a QAsymmU8 tensor becomes int8, with each value 128 lower.
        """
        if any(step.graph for step in self._steps):  # its graph is exported as the file has it
            return self.to_model().to_tosa()
        return IOptimizedNetwork(list(map(with_signed_bytes, self._steps))).to_model().to_tosa()


def Optimize(
    network: INetwork,
    backendPreferences: Iterable[BackendId | str],
    deviceSpec: IDeviceSpec,
    options: OptimizerOptions | None = None,
) -> tuple[IOptimizedNetwork, tuple[str, ...]]:
    """The optimised network, and warnings. The network itself is left as it is.

    Each layer goes to the first of the backends that this machine has and that supports it.
    """
    expect("network", network, INetwork)
    options = (
        OptimizerOptions() if options is None else expect("options", options, OptimizerOptions)
    )
    backends = _available(backendPreferences, expect("deviceSpec", deviceSpec, IDeviceSpec))
    messages = _notes_on(options)
    steps = fix_softmax_scales(network._steps())
    for step in steps:
        validate(step, mixes_floats=True)
    steps = fold_pads(steps)
    if options.m_ReduceFp32ToFp16 and any(step.graph for step in steps):
        messages.append("WARNING: m_ReduceFp32ToFp16 is set, but a parsed network stays in Float32")
    elif options.m_ReduceFp32ToFp16:
        steps = reduce_to_float16(steps)
    placed = [replace(step, backend=_backend_for(step, backends, messages)) for step in steps]
    return IOptimizedNetwork(placed), tuple(messages)


def _available(preferences: Iterable[BackendId | str], device: IDeviceSpec) -> list[str]:
    if isinstance(preferences, str) or not isinstance(preferences, Iterable):
        raise WrongTypeError(f"Optimize takes a list of backends, got {show(preferences)}")
    names = [BackendId(backend).Get() for backend in preferences]
    if not names:
        raise InvalidArgumentException("Optimize needs at least one backend, such as CpuAcc")
    if available := list(filter(is_available, names)):
        return available
    provided = " ".join(map(str, device.GetSupportedBackends()))
    raise UnsupportedError(
        f"None of the preferred backends [{' '.join(names)}] are supported. "
        f"This machine has [{provided}]"
    )


def _notes_on(options: OptimizerOptions) -> list[str]:
    if options.m_ReduceFp32ToFp16 and options.m_ReduceFp32ToBf16:
        raise InvalidArgumentException(
            "m_ReduceFp32ToFp16 and m_ReduceFp32ToBf16 cannot both be set"
        )
    notes = []
    if options.m_ReduceFp32ToBf16:
        notes.append("WARNING: m_ReduceFp32ToBf16 is set, but the layers are left in Float32")
    if options.m_Debug:
        notes.append("WARNING: m_Debug is set, but no tensors are printed")
    return notes


def _backend_for(step: Step, backends: Sequence[str], messages: list[str]) -> str:
    refusals = []
    for backend in backends:
        try:
            require_support(step, backend)
        except Error as error:
            refusals.append(f"not supported on requested backend {backend} (reason: {error})")
            continue
        for refusal in refusals:
            messages.append(f"WARNING: {step} is {refusal}, falling back to the next backend")
        return backend
    raise UnsupportedError(f"{step} is {', and '.join(refusals)}")
