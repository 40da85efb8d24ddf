"""Checks of attention in both directions, for any engine."""

import numpy as np

import tilewright as tw
from tests.support.checks import assert_matches_reference, kernel_plans, normal, run_guarded
from tests.support.types import spec_named
from tilewright import reference


def problem(queries, keys, size=20, value_size=None, heads=(2, 2), dtype="float32"):
    """The specs of q, k and v."""
    shapes = (heads[0], queries, size), (heads[1], keys, size), (heads[1], keys, value_size or size)
    return [spec_named(dtype, shape) for shape in shapes]


def check(engine, rng, factors, mask=None, results=("dq", "dk", "dv"), mask_spec=None, **options):
    error = 1e-13 if factors[0].dtype == np.float64 else 2e-6
    arrays, masks = [normal(rng, spec) for spec in factors], [] if mask is None else [mask]
    options["mask"] = mask_spec or mask
    forward = tw.Attention(*factors, **options)
    stored = reference.evaluate_stored(forward, *arrays, *masks)
    is_finite = np.isfinite(stored[1]).all()
    for plan in kernel_plans(forward, engine):
        if is_finite:
            assert_matches_reference(plan, *arrays, *masks, error=error)
        else:
            for actual, wanted in zip(run_guarded(plan, *arrays, *masks), stored, strict=True):
                np.testing.assert_allclose(actual, wanted, 0, 10 * error)

    y, log_sum = forward.outputs.values()
    backward = tw.AttentionBackward(y, *factors, y=y, log_sum=log_sum, results=results, **options)
    (plan,) = kernel_plans(backward, engine)
    assert_matches_reference(plan, normal(rng, y), *arrays, *stored, *masks, error=error)


def both_ways(q, k, v, dy, engine=None, **options):
    y, log_sum = tw.attention(q, k, v, engine=engine, **options)
    return y, *tw.attention_backward(dy, q, k, v, y=y, log_sum=log_sum, engine=engine, **options)
