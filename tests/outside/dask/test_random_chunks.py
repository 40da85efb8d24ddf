"""However the inputs are cut, the results are those of the call in memory."""

from unittest import mock

import numpy as np
import pytest

import tilewright as tw
from tests.outside.dask.chunking import chunked, computed, da, each_result
from tests.soak.bounds import Bounds
from tests.soak.operations import random_inputs, some_of_every_kind
from tests.support.pooling import EXTREMES, REPEATING, pick, random_keywords
from tests.support.problems import call_function
from tilewright.interop.dask.calls import call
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
    check_extreme(rng, x, random_keywords(rng, x.shape[2:]))


def check_extreme(rng, x, keywords):
    kind = pick(rng, *EXTREMES)
    y, indices = assert_equal_in_chunks(rng, tw.pool, x, kind, return_indices=True, **keywords)
    dy = integers(rng, *y.shape)
    assert_equal_in_chunks(rng, tw.pool_backward, dy, x, kind, **keywords)

    def from_indices(dy, indices):
        return tw.pool_backward(dy, x.shape, kind, indices=indices, **keywords)

    assert_equal_in_chunks(rng, from_indices, dy, indices)


@pytest.mark.parametrize("check", [check_convolutions, check_max_pooling])
def test_halos_and_strides_are_exact(check, rng, without_kernels):
    for _ in range(30):
        check(rng, pick(rng, 1, 1, 2))


@pytest.mark.parametrize("check", [check_convolutions, check_max_pooling])
def test_the_kernels_give_the_same_on_blocks(check, rng):
    check(rng, 2)


@pytest.mark.parametrize("mode", REPEATING)
def test_pooling_whose_padding_repeats_far_chunks(mode, rng, without_kernels):
    for _ in range(25):
        x = integers(rng, *pick(rng, (90,), (40, 41)))
        keywords = random_keywords(rng, x.shape) | {"padding_mode": mode, "layout": "spatial"}
        if "size" in keywords:
            keywords["padding"] = rng.choice([-2, 0, 1, 2, 5, 50], (x.ndim, 2)).tolist()
        check_extreme(rng, x, keywords)
        if "size" in keywords:  # whose averages are exact
            keywords["size"] = pick(rng, 2, 4)
            y = assert_equal_in_chunks(rng, tw.pool, x, "average", **keywords)
            assert_equal_in_chunks(rng, tw.pool_backward, y, x, "average", **keywords)


def test_a_block_that_wraps_reads_only_the_ends_of_an_axis(rng, without_kernels):
    x = da.from_array(integers(rng, 100, 100), 10)
    window = {"stride": 1, "padding": 1, "padding_mode": "wrap", "layout": "spatial"}

    for result in tw.pool(x, "max", 3, **window), tw.pool_backward(x, x, "max", 3, **window):
        with mock.patch("tilewright.interop.dask.pooling.call", wraps=call) as calls:
            result.compute(scheduler="synchronous")
        assert max(each.args[1]["x"].size for each in calls.call_args_list) <= 25 * 25


def test_wrapping_along_an_axis_of_scales(rng, without_kernels):
    q, scales = rng.integers(-99, 99, (60, 2), np.int8), 2.0 ** rng.integers(-3, 3, 60)
    window = {"stride": 1, "padding": (1, 0), "padding_mode": "wrap", "layout": "spatial"}

    def pooled(q):
        return tw.pool(tw.Quantized(q, scales, 0, axis=0), "max", (3, 1), **window)

    np.testing.assert_array_equal(pooled(da.from_array(q, 10)).compute(), pooled(q))


def test_pooling_of_many_axes(rng, without_kernels):
    for _ in range(10):
        x = integers(rng, 3, 4, 5, 6, 7)
        window = {"size": rng.permutation([1, 1, 2, 2, 3]).tolist(), "padding": "same"}
        check_extreme(rng, x, window | {"padding_mode": pick(rng, *REPEATING), "layout": "spatial"})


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
    if not next(iter(operation.outputs.values())).quantization:
        operation = operation._replace(out=None)  # a lazy call has no `out` to ask for integers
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
