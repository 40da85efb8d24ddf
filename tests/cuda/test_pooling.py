import numpy as np
import pytest

import tilewright as tw
from tests.support.checks import any_values
from tests.support.pooling import (
    EXTREMES,
    KINDS,
    REPEATING,
    assert_kernels_match,
    each_direction,
    random_inputs,
    random_operation,
)
from tests.support.types import spec_named


@pytest.mark.parametrize("number", range(60))
def test_random_problems(gpu, rng, number):
    operation = random_operation(rng)
    specials = (np.nan, np.inf, -np.inf) if number % 3 == 0 else ()
    assert_kernels_match(operation, gpu, random_inputs(rng, operation, specials))


@pytest.mark.parametrize("name", ["float16", "bfloat16", "bool", "int8", "uint16", "quint8"])
def test_random_problems_of_other_types(gpu, rng, name):
    for _ in range(4):
        operation = random_operation(rng, name)
        assert_kernels_match(operation, gpu, random_inputs(rng, operation))


@pytest.mark.parametrize("order", ["C", "channels_last"])
@pytest.mark.parametrize("kind", KINDS)
def test_global_pooling_is_shared_by_teams(gpu, rng, kind, order):
    x = tw.TensorSpec((1, 8, 70, 71), order=order)
    forward = tw.Pool(x, kind, return_indices=kind in EXTREMES)
    for operation in forward, tw.PoolBackward(forward.outputs["y"], x, kind):
        assert_kernels_match(operation, gpu, random_inputs(rng, operation))


@pytest.mark.parametrize("kind", KINDS)
def test_a_thread_takes_several_planes_of_channels_first_data(gpu, rng, kind):
    x, window = tw.TensorSpec((2, 6, 9, 11)), {"size": 3, "stride": 2, "padding": 1}
    forward = tw.Pool(x, kind, return_indices=kind in EXTREMES, **window)
    for operation in forward, tw.PoolBackward(forward.outputs["y"], x, kind, **window):
        assert_kernels_match(operation, gpu, random_inputs(rng, operation, [np.nan]))


@pytest.mark.parametrize("mode", REPEATING)
@pytest.mark.parametrize("kind", ["min", "average"])
@pytest.mark.parametrize("size", [(2, 3), (9, 30)])
def test_padding_that_repeats_the_data(gpu, rng, size, kind, mode):
    x = tw.TensorSpec((1, 4, 3, 5), order="channels_last")
    window = {"stride": (1, 20), "dilation": (2, 1), "padding": [(7, 8), (13, 12)]}
    for operation in each_direction(x, kind, size=size, padding_mode=mode, **window):
        assert_kernels_match(operation, gpu, random_inputs(rng, operation, [np.nan]))


@pytest.mark.parametrize("order", ["C", "F"])
def test_the_error_of_an_average_does_not_grow_with_its_window(gpu, order):
    x = np.full((1, 16, 300, 400), 0.1, np.float32, order=order)
    np.testing.assert_allclose(tw.pool(x, "average", engine="cuda"), x[0, 0, 0, 0], rtol=2e-7)


def test_wide_integers_are_only_compared(gpu, rng):
    for name in "int64", "uint64":
        for kind in EXTREMES:
            operation = tw.Pool(x := spec_named(name, (1, 2, 9)), kind, 2, padding=2)
            assert_kernels_match(operation, gpu, [any_values(rng, x)])


def test_indices_outside_their_windows_send_nothing(gpu, rng):
    dy, indices = tw.TensorSpec((1, 4, 5, 5)), tw.TensorSpec((1, 4, 5, 5), "int64")
    operation = tw.PoolBackward(dy, (1, 4, 11, 11), "max", 3, stride=2, indices=indices)
    wild = rng.integers(-9, 130, dy.shape) + (rng.integers(0, 2, dy.shape) << 32)
    assert_kernels_match(operation, gpu, [np.ones(dy.shape, np.float32), wild])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("size", [3, None])
def test_a_mean_of_the_greatest_numbers_does_not_overflow(gpu, size, dtype):
    x = np.full((1, 2, 20, 30), np.finfo(dtype).min / 1.001, dtype)
    np.testing.assert_allclose(tw.pool(x, "average", size, engine="cuda"), x.flat[0], 1e-5)
