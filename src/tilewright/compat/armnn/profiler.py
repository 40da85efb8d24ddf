"""The profiler of a loaded network, whose text has the structure of Arm NN's."""

from __future__ import annotations

import itertools
import json
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from tilewright.compat.armnn.errors import InvalidArgumentException
from tilewright.graph.layers.quantization import OnIntegers
from tilewright.graph.structure import Node
from tilewright.operations.parameters import flag

# A workload's name starts with its backend's prefix, which is how readers tell the backend.
_PREFIXES = {"CpuRef": "Ref", "CpuAcc": "Neon", "GpuAcc": "Cl", "EthosNAcc": "EthosN"}
_WALL_CLOCK = "Wall clock time"


class ProfilerData(NamedTuple):
    """The `execution_time` of each run and its `time_unit`: in all, and for each workload."""

    inference_data: dict[str, Any]
    per_workload_execution_data: dict[str, dict[str, Any]]  # these also have a `backend`


class Event(NamedTuple):
    """A span of one run, in microseconds."""

    name: str
    start: float
    stop: float
    backend: str = "Unknown"


class Recording:
    """The events of one run: the whole call, its execution, and then each workload."""

    def __init__(self) -> None:
        self._start = self._latest = _now()
        self._workloads: list[Event] = []

    def watch(self, backend: str, node: Node | None) -> None:
        """Note that a layer has ended or, with None, that the first is about to start."""
        if node is not None:
            layer = node.layer.kernel if isinstance(node.layer, OnIntegers) else node.layer
            name = f"{_PREFIXES[backend]}{type(layer).__name__.strip('_')}Workload_Execute"
            self._workloads.append(Event(name, self._latest, _now(), backend))
        self._latest = _now()

    def finished(self) -> list[Event]:
        stop, start = _now(), self._workloads[0].start if self._workloads else self._start
        return [
            Event("EnqueueWorkload", self._start, stop),
            Event("Execute", start, stop),
            *self._workloads,
        ]


class IProfiler:
    """Times each layer of each run while it is enabled. `IRuntime.GetProfiler` gives it."""

    def __init__(self) -> None:
        self._is_enabled = False
        self._runs: list[list[Event]] = []

    def EnableProfiling(self, enableProfiling: bool) -> None:
        self._is_enabled = flag("enableProfiling", enableProfiling)

    def IsProfilingEnabled(self) -> bool:
        return self._is_enabled

    def as_json(self) -> str:
        """Each event with its times in all runs so far, as `get_profiling_data` reads them."""
        spans = defaultdict(list)
        for run in self._runs.copy():
            for place, event in enumerate(run):
                spans[event.name, place].append(event)
        nodes = {f"{name}_#{i}": _node(spans[name, at], i) for i, (name, at) in enumerate(spans, 1)}
        whole = nodes.pop("EnqueueWorkload_#1", {"type": "Event"})
        if execute := nodes.pop("Execute_#2", None):
            whole["Execute_#2"] = execute | nodes
        return json.dumps({"ArmNN": {"inference_measurements_#1": whole}}, indent="\t") + "\n"

    def event_log(self) -> str:
        """A table of all events in order, and one of their statistics by name."""
        lines = ["Event Sequence - Name | Duration (ms) | Start (ms) | Stop (ms) | Device"]
        durations = defaultdict(list)
        for name, start, stop, backend in itertools.chain(*self._runs):
            lines.append(f"{name:>50}{_milliseconds([stop - start, start, stop])} {backend}")
            durations[name].append(stop - start)
        lines += ["", "Event Stats - Name | Avg (ms) | Min (ms) | Max (ms) | Total (ms) | Count"]
        for name, spans in sorted(durations.items()):
            figures = (figure(spans) for figure in (statistics.fmean, min, max, sum))
            lines.append(f"{name:>50}{_milliseconds(figures)} {len(spans)}")
        return "\n".join(lines) + "\n"


def get_profiling_data(profiler: IProfiler) -> ProfilerData:
    """The times in the JSON of a profiler."""
    whole = json.loads(profiler.as_json())["ArmNN"]["inference_measurements_#1"]
    if (execute := _child(whole, "Execute")) is None:
        raise InvalidArgumentException(
            "the profiler has recorded no run: call EnableProfiling(True) before EnqueueWorkload"
        )
    workloads = {
        name: _times(node) | {"backend": _backend_of(name)}
        for name, node in execute.items()
        if isinstance(node, dict) and node.get("type") == "Event"
    }
    return ProfilerData(_times(execute), workloads)


def _now() -> float:
    return time.perf_counter() * 1e6


def _milliseconds(microseconds: Iterable[float]) -> str:
    return "".join(f" {span / 1e3:20.6f}" for span in microseconds)


def _node(events: Sequence[Event], number: int) -> dict[str, Any]:
    columns = {
        _WALL_CLOCK: [event.stop - event.start for event in events],
        f"{_WALL_CLOCK} (Start)": [event.start for event in events],
        f"{_WALL_CLOCK} (Stop)": [event.stop for event in events],
    }
    node: dict[str, Any] = {"type": "Event"}
    for name, column in columns.items():
        raw = [round(figure, 3) for figure in column]
        node[f"{name}_#{number}"] = {"type": "Measurement", "raw": raw, "unit": "us"}
    return node


def _child(node: dict[str, Any], name: str) -> Any:
    return next((child for key, child in node.items() if key.startswith(f"{name}_#")), None)


def _times(node: dict[str, Any]) -> dict[str, Any]:
    measurement = _child(node, _WALL_CLOCK)
    return {"time_unit": measurement["unit"], "execution_time": measurement["raw"]}


def _backend_of(workload: str) -> str:
    return next((b for b, prefix in _PREFIXES.items() if workload.startswith(prefix)), "Unknown")
