"""Time a problem or a model on random data.

'tilewright explain --help' says how to write a problem. The time to get ready,
which is mostly compiling, is shown apart and is not counted.

examples:
  tilewright bench conv x=8x64x56x56 w=64x64x3x3 padding=1 post_ops=relu --constant w
  tilewright bench conv_backward_data dy=8x64x56x56 w=64x64x1x1 x_shape=8x64x56x56 --all
  tilewright bench resnet18.onnx --shape 8x3x224x224 --threads 2 --layers
"""

from __future__ import annotations

import statistics
import time
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from array import array
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

import tilewright as tw
from tilewright.cli.answers import Answer, time_text
from tilewright.cli.options import numbers
from tilewright.cli.problems import is_problem
from tilewright.cli.progress import Progress
from tilewright.cli.sizes import blaming_sizes
from tilewright.cli.subjects import (
    add_subject,
    plan_facts,
    plan_title,
    problem_plans,
    shapes_text,
    subject_model,
)
from tilewright.errors import ArgumentError
from tilewright.graph.limits import require_memory
from tilewright.graph.report import table
from tilewright.operations.intake import Array
from tilewright.runtime.arrays import allocator

_Timing = dict[str, float]

_FEWEST_RUNS = 3
_LONGEST_SECONDS = 600


def add_options(parser: ArgumentParser) -> None:
    add_subject(parser)
    parser.add_argument(
        "--seconds", type=_seconds, default=1.0, metavar="S", help="how long to time (default: 1)"
    )
    parser.add_argument("--all", action="store_true", help="time each kernel plan of a problem")
    parser.add_argument("--layers", action="store_true", help="time each layer of a model too")


def execute(options: Namespace) -> Answer:
    with Progress() as progress:
        text, facts = (_problem if is_problem(options.subject) else _model)(options, progress)
    return Answer(text, {"engine": options.engine, "threads": tw.get_threads(), **facts})


def _problem(options: Namespace, progress: Progress) -> Answer:
    if options.layers:
        raise ArgumentError("--layers goes with a model")
    best, *others = problem_plans(options)
    plans = [best, *(plan for plan in others if options.all and plan.algorithm != "reference")]
    timings = []
    for number, plan in enumerate(plans):
        progress.show(f"compiling {plan.name}", number / len(plans))
        require_memory(
            "the problem", plan.scratch_bytes + sum(s.nbytes for s in plan.specs.values())
        )
        arrays = {name: _random(name, spec) for name, spec in plan.operation.inputs.items()}
        out = tuple(allocator(spec)() for spec in plan.operation.outputs.values())
        start, primitive = time.perf_counter(), plan.compile()
        inputs = [
            primitive.prepare(n, a) if n in options.constant else a for n, a in arrays.items()
        ]
        call = partial(primitive, *inputs, out=out)
        timings.append(_timed(call, start, options.seconds, progress, number, len(plans)))
    name, pairs = best.operation.name, list(zip(plans, timings, strict=True))
    text = _text(name, options, [(plan_title(plan), timing) for plan, timing in pairs])
    listed = [plan_facts(plan) | timing for plan, timing in pairs]
    return Answer(text, {"operation": name, "plans": listed})


def _model(options: Namespace, progress: Progress) -> Answer:
    if options.all:
        raise ArgumentError("--all goes with a problem")
    progress.show("loading and compiling", 0)
    start = time.perf_counter()
    model, shapes = subject_model(options)
    inputs = {n: _random(n, tw.TensorSpec(s, model.inputs[n].dtype)) for n, s in shapes.items()}
    steps = 1 + options.layers
    with blaming_sizes(model, shapes):
        timing = _timed(partial(model.run, inputs), start, options.seconds, progress, 0, steps)
    text = _text(shapes_text(shapes), options, [("model", timing)])
    if not options.layers:
        return Answer(text, {"inputs": shapes, **timing})
    progress.show("timing each layer", 1 / steps)
    profile = model.profile(inputs, repeats=min(int(timing["runs"]), 100))
    layers = [layer._asdict() for layer in profile.layers]
    return Answer(f"{profile}\n\n{text}", {"inputs": shapes, **timing, "layers": layers})


def _timed(
    call: Callable[[], Any], start: float, seconds: float, progress: Progress, step: int, steps: int
) -> _Timing:
    """The timings of a call. Its warm-up began at `start`, and ends with one untimed call."""
    call()
    ready, spans = time.perf_counter(), array("d")
    while (before := time.perf_counter()) < ready + seconds or len(spans) < _FEWEST_RUNS:
        call()
        spans.append(time.perf_counter() - before)
        progress.show("timing", (step + min((before - ready) / seconds, 1)) / steps)
    return {
        "median_seconds": statistics.median(spans),
        "fastest_seconds": min(spans),
        "ready_seconds": ready - start,
        "runs": len(spans),
    }


def _text(subject: str, options: Namespace, timings: Sequence[tuple[str, _Timing]]) -> str:
    times = ("median", "fastest", "ready")
    rows = [
        (name, *(time_text(timing[f"{key}_seconds"]) for key in times), f"{timing['runs']:,}")
        for name, timing in timings
    ]
    heading = f"{subject} on {options.engine}, threads: {tw.get_threads()}"
    return f"{heading}\n{table([('', *times, 'runs'), *rows])}"


def _random(name: str, spec: tw.TensorSpec) -> Array:
    """A random array for an input. Integers are zeros, since they may be indices."""
    data = allocator(spec)()
    if spec.dtype.kind in "biu":
        data[...] = 0
    else:
        values = np.random.default_rng(0).standard_normal(spec.shape, np.float32)
        data[...] = np.abs(values) if name == "variance" else values
    return data


def _seconds(text: str) -> float:
    seconds, *others = numbers(text)
    if others or not 0 < seconds <= _LONGEST_SECONDS:
        raise ArgumentTypeError(f"it must be above 0 and at most {_LONGEST_SECONDS}, got {text}")
    return seconds
