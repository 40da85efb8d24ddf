"""Show how a problem or a model would be computed, and why.

A problem is one of the library's functions, then its parameters as NAME=VALUE,
with a shape in place of each array. dtype= and order= describe the arrays.

examples:
  tilewright explain conv x=8x64x56x56 w=64x64x3x3 padding=1 order=channels_last
  tilewright explain pool x=1x64x112x112 kind=max size=3 stride=2 padding=0:1,0:1
  tilewright explain reduce x=32x1000 kind=argmax axis=1 dtype=float64
  tilewright explain resnet18.onnx --shape 8x3x224x224
"""

from __future__ import annotations

import math
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence

import numpy as np

from tilewright.cli.answers import Answer, time_text
from tilewright.cli.problems import is_problem
from tilewright.cli.progress import Progress
from tilewright.cli.sizes import blaming_sizes
from tilewright.cli.subjects import (
    add_subject,
    plan_facts,
    plan_title,
    problem_plans,
    subject_model,
)
from tilewright.graph.report import table
from tilewright.runtime.plan import Plan


def add_options(parser: ArgumentParser) -> None:
    add_subject(parser)


def execute(options: Namespace) -> Answer:
    return _problem(problem_plans(options)) if is_problem(options.subject) else _model(options)


def _problem(plans: Sequence[Plan]) -> Answer:
    best, lines = plans[0], [str(plans[0])]
    if others := [("", plan_title(plan), _estimate(plan)) for plan in plans[1:]]:
        lines += ["other plans:", table(others)]
    facts = {
        "operation": best.operation.name,
        "engine": best.engine,
        "arrays": {
            name: {"shape": spec.shape, "dtype": spec.dtype.name, "order": spec.order}
            for name, spec in best.specs.items()
        },
        "plans": list(map(plan_facts, plans)),
        "declined": [{"name": answer.name, "reason": answer.reason} for answer in best._declined],
    }
    return Answer("\n".join(lines), facts)


def _estimate(plan: Plan) -> str:
    return f"about {time_text(plan.cost)}" if math.isfinite(plan.cost) else "the last resort"


def _model(options: Namespace) -> Answer:
    with Progress() as progress:
        progress.show("loading", 0)
        model, shapes = subject_model(options)
        progress.show("compiling", 0.3)
        zeros = {name: np.zeros(shape, model.inputs[name].dtype) for name, shape in shapes.items()}
        with blaming_sizes(model, shapes):
            layers = model.profile(zeros, repeats=1).layers
    rows = [{k: v for k, v in layer._asdict().items() if k != "seconds"} for layer in layers]
    return Answer(str(model), {"inputs": shapes, "outputs": model.outputs, "layers": rows})
