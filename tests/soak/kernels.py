"""Cases that run kernels: on a random processor, with a random number of threads."""

import pickle
import shutil
import tempfile
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import numpy as np

import tilewright as tw
from tests.soak.bounds import Bounds
from tests.soak.operations import random_convolution, random_inputs, random_operation
from tests.support.checks import kernel_plans, run_guarded
from tests.support.contract import Contract, hard_inputs
from tests.support.emulation import NEON, emulated_engine
from tests.support.filters import KINDS as FILTERS
from tests.support.filters import always_in_passes, check_random_filter
from tests.support.graphs import assert_same, interpret, random_graph
from tests.support.guards import guarded
from tests.support.pooling import pick
from tests.support.problems import call_function, with_scale
from tests.support.targets import runnable_targets
from tests.support.threads import using_threads
from tilewright.cpu.engine import CpuEngine
from tilewright.cpu.machine.processor import Caches
from tilewright.graph import Model

# Small caches cut a small problem into as many blocks as a large one has.
_CACHES = (Caches(), Caches(48 << 10, 2 << 20, 32 << 20), Caches(8 << 10, 32 << 10, 128 << 10))
_THREADS = (1, 2, 2, 3, 5, 16)
_forever = ExitStack()


def operation_case(rng, tally):
    operation = random_operation(rng)
    assert tw.loads(tw.dumps(operation)) == pickle.loads(pickle.dumps(operation)) == operation
    check_operation(rng, tally, operation)


def check_operation(rng, tally, operation):
    """The plans against the reference, then the other ways to run the cheapest against it."""
    operation = operation._settled()
    arrays = random_inputs(rng, operation)
    with random_engine(rng, tally) as engine:
        tally.note(operation)
        plans = _sampled(rng, [p for p in engine.plans(operation) if p.name != "reference"])
        if not plans:
            tally["operations with no kernel"] += 1
            return
        bounds = Bounds(operation, arrays)
        for plan in reversed(plans):
            tally.note(plan.name)
            results = run_guarded(plan, *arrays)
            tally["elements compared"] += bounds.check(results, plan.algorithm, plan)
            tally["elements"] += sum(result.size for result in results)
            tally["plans"] += 1
        tally[f"operation {operation.name}"] += 1

        tw.set_threads(pick(rng, *_THREADS))
        again = run_guarded(tw.plan(operation, engine), *arrays)
        for first, second in zip(results, again, strict=True):
            assert _bits(first) == _bits(second), f"the bits change with threads\n{plans[0]}"
        for name in {"w", "b"} & set(operation.inputs):
            plan = pick(rng, *engine.plans(operation, frozenset(name))[:-1] or plans)
            bounds.check(_with_prepared(name, plan, arrays), plan.algorithm, plan)
        if hasattr(tw, operation.name) and rng.random() < 0.3:
            loosest = max(plans, key=lambda plan: plan.algorithm != "direct").algorithm
            bounds.check(_by_function(rng, operation, arrays, engine), loosest, "the function")


def filter_case(rng, tally):
    """The plans that take wide windows one axis at a time, in small boxes."""
    with random_engine(rng, tally) as engine:
        tally["filters in passes"] += check_random_filter(rng, engine, pick(rng, *FILTERS))


def contract_case(rng, tally):
    """The plans of a convolution, on data and weights that are hard for the fast paths."""
    operation = random_convolution(rng)._settled()
    arrays = hard_inputs(rng, operation)
    with random_engine(rng, tally) as engine, always_in_passes():
        tally.note(operation)
        contract = Contract(operation, arrays)
        for plan in _sampled(rng, kernel_plans(operation, engine))[::-1]:
            tally.note(plan.name)
            contract.check(result := run_guarded(plan, *arrays)[0], plan)
            tally[f"contracts kept by {plan.algorithm}"] += 1
        tw.set_threads(pick(rng, *_THREADS))
        again, *_ = run_guarded(tw.plan(operation, engine), *arrays)
        assert _bits(result) == _bits(again), f"the bits change with threads\n{plan}"


def network_case(rng, tally):
    graph, inputs = random_graph(rng.integers(1 << 32), motifs=pick(rng, 3, 8))
    with random_engine(rng, tally, emulated=False) as engine:
        model = Model(graph, engine)
        model.run(np.full_like(inputs["x"], np.nan))
        assert_same(model.run(inputs), interpret(graph, inputs), str(model))


@contextmanager
def random_engine(rng, tally, emulated=True):
    own = runnable_targets()
    place, wants_arm = rng.random(), rng.random() < 0.12
    target = NEON if wants_arm and emulated and _emulates() else own[int(place**2 * len(own))]
    caches, threads = pick(rng, *_CACHES), pick(rng, *_THREADS)
    tally.note(f"{target.isa}, {threads} threads, {caches}")
    tally[f"on {target.isa}"] += 1
    with using_threads(threads):
        yield CpuEngine(target, caches)


@cache
def _emulates():
    """Whether Arm code can run under emulation, which this starts."""
    tools = ("qemu-aarch64", "aarch64-linux-gnu-ld")
    if not (runnable_targets()[0].is_x86 and all(map(shutil.which, tools))):
        return False
    folder = _forever.enter_context(tempfile.TemporaryDirectory(prefix="tilewright-soak-"))
    _forever.enter_context(emulated_engine(Path(folder)))
    return True


def _sampled(rng, plans):
    """All but some of Winograd's later tiles, which would take half of the soak to compile."""
    tiles = [plan for plan in plans[1:] if plan.algorithm == "winograd"]
    kept = pick(rng, *tiles) if tiles else None
    return [plan for plan in plans if plan is kept or not any(plan is tile for tile in tiles)]


def _bits(array):
    """Which NaN comes of two is not promised."""
    return np.where(array != array, np.zeros_like(array), array).tobytes()


def _with_prepared(constant, plan, arrays):
    primitive, operation = plan.compile(), plan.operation
    inputs = [
        primitive.prepare(name, array) if name == constant else guarded(spec, array)
        for (name, spec), array in zip(operation.inputs.items(), arrays, strict=True)
    ]
    primitive(*inputs, out=(outputs := tuple(map(guarded, operation.outputs.values()))))
    return outputs


def _by_function(rng, operation, arrays, engine):
    """Through the one-call function, with arrays as awkward as users have them."""
    outputs = list(map(guarded, operation.outputs.values()))
    out = tuple(map(with_scale, outputs, operation.outputs.values()))
    call_function(operation, [_awkward(rng, array) for array in arrays], out=out, engine=engine)
    return outputs


def _awkward(rng, array):
    way = pick(rng, "as it is", "unaligned", "swapped", "reversed")
    if way == "unaligned":  # and read-only
        return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)
    if way == "swapped" and array.dtype.kind in "iuf":
        return array.astype(array.dtype.newbyteorder())
    return np.flip(np.flip(array).copy()) if way == "reversed" and array.ndim else array
