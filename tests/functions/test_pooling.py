"""Pooling against worked examples and its own laws. Neither relies on the reference."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import tilewright as tw
from tests.support.pooling import KINDS, by_definition, random_keywords
from tests.support.sweeps import slope_along

NAN, INF, LOWEST = np.nan, np.inf, np.finfo(np.float32).min
OVERHANG = {"size": 3, "stride": 2, "padding": 1, "ceil": True}


def signal(values):
    return np.array(values, np.float32).reshape(1, 1, -1)


def computed_both_ways(operation, *arrays):
    """The first result of the kernels, and that of the reference."""
    result = tw.plan(operation).compile()(*arrays)
    return [np.ravel(y) for y in (result, by_definition(operation, *arrays))]


@pytest.mark.parametrize(
    ("x", "kind", "keywords", "y"),
    [
        ([1, 2], "max", {"size": 3, "padding": 1, "ceil": True}, [2]),
        ([1, 2], "average", {"size": 3, "padding": 1, "ceil": True}, [1.5]),
        ([1, 2, 3, 4], "average", OVERHANG, [1.5, 3, 4]),
        ([1, 2, 3, 4], "average", OVERHANG | {"divisor": "padded"}, [1, 3, 2]),
        ([1, 2, 3, 4], "average", OVERHANG | {"divisor": "kernel"}, [1, 3, 4 / 3]),
        ([1, 2, 3, 4], "average", OVERHANG | {"padding_mode": "edge"}, [4 / 3, 3, 4]),
        (
            [3, 6],
            "average",
            {"size": 3, "padding": 2, "divisor": "padded", "divisor_padding": 1},
            [1.5, 3],
        ),
        ([-1, -2], "max", {"size": 2, "padding": 1}, [-1, -2]),
        ([-1, -2, -3], "max", {"size": 2, "padding": 1, "padding_mode": "zeros"}, [0, -2]),
        ([NAN, NAN, 1, NAN, NAN, 1], "max", {"size": 2}, [NAN, NAN, NAN]),
        ([NAN, NAN, 1, NAN, NAN, 1], "max", {"size": 2, "nan": "skip"}, [-INF, 1, 1]),
        ([NAN, -INF], "max", {"size": 2, "convention": "armnn"}, [LOWEST]),
        ([5], "max", {"size": 1, "padding": 1}, [-INF, 5, -INF]),
        ([5], "max", {"size": 1, "padding": 1, "convention": "onednn"}, [LOWEST, 5, LOWEST]),
        ([5], "average", {"size": 1, "padding": 1}, [0, 5, 0]),
        ([5], "l2", {"size": 1, "padding": 1, "empty": -1}, [-1, 5, -1]),
        ([0, 0, 3, -4], "l2", {"size": 2}, [0, 5]),
        ([3, 4], "l2", {"size": 4, "padding": 1, "l2": "mean", "divisor": "padded"}, [2.5]),
        ([3, 4], "l2", {"size": 8, "padding": 3, "l2": "rescaled"}, [10]),
        ([9, 1, 2, 3, 9], "max", {"size": 2, "stride": 1, "padding": -1}, [2, 3]),
        ([1, 9, 2, 8, 3], "max", {"size": 2, "stride": 1, "dilation": 2}, [2, 9, 3]),
        ([1, 2, 3, 4, 5], "average", {"output_size": 3}, [1.5, 3, 4.5]),
        ([1, 2, 6], "average", {}, [3]),
        ([1, -4], "average", {"size": 1, "post_ops": "relu"}, [1, 0]),
    ],
)
def test_worked_examples(x, kind, keywords, y):
    for actual in computed_both_ways(tw.Pool(signal(x), kind, **keywords), signal(x)):
        assert_allclose(actual, y, rtol=2e-7)


@pytest.mark.parametrize(
    ("dy", "x", "kind", "keywords", "dx"),
    [
        ([1, 1], [0, 0, 3, -4], "l2", {"size": 2}, [0, 0, 0.6, -0.8]),
        ([1], [3, 4, NAN], "l2", {"size": 2}, [0.6, 0.8, 0]),
        ([1, 10], [7, 7, 7], "max", {"size": 2, "stride": 1}, [1, 10, 0]),
        ([1, 10], [0, 7, 0], "max", {"size": 2, "stride": 1}, [0, 11, 0]),
        ([1], [1, NAN, NAN], "max", {}, [0, 1, 0]),
        ([1], [-INF, -INF], "max", {}, [1, 0]),
        ([1, 10], [-1, 2], "max", {"size": 2, "padding": 1, "padding_mode": "zeros"}, [0, 10]),
        ([3, 5], [0, 0, 0, 0], "average", {"size": 1, "stride": 2}, [3, 0, 5, 0]),
        ([3], [0, 0], "average", {"size": 3, "padding": 1, "padding_mode": "edge"}, [2, 1]),
    ],
)
def test_worked_gradients(dy, x, kind, keywords, dx):
    arrays = signal(dy), signal(x)
    for actual in computed_both_ways(tw.PoolBackward(*arrays, kind, **keywords), *arrays):
        assert_allclose(actual, dx, rtol=2e-7)


def test_indices_are_flat_places_in_the_plane_and_the_first_maximum_wins():
    x = np.array([[1, 5, 0, 2], [5, 0, 2, 2]], np.float32)

    y, indices = tw.pool(
        x, "max", 2, padding=[(0, 0), (0, 2)], layout="spatial", return_indices=True
    )

    assert_array_equal(y, [[5, 2, -INF]])
    assert_array_equal(indices, np.array([[1, 3, -1]], np.int64), strict=True)


def test_an_index_outside_its_window_sends_nothing():
    indices = np.array([[[1, 0, -1, 2**32 + 6, 99, -(2**63)]]])

    dx = tw.pool_backward(signal([1] * 6), (1, 1, 12), "max", 2, indices=indices)

    assert_array_equal(dx, signal([0, 1] + [0] * 10))


def test_a_window_larger_than_the_input_names_axis_size_and_window():
    with pytest.raises(tw.ShapeError, match=r"axis 0\b.*(\b3\b.*\b1\b|\b1\b.*\b3\b)"):
        tw.pool(signal([1]), "max", 3, stride=2)


def test_absurd_but_valid_numbers_cost_nothing():
    x, far = signal([1, 2, 3]), 2**32

    assert_array_equal(tw.pool(x, "max", 1, stride=far, dilation=far), signal([1]))
    assert_array_equal(tw.pool(x, "max", 2, stride=1, dilation=far, padding=[(far, 0)]), x)
    assert_array_equal(
        tw.pool_backward(x, x, "max", 2, stride=1, dilation=far, padding=[(0, far)]), x
    )


@pytest.mark.parametrize("kind", KINDS)
def test_an_empty_batch(kind):
    x = np.empty((0, 1, 4), np.float32)
    y = tw.pool(x, kind, 3, stride=1)

    assert y.shape == (0, 1, 2)
    assert tw.pool_backward(y, x, kind, 3, stride=1).shape == x.shape


def test_the_layouts_agree_and_results_keep_the_memory_order(rng):
    x = rng.standard_normal((2, 6, 7, 5), np.float32)
    x_first = x.transpose(0, 3, 1, 2)

    y, y_first = tw.pool(x, "max", 2, layout="nhwc"), tw.pool(x_first, "max", 2)
    dx_first = tw.pool_backward(y_first, x_first, "max", 2)

    assert_array_equal(y, x[:, :, :6].reshape(2, 3, 2, 3, 2, 5).max((2, 4)))
    assert_array_equal(y_first.transpose(0, 2, 3, 1), y)
    assert_array_equal(tw.pool(x[1, ..., 2], "max", 2, layout="spatial"), y[1, ..., 2])
    assert all(a.transpose(0, 2, 3, 1).flags.c_contiguous for a in (y_first, dx_first))


def test_the_result_may_overwrite_the_input():
    x = signal(range(100))

    tw.pool(x, "max", 3, stride=1, padding=[(2, 0)], post_ops=tw.post.linear(2), out=x)

    assert_array_equal(x, 2 * signal(range(100)))


@pytest.mark.parametrize("order", ["C", "F"])
def test_the_error_of_an_average_does_not_grow_with_its_window(order):
    x = np.full((1, 16, 300, 400), 0.1, np.float32, order=order)

    assert_allclose(tw.pool(x, "average"), x[0, 0, 0, 0], rtol=2e-7)


@st.composite
def problems(draw):
    """Distinct float64 values, so that no maximum is tied, with any keywords that fit them."""
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    kind, sizes = (
        draw(st.sampled_from(KINDS)),
        draw(st.lists(st.integers(1, 9), min_size=1, max_size=3)),
    )
    count = 2 * np.prod(sizes)
    x = (rng.permutation(count) - count // 2 + 0.5).reshape(1, 2, *sizes)
    while True:
        keywords = {"kind": kind, **random_keywords(rng, sizes), "empty": 0}
        try:
            return x, rng.standard_normal(tw.Pool(x, **keywords).outputs["y"].shape), keywords
        except tw.ShapeError:
            continue


@settings(max_examples=200)
@given(problems())
def test_finite_differences_confirm_the_gradient_of_the_definition(problem):
    x, dy, keywords = problem
    forward, direction = tw.Pool(x, **keywords), np.cos(x * 100)

    dx = by_definition(tw.PoolBackward(dy, x, **keywords), dy, x)

    change = slope_along(direction, x, lambda at: by_definition(forward, at), step=1e-5)
    assert_allclose(np.vdot(dx, direction), np.vdot(dy, change), rtol=1e-5, atol=1e-6)


@settings(max_examples=12)
@given(problems())
def test_finite_differences_confirm_the_gradient_of_the_kernels(problem):
    x, dy, keywords = problem
    direction = np.cos(x * 100)

    dx = tw.pool_backward(dy, x, **keywords)

    change = slope_along(direction, x, lambda at: tw.pool(at, **keywords), step=1e-5)
    assert_allclose(np.vdot(dx, direction), np.vdot(dy, change), rtol=1e-5, atol=1e-6)


@settings(max_examples=8)
@given(problems())
def test_indices_lead_to_the_maxima_and_give_the_same_gradient_as_x(problem):
    x, dy, keywords = problem
    keywords |= {"kind": "max"}

    y, indices = tw.pool(x, return_indices=True, **keywords)

    found = np.take_along_axis(x.reshape(2, -1), indices.reshape(2, -1), 1).reshape(y.shape)
    assert_array_equal(y, np.where(indices < 0, 0, found))
    from_indices = tw.pool_backward(dy, x.shape, indices=indices, **keywords)
    assert_allclose(
        from_indices, by_definition(tw.PoolBackward(dy, x, **keywords), dy, x), atol=1e-13
    )
