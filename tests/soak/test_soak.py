"""The soak notices what it is there to notice."""

from collections import defaultdict

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import tilewright as tw
from tests.soak import magnitudes
from tests.soak.bounds import Bounds
from tests.soak.operations import PUBLIC_NAMES, random_inputs, random_operation, some_of_every_kind
from tests.soak.supervisor import CRASH, outcomes
from tests.support.guards import guarded_bytes
from tilewright import reference


def read_past_the_end_on_seed_1(seed):
    as_strided(guarded_bytes(8), (8 + (seed == 1),)).tobytes()
    return {"cases": 1}, None


def test_a_crash_is_reported_with_its_seed_and_the_run_goes_on():
    failures = {seed: text for seed, _, text in outcomes(read_past_the_end_on_seed_1, range(3))}

    assert failures == {0: None, 1: CRASH, 2: None}


def test_every_operation_is_drawn(rng):
    assert {operation.name for operation in some_of_every_kind(rng, 0)} == PUBLIC_NAMES


def test_one_element_that_is_off_by_a_hundredth_of_the_largest_is_nearly_always_caught(rng):
    caught = []
    while len(caught) < 40:
        operation = random_operation(rng)._settled()
        result = next(iter(operation.outputs.values()))
        if result.dtype != np.float32 or not 10 < result.size < 3000:
            continue
        arrays = random_inputs(rng, operation)
        bounds, results = Bounds(operation, arrays), reference.evaluate_stored(operation, *arrays)
        bounds.check(results, "direct", operation)
        if np.isfinite(wrong := results[0].copy()).all():
            wrong.flat[rng.integers(wrong.size)] += 0.01 * (abs(wrong).max() or 1)
            try:
                bounds.check([wrong, *results[1:]], "direct", operation)
                caught.append(False)
            except AssertionError:
                caught.append(True)

    assert sum(caught) >= 38


@pytest.mark.parametrize("name", [*magnitudes._FORMULAS, "resize", "resize_backward"])
def test_bounds_by_formula_are_usually_narrow(name, drawn, rng):
    widths = []
    for operation in drawn[name][:9]:
        bounds = Bounds(operation, random_inputs(rng, operation))
        with np.errstate(all="ignore"):
            low, high, _ = next(bounds._find(16))
            widths.append(np.max(high - low) / np.max(abs(high)))

    assert np.nanmedian(widths) < (1e-3 if name == "attention_backward" else 1e-4)


@pytest.fixture(scope="module")
def drawn():
    """Small operations with a result of float32, by name."""
    rng, operations = np.random.default_rng(0), defaultdict(list)
    for _ in range(2500):
        result = next(iter((operation := random_operation(rng)._settled()).outputs.values()))
        if result.dtype == np.float32 and 10 < result.size < 3000:
            operations[operation.name].append(operation)
    return operations


def test_a_result_that_was_never_written_is_caught():
    operation = tw.Elementwise(x := np.ones(3, np.float32), "relu")

    with pytest.raises(AssertionError, match="wrong in 1 of 3 places"):
        Bounds(operation, [x]).check([np.float32([1, np.nan, 1])], "direct", operation)


def test_infinity_times_a_slope_may_be_nan_only_where_the_slope_underflows():
    x, dy = np.float32([-25, -5]), np.full(2, np.inf, np.float32)
    bounds = Bounds(operation := tw.ElementwiseBackward(dy, x, "gelu"), [dy, x])

    bounds.check([tw.elementwise_backward(dy, x, "gelu")], "direct", operation)
    with pytest.raises(AssertionError, match=r"wrong in 1 of 2 places. At \(1,\)"):
        bounds.check([np.float32([np.nan, np.nan])], "direct", operation)
