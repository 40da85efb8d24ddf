"""What `explain` and `bench` look at: the plans for a problem, or a model at some shapes."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping, Sequence
from typing import Any

import tilewright as tw
from tilewright.cli.answers import shape_text
from tilewright.cli.options import add_engine, add_shapes
from tilewright.cli.problems import parse_problem
from tilewright.errors import ArgumentError
from tilewright.graph.limits import require_memory
from tilewright.graph.model import Model, usual_shape
from tilewright.graph.report import printable
from tilewright.operations.specs import Shape, TensorSpec


def add_subject(parser: ArgumentParser) -> None:
    parser.add_argument(
        "subject",
        nargs="+",
        metavar="PROBLEM|MODEL",
        help="a function with its parameters, or an ONNX, TFLite or saved model",
    )
    parser.add_argument(
        "--constant",
        action="append",
        default=[],
        metavar="NAME",
        help="an array of the problem that is packed ahead, such as w",
    )
    add_shapes(parser)
    add_engine(parser)


def problem_plans(options: Namespace) -> list[tw.Plan]:
    if options.shape:
        raise ArgumentError("--shape goes with a model; a problem has its own, as in x=1x3x8x8")
    return tw.plans(parse_problem(options.subject), options.engine, options.constant)


def plan_facts(plan: tw.Plan) -> dict[str, Any]:
    return {
        "name": plan.name,
        "algorithm": plan.algorithm,
        "estimated_seconds": plan.cost,
        "scratch_bytes": plan.scratch_bytes,
        "details": {name: str(detail) for name, detail in plan._proposal.details.items()},
    }


def plan_title(plan: tw.Plan) -> str:
    """A plan's name and its first detail, since several plans may share a name."""
    details = list(plan._proposal.details.values())
    return f"{plan.name} ({details[0]})" if details else plan.name


def subject_model(options: Namespace) -> tuple[Model, dict[str, Shape]]:
    if options.constant:
        raise ArgumentError("--constant goes with a problem; a model's weights are always packed")
    model = tw.load_model(options.subject[0], options.engine)
    shapes = input_shapes(model, options.shape)
    for name, shape in shapes.items():
        require_memory(f"input {name!r}", TensorSpec(shape, model.inputs[name].dtype).nbytes)
    return model, shapes


def given_shapes(model: Model, given: Sequence[tuple[str, Shape]]) -> dict[str, Shape]:
    """The values of `--shape`, by input."""
    names, shapes = list(model.inputs), {}
    for name, shape in given:
        if name not in names and (name or len(names) != 1):
            raise ArgumentError(f"--shape needs one of the inputs {names}, as in NAME=1x3x224x224")
        shapes[name if name in names else names[0]] = shape
    return shapes


def input_shapes(model: Model, given: Sequence[tuple[str, Shape]]) -> dict[str, Shape]:
    """The values of `--shape`, and usual ones for the other inputs."""
    shapes = given_shapes(model, given)
    for name, declared in model.inputs.items():
        if name not in shapes and declared.shape is None:
            raise ArgumentError(f"the model does not tell the shape of {name!r}: give --shape")
    return {name: usual_shape(declared) for name, declared in model.inputs.items()} | shapes


def shapes_text(shapes: Mapping[str, Shape]) -> str:
    return ", ".join(f"{printable(name)} {shape_text(shape)}" for name, shape in shapes.items())
