"""What Tilewright costs besides arithmetic. Each probe runs in a new process."""

from __future__ import annotations

import importlib
import itertools
import mmap
import random
import re
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

import tilewright as tw
from benchmarks.convolution.layers import Layer
from benchmarks.convolution.sides import PYTORCH, TILEWRIGHT
from benchmarks.harness import Report, Settings, Side, Trial, Unavailable
from benchmarks.harness.comparison import measure
from benchmarks.harness.tables import failures, figure, table
from benchmarks.harness.worker import CHECKOUT, Worker

Figures = dict[str, float]

_TINY = Layer(
    group="tiny",
    name="call",
    batch=1,
    channels=3,
    size=(8, 8),
    filters=4,
    window=(3, 3),
    stride=(1, 1),
    padding=(0, 0),
    dilation=(1, 1),
    prepared=False,
)
_CALLS = 1000
_SHAPES = 10_000
_WITH_BYTECODE = {"PYTHONDONTWRITEBYTECODE": ""}  # as an installed package has it
_TIME_IMPORT = (
    "import numpy, time; start = time.perf_counter(); import tilewright; "
    "print(time.perf_counter() - start)"
)


class Overheads:
    title = "imports, first calls, tiny calls, compiling and memory"

    def run(self, settings: Settings) -> Report:
        report = Report(self.title, "", versions={"tilewright": tw.__version__})
        probes: Mapping[str, Callable[[Settings], Figures]] = {
            "import": _import,
            "first_call": _first_calls,
            "tiny_call": partial(_tiny_call, report),
            "primitive_call": partial(_in_new_process, _time_primitive_calls),
            "converted_layer": _converted_layers,
            "new_sizes": _new_sizes,
            "memory": partial(_in_new_process, _memory_over_shapes),
        }
        for name, probe in probes.items():
            if re.search(settings.only, name):
                print(f"measuring {name}", file=sys.stderr, flush=True)
                report.figures |= probe(settings)
        lines = [
            [name, str(value) if isinstance(value, int) else figure(value)]
            for name, value in report.figures.items()
        ]
        remarks = [line for row in report.rows for line in failures(row.label, row.sides)]
        report.text = "\n".join([table(["cost", "measured"], lines), *remarks])
        return report


def _in_new_process(function: Callable[[], Any], settings: Settings, cache: str = "") -> Any:
    environment = _WITH_BYTECODE | ({"TILEWRIGHT_CACHE": cache} if cache else {})
    with closing(Worker(settings, environment)) as worker:
        return worker.call(function)


def _import(settings: Settings) -> Figures:
    command = [sys.executable, "-c", _TIME_IMPORT]
    environment = settings.environment() | _WITH_BYTECODE
    times = [
        float(subprocess.check_output(command, env=environment, cwd=CHECKOUT))
        for _ in range(1 + settings.rounds)  # the first may have to write the bytecode
    ]
    return {"import, on top of NumPy's, ms": min(times) * 1e3}


def _first_calls(settings: Settings) -> Figures:
    best: Figures = {}
    for _ in range(settings.rounds):
        with TemporaryDirectory() as cache:
            for state in ("cold", "from the disk cache"):
                for call, seconds in _in_new_process(_time_first_calls, settings, cache).items():
                    name = f"{call}, {state}, ms"
                    best[name] = min(best.get(name, np.inf), seconds * 1e3)
    return best


def _time_first_calls() -> Figures:
    """A process's first call also starts the threads. The layers are small, to run in no time."""
    importlib.import_module("llvmlite.binding")
    times = {}
    for name, channels in ("first call of a process", 32), ("first call of a later layer", 48):
        x, w = _ones(1, channels, 14, 14), _ones(channels, channels, 3, 3)
        start = time.perf_counter()
        tw.conv(x, w, padding=1)
        times[name] = time.perf_counter() - start
    return times


def _tiny_call(report: Report, settings: Settings) -> Figures:
    sides = [replace(side, prepare=partial(_many_calls, side)) for side in (TILEWRIGHT, PYTORCH)]
    report.rows, report.versions = measure([_TINY], sides, replace(settings, earlier={}))
    return {
        f"warm call, {_TINY.shape}, {name}, µs": measured.seconds / _CALLS * 1e6
        for name, measured in report.rows[0].sides.items()
        if measured.seconds
    }


def _many_calls(side: Side, layer: Layer) -> Trial:
    trial = side.prepare(layer)
    call = trial.run

    def run() -> Any:
        for _ in range(_CALLS):
            result = call()
        return result

    return replace(trial, run=run)


def _time_primitive_calls() -> Figures:
    x, w = _ones(*_TINY.shapes["x"]), _ones(*_TINY.shapes["w"])
    primitive = tw.plan(tw.Conv(x, w)).compile()
    calls = {
        "warm call of its primitive, µs": partial(primitive, x, w),
        "the same with out=, µs": partial(primitive, x, w, out=primitive(x, w)),
    }
    return {
        name: min(timeit.repeat(call, number=_CALLS, repeat=30)) / _CALLS * 1e6
        for name, call in calls.items()
    }


def _converted_layers(settings: Settings) -> Figures:
    try:
        figures: Figures = _in_new_process(_time_converted_layers, settings)
    except Unavailable:
        return {}
    return figures


def _time_converted_layers() -> Figures:
    """Two tiny layers in PyTorch. `convert` leaves the first to it, and serves the second."""
    torch: Any = importlib.import_module("torch")
    convert, figures = importlib.import_module("tilewright.interop.torch").convert, {}
    x = torch.ones(1, 4, 8, 8)
    for groups, has_gradient in itertools.product((1, 4), (False, True)):
        layers = (
            torch.nn.Conv2d(4, 4, 3, groups=groups),
            convert(torch.nn.Conv2d(4, 4, 3, groups=groups)),
        )
        with torch.set_grad_enabled(has_gradient):
            turns = [
                [timeit.timeit(partial(f, x), number=_CALLS) for f in layers] for _ in range(20)
            ]
        name = f"tiny Conv2d, groups={groups}, {'with' if has_gradient else 'no'} autograd"
        for side, seconds in zip(("stock", "converted"), np.min(turns, 0), strict=True):
            figures[f"{name}, {side}, µs"] = seconds / _CALLS * 1e6
    return figures


def _new_sizes(settings: Settings) -> Figures:
    with TemporaryDirectory() as cache:
        figures: Figures = _in_new_process(partial(_count_kernels, Path(cache)), settings, cache)
    return figures


def _count_kernels(cache: Path) -> Figures:
    """Each kernel that is compiled leaves a file in the cache, which starts empty."""
    w = _ones(32, 32, 3, 3)

    def compiled_for(batch: int, height: int, width: int) -> int:
        before = len(list(cache.rglob("*.kernel")))
        tw.conv(_ones(batch, 32, height, width), w, padding=1)
        return len(list(cache.rglob("*.kernel"))) - before

    figures: Figures = {"kernels compiled for a process's first layer": compiled_for(1, 28, 28)}
    for kind, shapes in (
        ("batch", [(batch, 28, 28) for batch in range(2, 22)]),
        ("image", [(1, 9 + 5 * i, 11 + 7 * i) for i in range(20)]),
    ):
        counts = list(itertools.starmap(compiled_for, shapes))
        figures[f"of {len(shapes)} new {kind} sizes, those that compile"] = sum(map(bool, counts))
        figures[f"more kernels for those {kind} sizes"] = sum(counts)
    return figures


def _memory_over_shapes() -> Figures:
    shapes = list(itertools.product(range(1, 5), range(3, 53), range(3, 53)))
    w, figures = _ones(8, 4, 3, 3), {}
    for done, (batch, height, width) in enumerate(random.Random(0).sample(shapes, _SHAPES), 1):
        tw.conv(_ones(batch, 4, height, width), w, padding=1)
        if done == 1 or done % (_SHAPES // 4) == 0:
            figures[f"resident after shape {done:,}, MB"] = _resident_bytes() / 1e6
    return figures


def _resident_bytes() -> int:
    if sys.platform == "darwin":  # it tells only the peak
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def _ones(*shape: int) -> Any:
    return np.ones(shape, np.float32)


SUITE = Overheads()
