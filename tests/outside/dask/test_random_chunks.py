"""However the inputs are cut, the results are those of the call in memory."""

import numpy as np
import pytest

import tilewright as tw
from tests.outside.dask.chunking import chunked, computed, each_result
from tests.soak.bounds import Bounds
from tests.soak.operations import random_inputs, some_of_every_kind
from tests.support.pooling import pick, random_keywords
from tests.support.problems import call_function
from tilewright.operations.windows import PADDING_MODES


def assert_equal_in_chunks(rng, function, *arrays, **keywords):
    """For data whose sums are exact. Returns the result in memory."""
    wanted = function(*arrays, **keywords)
    lazy = function(*(chunked(rng, a) if type(a) is np.ndarray else a for a in arrays), **keywords)
    assert type(lazy) is type(wanted) or not isinstance(wanted, tuple)
    for actual, expected in zip(computed(lazy), each_result(wanted), strict=True):
        np.testing.assert_array_equal(actual, expected, err_msg=str(keywords), strict=True)
    return wanted


def integers(rng, *shape):
    return rng.integers(-3, 4, shape).astype(np.float32)


def check_convolutions(rng, rank):
    def each(*options):
        return [pick(rng, *options) for _ in range(rank)]

    x, w = integers(rng, 2, 4, *each(13, 14, 19)), integers(rng, 6, 2, *each(1, 2, 3, 4))
    window = {
        "stride": each(1, 1, 2, 3, 5),
        "dilation": each(1, 1, 2, 3),
        "padding": pick(rng, "same", list(zip(each(0, 1, 9, -2), each(0, 2, 15, -1), strict=True))),
        "padding_mode": pick(rng, "zeros", pick(rng, *PADDING_MODES)),
        "groups": 2,
        "algorithm": "direct",
    }
    y = assert_equal_in_chunks(rng, tw.conv, x, w, integers(rng, 6), post_ops="relu", **window)
    dy = integers(rng, *y.shape)
    assert_equal_in_chunks(rng, tw.conv_backward_data, dy, w, x.shape, **window)
    assert_equal_in_chunks(rng, tw.conv_backward_weights, dy, x, w.shape, with_bias=True, **window)
    assert_equal_in_chunks(rng, tw.conv_transpose, dy, w, integers(rng, 4), **window)


def check_max_pooling(rng, rank):
    x = integers(rng, 2, 3, *[23, 24, 25][:rank])
    keywords = random_keywords(rng, x.shape[2:])
    y, indices = assert_equal_in_chunks(rng, tw.pool, x, "max", return_indices=True, **keywords)
    dy = integers(rng, *y.shape)
    assert_equal_in_chunks(rng, tw.pool_backward, dy, x, "max", **keywords)

    def from_indices(dy, indices):
        return tw.pool_backward(dy, x.shape, "max", indices=indices, **keywords)

    assert_equal_in_chunks(rng, from_indices, dy, indices)


@pytest.mark.parametrize("check", [check_convolutions, check_max_pooling])
def test_halos_and_strides_are_exact(check, rng, without_kernels):
    for _ in range(30):
        check(rng, pick(rng, 1, 1, 2))


@pytest.mark.parametrize("check", [check_convolutions, check_max_pooling])
def test_the_kernels_give_the_same_on_blocks(check, rng):
    check(rng, 2)


@pytest.mark.parametrize("mode", ["zeros", "wrap"])
def test_output_padding_of_more_than_a_stride(mode, rng, without_kernels):
    window = {"stride": 2, "dilation": 4, "output_padding": 3, "padding": 2, "padding_mode": mode}
    x, w = integers(rng, 2, 3, 9), integers(rng, 3, 2, 3)

    y = assert_equal_in_chunks(rng, tw.conv_transpose, x, w, **window)
    assert_equal_in_chunks(rng, tw.conv_transpose_backward, y, x, w, post_ops="relu", **window)


@pytest.mark.parametrize("mode", ["zeros", "reflect"])
def test_both_gradients_of_a_convolution(mode, rng, without_kernels):
    window = {"stride": 2, "padding": 1, "padding_mode": mode}
    dy, x, w = integers(rng, 2, 4, 5), integers(rng, 2, 3, 9), integers(rng, 4, 3, 3)
    assert_equal_in_chunks(rng, tw.conv_backward, dy, x, w, **window)


def check_any_operation(rng, operation):
    arrays = random_inputs(rng, operation := operation._settled())
    lazy = rng.integers(len(arrays))
    given = [
        chunked(rng, array) if i == lazy or rng.random() < 0.6 else array
        for i, array in enumerate(arrays)
    ]
    results = computed(call_function(operation, given))

    assert [(r.shape, r.dtype) for r in results] == [
        (spec.shape, spec.dtype) for spec in operation.outputs.values()
    ]
    Bounds(operation, arrays).check(results, "winograd", operation)


def test_every_function_with_any_types_and_keywords(without_kernels, rng):
    for operation in some_of_every_kind(rng, 250):
        check_any_operation(rng, operation)
