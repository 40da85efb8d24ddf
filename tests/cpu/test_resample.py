import numpy as np
import pytest

import tilewright as tw
from tests.support.checks import assert_matches_reference, kernel_plans, small_integers
from tilewright import reference
from tilewright.operations.resample import Resample


def check(engine, rng, x, axis, taps, outputs):
    table = tw.TensorSpec((taps, outputs), x.dtype)
    indices = rng.integers(-2, x.shape[axis] + 2, table.shape)
    (plan,) = kernel_plans(Resample(x, indices, table, axis), engine)

    assert_matches_reference(plan, small_integers(rng, x), indices, small_integers(rng, table))


def test_the_definition():
    x, indices, weights = np.array([[1.0, 10, 100]]), [[0, -5], [1, 7]], np.array([[1, 2], [3, 4]])

    (y,) = reference.evaluate(Resample(x, indices, weights, 1), x, indices, weights)

    assert y.tolist() == [[31, 402]]


@pytest.mark.parametrize(("order", "axis"), [("channels_last", 2), ("C", 2), ("C", 3)])
def test_every_tail_and_number_of_taps(order, axis, cpu, rng):
    for channels in (2, 7, 8, 9, 16, 17, 35):
        x = tw.TensorSpec((2, channels, 5, channels), order=order)
        check(cpu, rng, x, axis, taps=1 + channels % 4, outputs=9)


def test_several_tasks_on_every_processor(any_cpu, rng):
    x = tw.TensorSpec((1, 19, 30, 20), "float64", "channels_last")

    check(any_cpu, rng, x, axis=3, taps=2, outputs=47)


def test_a_single_output_of_a_view(cpu, rng):
    check(cpu, rng, tw.TensorSpec((6, 11), strides=(-70, 6)), axis=0, taps=3, outputs=1)
