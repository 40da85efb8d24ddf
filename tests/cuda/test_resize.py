"""Resizing and its gradient, against the reference."""

import numpy as np
import pytest

import tilewright as tw
from tests.support.checks import any_values
from tests.support.resizing import check, random_operation


@pytest.mark.parametrize(
    "number", [*range(8), *(pytest.param(n, marks=pytest.mark.slow) for n in range(8, 30))]
)
def test_random_problems(gpu, rng, number):
    operation = random_operation(rng)
    check(operation, gpu, any_values(rng, *operation.inputs.values()))


@pytest.mark.parametrize("dtype", ["bool", "int64", "float16"])
def test_nearest_copies_any_type(gpu, rng, dtype):
    x = any_values(rng, tw.TensorSpec((2, 4, 3, 5), dtype, "channels_last"))
    check(tw.Resize(x, (7, 4), mode="nearest"), gpu, x)


def test_a_size_that_stays_is_a_copy(gpu):
    x = np.arange(12, dtype=np.float32).reshape(1, 1, 3, 4)
    np.testing.assert_array_equal(tw.resize(x, (3, 4), engine="cuda"), x)
