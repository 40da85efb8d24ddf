"""Runs plans against the float64 reference."""

from unittest import mock

import numpy as np

from tests.support.guards import guarded, guarded_bytes
from tilewright import reference
from tilewright.cpu import scratch


def small_integers(rng, spec):
    """Values whose sums are exact in any order."""
    return rng.integers(-3, 4, spec.shape).astype(spec.dtype)


def normal(rng, spec):
    return rng.standard_normal(spec.shape).astype(spec.dtype)


def relative_error(actual, expected):
    """The L2 distance, relative to the size of what is expected."""
    return np.linalg.norm(np.ravel(actual - expected)) / (np.linalg.norm(np.ravel(expected)) or 1)


def run_guarded(plan, *arrays):
    """The plan's results. Each input, output and scratch block lies against a guard page, first at
    its end and then at its start, and outputs and scratch start as NaN."""
    primitive, operation, runs = plan.compile(), plan.operation, []
    for at_end in (True, False):
        specs = zip(operation.inputs.values(), arrays, strict=True)
        inputs = [guarded(spec, array, at_end) for spec, array in specs]
        outputs = tuple(guarded(spec, None, at_end) for spec in operation.outputs.values())
        with (
            mock.patch.object(scratch, "borrow", lambda size, e=at_end: guarded_bytes(size, e)),
            mock.patch.object(scratch, "give_back", lambda block: None),
        ):
            primitive(*inputs, out=outputs)
        runs.append(outputs)
    for first, second in zip(*runs, strict=True):
        np.testing.assert_array_equal(first, second, err_msg=str(plan))
    return list(runs[0])


def kernel_plans(operation, engine):
    """Every plan but the reference. There must be one."""
    plans = [plan for plan in engine.plans(operation) if plan.name != "reference"]
    assert plans, f"no kernel serves {operation}"
    return plans


def assert_matches_reference(plan, *arrays, error=0.0):
    """Exactly, or within a relative L2 error."""
    expected = reference.evaluate(plan.operation, *arrays)
    for actual, wanted in zip(run_guarded(plan, *arrays), expected, strict=True):
        context = f"{plan}\n{plan.operation}"
        if error:
            assert relative_error(actual, wanted) <= error, context
        else:
            np.testing.assert_array_equal(actual, wanted.astype(actual.dtype), err_msg=context)
