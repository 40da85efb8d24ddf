"""Results that the usual type for their input would not hold."""

import numpy as np
import pytest

import tilewright as tw


@pytest.mark.parametrize(("dtype", "value"), [("uint8", 255), ("int16", -32767), ("uint16", 65535)])
def test_a_sum_of_small_integers_is_exact(dtype, value, engine):
    x = np.full(70001, value, dtype)
    total = tw.reduce(x, "sum", engine=engine)
    assert (total.dtype, total.item()) == (np.float64, value * x.size)


def test_a_mask_is_counted_past_what_float32_holds():
    assert tw.reduce(np.broadcast_to(True, 2**24 + 1), "sum").item() == 2**24 + 1


@pytest.mark.parametrize("size", [2.0**9, 2.0**-14])
def test_the_variance_of_float16_may_lie_outside_its_range(size, engine):
    mean, variance = tw.moments(np.float16([-size, size]), engine=engine)
    assert (mean.dtype, variance.dtype, variance.item()) == (np.float32, np.float32, size**2)


@pytest.mark.parametrize(
    ("dtype", "value"),
    [("int64", -7), ("int64", -(2**63)), ("uint64", 0), ("uint64", 2**63 + 2048)],
)
def test_padding_keeps_integers_of_64_bits(dtype, value, engine):
    x = np.iinfo(dtype).max - np.arange(21, dtype=dtype).reshape(3, 7)
    filled = tw.pad(x, 2, value=value, engine=engine)
    mirrored = tw.pad(x.T, 2, mode="reflect", engine=engine)

    np.testing.assert_array_equal(filled, np.pad(x, 2, constant_values=value), strict=True)
    np.testing.assert_array_equal(mirrored, np.pad(x.T, 2, "reflect"), strict=True)
    np.testing.assert_array_equal(tw.plans(tw.Pad(x, 2, value=value))[-1].compile()(x), filled)


@pytest.mark.parametrize("value", [0.5, -1, np.nan, np.inf])
def test_padding_with_a_value_that_the_integers_lack_gives_floats(value):
    np.testing.assert_array_equal(tw.pad(np.uint64([3]), 1, value=value), [value, 3, value])


@pytest.mark.parametrize(
    ("describe", "x", "usual", "expected"),
    [
        (lambda x, out: tw.Reduce(x, "sum", out=out(())), np.uint8([1, 3]), "float32", 4),
        (lambda x, out: tw.Pad(x, 1, out=out((3,))), np.int64([2]), "float64", [0, 2, 0]),
        (lambda x, out: tw.Moments(x, out=(out(()),) * 2), np.float16([1, 3]), "float16", [2, 1]),
    ],
    ids=["sum", "pad", "moments"],
)
def test_out_may_have_the_usual_type(describe, x, usual, expected):
    operation = describe(x, lambda shape: tw.TensorSpec(shape, usual))
    result = np.array(tw.plan(tw.loads(tw.dumps(operation))).compile()(x))
    assert (result.dtype, result.tolist()) == (usual, expected)


def test_a_value_that_would_be_rounded_among_exact_integers_is_refused():
    with pytest.raises(tw.ArgumentError, match="rounds 9007199254740993 to 9007199254740992"):
        tw.pad(np.int64([1]), 1, value=2**53 + 1)


def test_the_gradient_of_a_bias_keeps_its_type_beside_small_integers():
    dy = np.uint8([1, 2, 3])
    _, dbias = tw.conv_backward_weights(dy, dy, (1,), layout="spatial", with_bias=True)
    assert (dbias.dtype, dbias.tolist()) == (np.float32, [6])
