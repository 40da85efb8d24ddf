"""Runs plans against the float64 reference."""

from unittest import mock

import numpy as np

from tests.support.guards import guarded, guarded_bytes
from tilewright import reference
from tilewright.operations.elements import is_half
from tilewright.runtime import scratch


def small_integers(rng, spec):
    """Values whose sums are exact in any order."""
    return rng.integers(-3, 4, spec.shape).astype(spec.dtype)


def normal(rng, spec):
    return rng.standard_normal(spec.shape).astype(spec.dtype)


def any_values(rng, spec):
    """Integers over the whole range of their type, or floats around 1."""
    if spec.dtype.kind in "iu":
        limits = np.iinfo(spec.dtype)
        return rng.integers(limits.min, limits.max, spec.shape, spec.dtype, endpoint=True)
    return rng.random(spec.shape) < 0.5 if spec.dtype == bool else normal(rng, spec)


def comparable(array):
    """NumPy's comparisons do not know bfloat16's NaN."""
    return array.astype(np.float32) if is_half(array.dtype) else array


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
        np.testing.assert_array_equal(comparable(first), comparable(second), err_msg=str(plan))
    return list(runs[0])


def kernel_plans(operation, engine):
    """Every plan but the reference. There must be one."""
    plans = [plan for plan in engine.plans(operation) if plan.name != "reference"]
    assert plans, f"no kernel serves {operation}"
    return plans


def assert_matches_reference(plan, *arrays, error=0.0):
    """Exactly, or within a relative error before the result is rounded to a narrow type.

    Quantised arrays are given as their bare integers.
    """
    operation, context = plan.operation, f"{plan}\n{plan.operation}"
    expected = reference.evaluate(operation, *arrays)
    results = zip(operation.outputs.values(), run_guarded(plan, *arrays), expected, strict=True)
    for spec, actual, wanted in results:
        if not error:
            stored = reference.encode(wanted, spec, operation.rounding)
            np.testing.assert_array_equal(comparable(actual), comparable(stored), err_msg=context)
        elif (spec.dtype.kind in "iu" and wanted.dtype.kind == "f") or is_half(spec.dtype):
            size = np.sqrt(np.mean(np.square(wanted[np.isfinite(wanted)]))) if wanted.size else 0
            slack = error * (abs(np.nan_to_num(wanted, posinf=0, neginf=0)) + np.nan_to_num(size))
            low, high = (
                comparable(reference.encode(bound, spec, operation.rounding))
                for bound in (wanted - slack, wanted + slack)
            )
            actual = comparable(actual)
            np.testing.assert_array_equal(actual, actual.clip(low, high), err_msg=context)
            np.testing.assert_array_equal(np.isnan(actual), np.isnan(low), err_msg=context)
        else:
            assert relative_error(actual, wanted) <= error, context
