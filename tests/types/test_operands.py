"""What the arrays beside the first input stand for, whatever their types."""

import numpy as np
import pytest

import tilewright as tw
from tests.support.gpu.lending import Lent
from tests.support.gpu.machines import imitated_gpus
from tests.support.types import HALVES, dtype_named


def ones(dtype, scale=0.1, shape=(1, 1, 1), axis=None):
    return tw.Quantized(np.ones(shape, dtype), scale, 0, axis)


@pytest.mark.parametrize("convolve", [tw.conv, tw.conv_transpose])
@pytest.mark.parametrize("types", [("int16", "int16"), ("uint16", "int8"), ("uint8", "int32")])
def test_an_int32_bias_counts_steps_beside_any_quantised_types(types, convolve, engine):
    y = convolve(*map(ones, types), np.int32([100]), engine=engine)
    np.testing.assert_allclose(y, 1.01, 1e-6)


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_the_steps_of_a_bias_follow_the_scale_of_each_channel(dtype):
    x, w, bias = ones(dtype, 0.5), ones("int8", [1, 4], (2, 1, 1), 0), np.int32([10, 100])
    primitive = tw.loads(tw.dumps(tw.plan(tw.Conv(x, w, bias)).compile()))

    for convolve in (tw.conv, primitive):
        assert convolve(x, w, bias).ravel().tolist() == [5.5, 202]


@pytest.mark.parametrize(
    ("x", "w"),
    [
        (ones("int8", shape=(1, 2, 1)), np.ones((1, 2, 1), np.float32)),
        (np.ones((1, 2, 1), np.float32), ones("int8", shape=(1, 2, 1))),
        (ones("int8", [1, 2], (1, 2, 1), 1), ones("int8", shape=(1, 2, 1))),
        (ones("int8", shape=(1, 2, 1)), ones("int8", [1, 2], (1, 2, 1), 1)),
    ],
    ids=["plain weights", "plain data", "scales along the data", "scales along the sum"],
)
def test_an_int32_bias_is_refused_where_steps_have_no_size(x, w):
    with pytest.raises(tw.DTypeError, match="conv: bias has type int32, so it counts steps"):
        tw.conv(x, w, np.int32([100]))
    for bias in ([100], np.float32([100]), tw.Quantized(np.int32([200]), 0.5)):
        np.testing.assert_allclose(tw.conv(x, w, bias), tw.conv(x, w) + 100, 1e-6)


def test_a_primitive_does_not_take_steps_for_the_floats_that_it_was_planned_with():
    primitive = tw.plan(tw.Conv(ones("int8"), ones("int8"), np.float32([1]))).compile()
    with pytest.raises(tw.DTypeError, match="bias has type int32, but was planned with float32"):
        primitive(ones("int8"), ones("int8"), np.int32([100]))


def cell(value, dtype):
    return np.full((1, 1, 1), value, dtype)


CONVOLUTIONS = {
    "conv": tw.conv,
    "transpose": tw.conv_transpose,
    "data": lambda dy, w, **options: tw.conv_backward_data(dy, w, dy.shape, **options),
    "weights": lambda dy, x, **options: tw.conv_backward_weights(dy, x, x.shape, **options),
}


@pytest.mark.parametrize("convolve", CONVOLUTIONS.values(), ids=CONVOLUTIONS)
@pytest.mark.parametrize("dtype", ["float32", "float64", "int32"])
def test_weights_beyond_the_range_of_float16_data(convolve, dtype, engine):
    y = convolve(cell(2.0**-10, np.float16), cell(102400, dtype), engine=engine)
    assert (y.dtype, y.item()) == (np.float16, 100)


@pytest.mark.parametrize("name", HALVES)
def test_weights_keep_digits_that_the_data_lacks(name, engine):
    x, w = np.ones((1, 2, 1), dtype_named(name)), np.float32([[[1 + 2.0**-12], [-1]]])
    assert float(tw.conv(x, w, engine=engine).item()) == 2.0**-12
    assert tw.Conv(x, x).inputs["w"].dtype == tw.Conv(x, w > 0).inputs["w"].dtype == x.dtype


def test_a_primitive_narrows_neither_weights_to_16_bits_nor_the_x_of_a_gradient():
    half, single = cell(1, np.float16), cell(1, np.float32)
    primitive = tw.plan(tw.Conv(half, half)).compile()
    for call in (lambda: primitive(half, single), lambda: primitive.prepare("w", single)):
        with pytest.raises(tw.DTypeError, match="w has type float32, but was planned with float16"):
            call()
    with pytest.raises(tw.DTypeError, match="x has type float64, but was planned with float32"):
        tw.plan(tw.ElementwiseBackward(single, single, "relu")).compile()(single, cell(1, float))


@pytest.mark.parametrize("convolve", CONVOLUTIONS.values(), ids=CONVOLUTIONS)
@pytest.mark.parametrize("power", [50, -50])
def test_a_factor_outside_the_range_of_the_arithmetic_is_refused(convolve, power):
    x, out = cell(10.0 ** (-power / 2), np.float32), cell(7, np.float32)
    with pytest.raises(tw.ArgumentError, match=r"magnitude of 1e.50, outside the range of float32"):
        convolve(x, cell(10.0**power, np.float64), out=out)
    assert out == 7


def test_the_range_is_checked_when_preparing_and_on_a_gpu():
    x, w = cell(1, np.float32), cell(1e50, np.float64)
    with pytest.raises(tw.ArgumentError, match="conv: w has a largest magnitude"):
        tw.plan(tw.Conv(x, w)).compile().prepare("w", w)
    with imitated_gpus(), pytest.raises(tw.ArgumentError, match="conv: w has a largest magnitude"):
        tw.conv(Lent(x), Lent(w))


def test_faint_tails_infinities_and_wide_bounds_are_in_range():
    x = np.ones((1, 1, 3), np.float32)
    assert tw.conv(x, [[[1e-200, 2, 1e-200]]]) == 2
    assert tw.conv(x, [[[1e-200, 2, np.inf]]]) == np.inf
    assert tw.conv(x, x, post_ops=[tw.post.minimum(1e300), tw.post.maximum(1e-300)]) == 3


@pytest.mark.parametrize("dtype", ["float64", "int32"])
def test_elementwise_does_not_round_an_array(dtype, engine):
    x, offsets = np.float32([2**26, 2**26]), np.array([-(2**26) - 1, 1 - 2**26], dtype)
    steps = [tw.post.add(offsets), "relu"]

    y = tw.elementwise(x, steps, engine=engine)
    dx = tw.elementwise_backward(np.float32([3, 3]), x, steps, engine=engine)

    assert (y.dtype, y.tolist(), dx.dtype, dx.tolist()) == (np.float32, [0, 1], np.float32, [0, 3])


@pytest.mark.parametrize(
    "function",
    [
        tw.elementwise,
        lambda x, **options: tw.conv(x, np.ones_like(x), **options),
        lambda x, **options: tw.pool(x, "max", 1, **options),
        lambda x, **options: tw.batch_norm(x, mean=[0], variance=[1], epsilon=0, **options).y,
    ],
    ids=["elementwise", "conv", "pool", "batch_norm"],
)
@pytest.mark.parametrize(("power", "name"), [(160, "float32"), (-160, "bfloat16")])
def test_a_post_ops_number_may_lie_outside_the_range_of_the_data(function, power, name, engine):
    x = cell(2.0 ** (-power / 2), dtype_named(name))
    y = function(x, post_ops=tw.post.linear(2.0**power), engine=engine)
    assert (y.dtype, float(y.item())) == (x.dtype, 2.0 ** (power / 2))


def test_batch_norm_does_not_round_its_statistics(engine):
    x = np.float32([[2**24], [2**24 + 2]])
    statistics = {"mean": [2.0**24 + 1], "variance": [1e100], "scale": [1e50], "engine": engine}

    y = tw.batch_norm(x, **statistics).y
    dy = np.float32([[1], [3]])
    dx = tw.batch_norm_backward(dy, x, **statistics, training=False, post_ops="relu").dx

    assert y.dtype == dx.dtype == np.float32
    np.testing.assert_allclose([y.ravel(), dx.ravel()], [[-1, 1], [0, 3]], 1e-6)


@pytest.mark.parametrize("dtype", ["float64", "int32"])
@pytest.mark.parametrize("narrow", ["float32", "float16"])
def test_a_gradient_sees_x_as_the_forward_call_did(dtype, narrow, engine):
    x, dy = (2**30 + np.array([[[0, 2, 1]]])).astype(dtype), np.array([[[1, 2, 4]]], narrow)
    _, mean, variance = tw.batch_norm(x)
    for gradient in [
        lambda dy: tw.pool_backward(dy[..., :1], x, "max", 3, engine=engine),
        lambda dy: tw.elementwise_backward(dy, x, tw.post.clip(2**30, 2**30 + 2), engine=engine),
        lambda dy: tw.batch_norm_backward(
            dy, x, mean=mean, variance=variance, training=True, engine=engine
        )[0],
    ]:
        expected = gradient(dy.astype(np.float64)).astype(narrow)
        assert expected.any()
        np.testing.assert_array_equal(gradient(dy), expected, strict=True)
