"""Convolutions of quantised bytes against int64, through the public functions."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

import tilewright as tw
from tests.support.checks import assert_matches_reference, kernel_plans

SUMS = (1, 0, "int32")
TYPE_PAIRS = [("uint8", "int8"), ("int8", "int8"), ("uint8", "uint8"), ("int8", "uint8")]


def steps(quantized):
    shape = [-1 if axis == quantized.axis else 1 for axis in range(len(quantized.shape))]
    return quantized.q.astype(np.int64) - np.reshape(quantized.zero_point, shape)


def int64_conv(x, w, padding=0):
    padded = np.pad(steps(x), [(0, 0), (0, 0), (padding, padding), (padding, padding)])
    windows = sliding_window_view(padded, w.shape[2:], axis=(2, 3))
    return np.einsum("nihwyx,oiyx->nohw", windows, steps(w))


def random_bytes(rng, shape, dtype):
    return rng.integers(0, 256, shape, np.uint8).view(dtype)


@pytest.mark.parametrize(("x_type", "w_type"), TYPE_PAIRS)
def test_the_greatest_sums_that_int32_holds_are_exact(x_type, w_type, cpu):
    """Every product is 255 * 255 in size, so a sum of two overflows 16 bits."""
    terms = (2**31 - 1) // 255**2
    x_low, x_high = np.iinfo(x_type).min, np.iinfo(x_type).max
    w_ends = np.array([np.iinfo(w_type).min, np.iinfo(w_type).max], w_type)
    weights = np.repeat(w_ends, terms).reshape(2, terms, 1, 1)
    w = tw.Quantized(weights, 1, w_ends[::-1], axis=0)
    for value, zero_point in ((x_high, x_low), (x_low, x_high)):
        x = tw.Quantized(np.full((1, terms, 1, 2), value, x_type), 1, zero_point)

        y = tw.conv(x, w, quantize=SUMS, engine=cpu)

        np.testing.assert_array_equal(y.q, int64_conv(x, w))
        assert abs(y.q).min() > 2**31 - 255**2


def test_extremes_without_zero_points_do_not_saturate(any_cpu, rng):
    x = tw.Quantized(np.full((1, 70, 3, 3), 255, np.uint8), 1)
    w = tw.Quantized(np.repeat(np.int8([-128, 127]), 70 * 9).reshape(2, 70, 3, 3), 1)
    y = tw.conv(x, w, padding=1, quantize=SUMS, engine=any_cpu)
    np.testing.assert_array_equal(y.q, int64_conv(x, w, padding=1))


@given(
    types=st.sampled_from(TYPE_PAIRS),
    channels=st.sampled_from([3, 18]),
    size=st.integers(1, 9),
    seed=st.integers(0, 99),
)
def test_sums_and_their_adjoints_are_exact(types, channels, size, seed):
    rng = np.random.default_rng(seed)
    x, w, dy = (
        tw.Quantized(random_bytes(rng, shape, dtype), 1, random_bytes(rng, 1, dtype))
        for shape, dtype in [
            ((2, channels, size, 5), types[0]),
            ((channels, channels, 3, 3), types[1]),
            ((2, channels, size, 5), types[0]),
        ]
    )
    bias = rng.integers(-(2**30), 2**30, channels, np.int32)
    flipped = tw.Quantized(w.q.transpose(1, 0, 2, 3)[..., ::-1, ::-1], 1, w.zero_point)

    y = tw.conv(x, w, bias, padding=1, quantize=SUMS)
    dx = tw.conv_backward_data(dy, w, x.shape, padding=1, quantize=SUMS)

    np.testing.assert_array_equal(y.q, int64_conv(x, w, 1) + bias[:, None, None])
    np.testing.assert_array_equal(dx.q, int64_conv(dy, flipped, 1))


def test_a_bias_neither_wraps_nor_loses_the_sum(cpu):
    x = tw.Quantized(np.full((1, 4000, 1, 1), 255, np.uint8), 1)
    w = tw.Quantized(np.full((2, 4000, 1, 1), 127, np.int8), 1)
    total = 4000 * 255 * 127
    bias = np.int32([3 - total, 2**31 - 1])

    assert tw.conv(x, w, bias, engine=cpu).ravel().tolist() == [3, np.float32(total + 2**31 - 1)]
    assert tw.conv(x, w, bias, quantize=SUMS, engine=cpu).q.ravel().tolist() == [3, 2**31 - 1]


@pytest.mark.parametrize("rounding", ["half_even", "armnn", "down"])
def test_requantisation_with_a_scale_for_each_channel(rounding, cpu, rng):
    """The scales are powers of two, so that ties are exact and frequent."""
    x = tw.Quantized(rng.integers(120, 136, (2, 5, 6, 7), np.uint8), 0.5, 127)
    scales = 2.0 ** rng.integers(-4, -1, 19)
    w = tw.Quantized(rng.integers(-9, 9, (19, 5, 3, 3), np.int8), scales, 0, axis=0)
    bias = rng.integers(-99, 99, 19, np.int32)
    skip = tw.Quantized(random_bytes(rng, (2, 19, 6, 7), "int8"), 0.125, -5)
    real = (int64_conv(x, w, 1) + bias[:, None, None]) * 0.5 * scales[:, None, None]
    exact = 4 * (real + steps(skip) / 8)
    away = np.sign(exact) * np.floor(abs(exact) + 0.5)
    rounded = {"half_even": np.rint(exact), "armnn": away, "down": np.floor(exact)}[rounding]

    options = {"quantize": (0.25, 7, "int8"), "rounding": rounding, "engine": cpu}
    y = tw.conv(x, w, bias, padding=1, post_ops=tw.post.add(skip), **options)

    assert (y.scale, y.zero_point, y.dtype) == (0.25, 7, np.int8)
    np.testing.assert_array_equal(y.q, (rounded + 7).clip(-128, 127))


@pytest.mark.parametrize("channels", [1, 3])
def test_pixels_of_a_few_adjacent_bytes_are_summed_exactly(channels, any_cpu, rng):
    x = tw.Quantized(random_bytes(rng, (2, 5, 37, channels), "int8"), 1, -3)
    w = tw.Quantized(random_bytes(rng, (8, channels, 3, 3), "int8"), 1)
    operation = tw.Conv(x, w, padding=1, layout="nhwc", weights_layout="oihw", quantize=SUMS)

    for plan in kernel_plans(operation, any_cpu):
        assert_matches_reference(plan, x.q, w.q)


def test_sums_come_out_exactly_on_their_own_scale(rng):
    x = tw.Quantized(rng.integers(200, 256, (1, 3000, 1, 3), np.uint8), 0.013)
    w = tw.Quantized(rng.integers(99, 127, (2, 3000, 1, 1), np.int8), [0.7, 0.011], 0, axis=0)
    y = tw.conv(x, w, quantize=(np.float32(x.scale) * w.scale, 0, "int32", 1))
    np.testing.assert_array_equal(y.q, int64_conv(x, w))


def test_every_form_of_bias_means_the_same(rng):
    x = tw.Quantized(random_bytes(rng, (1, 3, 4, 4), "uint8"), 0.5, 9)
    w = tw.Quantized(random_bytes(rng, (2, 3, 1, 1), "int8"), [0.25, 2], 0, axis=0)
    counts = np.int32([40, -7])
    expected = (int64_conv(x, w) + counts[:, None, None]) * np.reshape([0.125, 1], (2, 1, 1))
    on_scale, on_another = tw.Quantized(counts, [0.125, 1], 0, 0), tw.Quantized(np.int8([5, -7]), 1)
    for bias in (counts, on_scale, on_another, [5.0, -7.0]):
        np.testing.assert_array_equal(tw.conv(x, w, bias), expected)


@pytest.mark.parametrize("rounding", ["half_even", "armnn"])
def test_averages_and_means_of_bytes_round_ties_by_the_rule(rounding, cpu, rng):
    x = tw.Quantized(
        random_bytes(rng, (1, 3, 8, 70), "uint8"), 0.5 if rounding == "armnn" else 0.1, 3
    )
    exact = steps(x).reshape(1, 3, 8, 35, 2).sum(axis=-1) / 2
    rounded = np.rint(exact) if rounding == "half_even" else np.trunc(exact + np.sign(exact) / 2)
    options = {"quantize": (x.scale, 3, "uint8"), "rounding": rounding, "engine": cpu}
    pairs = tw.Quantized(x.q.reshape(1, 3, 8, 35, 2), x.scale, 3)

    np.testing.assert_array_equal(tw.pool(x, "average", (1, 2), **options).q, rounded + 3)
    np.testing.assert_array_equal(tw.reduce(pairs, "mean", -1, **options).q, rounded + 3)


@pytest.mark.parametrize(("dtype", "count"), [("uint8", 1 << 20), ("int16", 60_000)])
def test_long_sums_of_extremes_are_exact(dtype, count, cpu):
    q = np.full(count + 1, np.iinfo(dtype).max, dtype)
    total = tw.reduce(tw.Quantized(q, 1), "sum", quantize=SUMS, engine=cpu)
    assert total.q == q.sum(dtype=np.int64)
