"""What the arrays beside the first input stand for, whatever their types."""

import numpy as np
import pytest

import tilewright as tw
from tests.support.gpu.machines import imitated_gpus


@pytest.fixture(params=["cpu", "cuda"])
def engine(request):
    if request.param == "cpu":
        yield "cpu"
    else:
        with imitated_gpus():
            yield "cuda"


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
