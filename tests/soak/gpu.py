"""Random operations, hard convolutions and networks on a GPU, real or imitated."""

from contextlib import contextmanager

import numpy as np

import tilewright as tw
from tests.soak.bounds import Bounds
from tests.soak.operations import random_convolution, random_inputs, random_operation
from tests.support.checks import run_guarded
from tests.support.contract import Contract, hard_inputs
from tests.support.gpu.machines import AsTheyLie, imitated_gpus
from tests.support.graphs import assert_same, interpret, random_graph
from tests.support.pooling import pick
from tilewright.graph import Model
from tilewright.planning.lookup import find_engine


@contextmanager
def _engine(kind):
    if kind == "real":
        yield AsTheyLie(find_engine("cuda"))
        return
    with imitated_gpus() as bindings:
        yield AsTheyLie(find_engine("cuda"), bindings)


def gpu_case(kind, rng, tally):
    with _engine(kind) as gpu:
        rng.choice([_operation, _contract, _network], p=[0.82, 0.15, 0.03])(gpu, rng, tally)


def _operation(gpu, rng, tally):
    """The cheapest plan and one other, since each takes kernels of its own."""
    operation = random_operation(rng)._settled()
    tally.note(operation)
    try:
        plans = gpu.plans(operation)
    except tw.UnsupportedError:
        tally["operations with no kernel"] += 1
        return
    bounds = Bounds(operation, arrays := random_inputs(rng, operation))
    for plan in dict.fromkeys([plans[0], pick(rng, *plans)]):
        tally.note(plan.name)
        tally["elements compared"] += bounds.check(run_guarded(plan, *arrays), "direct", plan)
    tally[f"operation {operation.name}"] += 1


def _contract(gpu, rng, tally):
    operation = random_convolution(rng)._settled()._replace(algorithm="auto")
    tally.note(operation)
    contract = Contract(operation, arrays := hard_inputs(rng, operation))
    plan = pick(rng, *gpu.plans(operation))
    contract.check(run_guarded(plan, *arrays)[0], plan)
    tally["contracts kept"] += 1


def _network(gpu, rng, tally):
    graph, inputs = random_graph(rng.integers(1 << 32), motifs=pick(rng, 3, 8))
    model = Model(graph, gpu.engine)
    model.run(np.full_like(inputs["x"], np.nan))
    assert_same(model.run(inputs), interpret(graph, inputs), str(model))
    tally["networks"] += 1
