"""Matrix products and their gradients, on the tiles and the direct reduction."""

import numpy as np
import pytest

import tilewright as tw
from tests.support.checks import assert_matches_reference, normal, small_integers
from tests.support.types import spec_named


def check(gpu, rng, operation):
    """The direct reduction, and the best of the tiles."""
    arrays = [small_integers(rng, spec) for spec in operation.inputs.values()]
    plans = gpu.plans(operation)
    for word in ("direct", "tiles"):
        assert_matches_reference(next(plan for plan in plans if word in plan.name), *arrays)


@pytest.mark.parametrize("type_name", ["float32", "float16"])
def test_batches_a_transposed_view_a_bias_and_post_ops(gpu, rng, type_name):
    a, b = spec_named(type_name, (2, 1, 9, 24)), spec_named(type_name, (3, 24, 10), order=(0, 2, 1))
    check(gpu, rng, tw.Matmul(a, b, tw.TensorSpec((10,)), post_ops="relu"))


@pytest.mark.parametrize(("a", "b"), [((2, 9, 24), (24, 10)), ((24,), (2, 24, 10))])
def test_gradients_are_summed_over_broadcast_axes(gpu, rng, a, b):
    a, b = tw.TensorSpec(a), tw.TensorSpec(b)
    check(gpu, rng, tw.MatmulBackward(tw.Matmul(a, b).outputs["y"], a, b))


def test_a_wider_factor_of_a_gradient_is_not_narrowed(gpu, rng):
    half, b = spec_named("float16", (16, 16)), tw.TensorSpec((16, 16))
    operation = tw.MatmulBackward(half, half, b)
    plan = next(plan for plan in gpu.plans(operation) if "tiles" in plan.name)
    assert_matches_reference(plan, *(normal(rng, spec) for spec in (half, half, b)), error=1e-6)


def test_the_function_copies_arrays_of_the_host(gpu, rng):
    a, b = (small_integers(rng, tw.TensorSpec(shape)) for shape in ((5, 14), (3, 7)))
    np.testing.assert_array_equal(tw.matmul(a[:, ::-2], b.T, engine="cuda"), a[:, ::-2] @ b.T)
