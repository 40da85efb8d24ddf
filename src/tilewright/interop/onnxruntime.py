"""ONNX Runtime's Python interface, so that a script for it runs once its import is changed."""

from __future__ import annotations

import os
import random
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from itertools import zip_longest
from typing import Any

from tilewright._version import __version__ as __version__
from tilewright.errors import ArgumentError, Error, UnsupportedError
from tilewright.graph.loading import load
from tilewright.graph.structure import Input, Output
from tilewright.operations.intake import Array
from tilewright.operations.parameters import LARGEST_INTEGER, integer, is_sequence, show
from tilewright.planning.lookup import find_engine

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "RunOptions",
    "SessionOptions",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "set_default_logger_severity",
    "set_seed",
]

_CUDA, _CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
_ENGINES = {_CUDA: "cuda", _CPU: "cpu"}
_TYPE_NAMES = {"float32": "float", "float64": "double"}
_seed: int | None = None


class GraphOptimizationLevel(IntEnum):
    """How far ONNX Runtime rewrites a model. Tilewright always applies all its rewrites."""

    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    """Whether ONNX Runtime runs several layers at once. Tilewright runs them in turn."""

    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    """How ONNX Runtime orders the layers. Tilewright keeps the file's order."""

    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


@dataclass(slots=True)
class SessionOptions:
    """Settings that tune ONNX Runtime, and have no effect here. `tw.set_threads` sets the threads.

    A session refuses those that ask for files: `enable_profiling` and `optimized_model_filepath`.
    """

    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    use_per_session_threads: bool = True
    use_deterministic_compute: bool = False
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    _entries: dict[str, str] = field(default_factory=dict, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        """Keep a setting for `get_session_config_entry`."""
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        """The value that `add_session_config_entry` was given."""
        if key not in self._entries:
            raise ArgumentError(f"the session's options have no entry {show(key)}")
        return self._entries[key]


@dataclass(slots=True)
class RunOptions:
    """Settings of one of ONNX Runtime's runs. They have no effect here."""

    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. Its `shape` is empty if its rank is unknown."""

    name: str
    type: str
    shape: list[int | str | None]


@dataclass(frozen=True)
class ModelMetadata:
    """What a model's file says of itself."""

    custom_metadata_map: dict[str, str]
    producer_name: str = ""
    graph_name: str = ""
    graph_description: str = ""
    domain: str = ""
    description: str = ""
    version: int = (1 << 63) - 1  # ONNX Runtime's number for none


class InferenceSession:
    """A model from a path or from bytes, on the first of `providers` that is available.

    Its `model` is what `tw.load_model` gives. Any number of threads may run it at once.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str],
        sess_options: SessionOptions | None = None,
        providers: Sequence[str | tuple[str, Mapping[str, Any]]] | None = None,
        provider_options: Sequence[Mapping[str, Any]] | None = None,
        **tuning: Any,
    ) -> None:
        self._options = sess_options or SessionOptions()
        for name in ("enable_profiling", "optimized_model_filepath"):
            if getattr(self._options, name, None):
                raise UnsupportedError(f"{name} is not supported: see model.profile and model.save")
        self._provider, engine = _chosen(providers or [], provider_options or [])
        self.model = load(path_or_bytes, engine)
        self._outputs = self.model.outputs
        self._seeds = None if _seed is None else random.Random(_seed)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Array]:
        """The named outputs in order, or else all. An input that is None counts as left out."""
        if not isinstance(input_feed, Mapping):
            raise ArgumentError(f"run: input_feed must be a dict, got {show(input_feed)}")
        inputs = {name: value for name, value in input_feed.items() if value is not None}
        if extra := inputs.keys() - self.model.inputs.keys():
            raise ArgumentError(
                f"run: the model takes {list(self.model.inputs)}, and not {show(list(extra))}. "
                "An input that has an initializer is a constant, and cannot be overridden."
            )
        seed = self._seeds.randrange(LARGEST_INTEGER) if self._seeds else None
        results = self.model.run(inputs, outputs=output_names or None, seed=seed)
        return [results[name] for name in output_names or results]

    def get_inputs(self) -> list[NodeArg]:
        """The inputs that a run needs."""
        return [_argument(*pair) for pair in self.model.inputs.items()]

    def get_outputs(self) -> list[NodeArg]:
        """The outputs, in the order in which a run gives them."""
        return [_argument(*pair) for pair in self._outputs.items()]

    def get_overridable_initializers(self) -> list[NodeArg]:
        """An empty list, since every initializer is a constant."""
        return []

    def get_modelmeta(self) -> ModelMetadata:
        """The file's metadata, its producer and the like."""
        origin: Mapping[str, Any] = self.model._graph._about.origin
        return ModelMetadata(dict(self.model.metadata), **origin)

    def get_providers(self) -> list[str]:
        """The provider in use, and then the CPU's, which runs what that one cannot."""
        return list(dict.fromkeys([self._provider, _CPU]))

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        """An empty dict for each provider in use."""
        return {name: {} for name in self.get_providers()}

    def get_session_options(self) -> SessionOptions:
        """The options that the session was made with."""
        return self._options


def get_all_providers() -> list[str]:
    """The providers that stand for Tilewright's engines."""
    return list(_ENGINES)


def get_available_providers() -> list[str]:
    """The providers whose engines can run on this machine."""
    return list(filter(_is_available, _ENGINES))


def get_device() -> str:
    """The word "GPU" if CUDA's provider is available, and otherwise "CPU"."""
    return "GPU" if _is_available(_CUDA) else "CPU"


def set_seed(seed: int) -> None:
    """Have each session that is made from now on draw the same series of random numbers."""
    global _seed
    _seed = integer("set_seed: seed", seed)


def set_default_logger_severity(severity: int) -> None:
    """Do nothing, since a session writes no log."""


def _chosen(providers: Any, options: Any) -> tuple[str, str]:
    """The first available provider and its engine. As in ONNX Runtime, others get a warning."""
    if not is_sequence(providers) or not is_sequence(options):
        raise ArgumentError(f"providers and their options must be lists, got {show(providers)}")
    for entry, given in zip_longest(providers, options[: len(providers)]):
        name, own = entry if isinstance(entry, tuple) else (entry, given or {})
        if name == _CPU:
            break
        if _is_available(name):
            return name, f"{_ENGINES[name]}:{own.get('device_id', 0)}"
        warnings.warn(f"provider {show(name)} is not available, and is skipped", stacklevel=3)
    return _CPU, _ENGINES[_CPU]


def _is_available(provider: str) -> bool:
    if provider in _ENGINES:
        with suppress(Error):
            return bool(find_engine(_ENGINES[provider]))
    return False


def _argument(name: str, tensor: Input | Output) -> NodeArg:
    element = "undefined" if tensor.dtype is None else tensor.dtype.name
    return NodeArg(name, f"tensor({_TYPE_NAMES.get(element, element)})", list(tensor.shape or ()))
