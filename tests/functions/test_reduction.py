import pickle

import numpy as np
import pytest

import tilewright as tw
from tests.support.sweeps import slope_along

KINDS = ["sum", "mean", "min", "max", "argmin", "argmax"]
X = np.arange(24, dtype=np.float32).reshape(2, 3, 4) * 7 % 11


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("axis", [None, 0, -1])
@pytest.mark.parametrize("keepdims", [False, True])
def test_results_are_numpys(kind, axis, keepdims):
    expected = np.asarray(getattr(np, kind)(X, axis, keepdims=keepdims))
    y = tw.reduce(X, kind, axis, keepdims=keepdims)
    assert (y.shape, y.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(y, expected, rtol=1e-7)


def test_axes_may_come_in_any_order_or_not_at_all():
    np.testing.assert_array_equal(tw.reduce(X, "sum", [-1, np.int8(0)]), X.sum((0, 2)))
    np.testing.assert_array_equal(tw.reduce(X, "max", ()), X)
    assert tw.reduce(2.5, "mean") == 2.5


def test_positions_count_in_c_order_whatever_the_memory_order():
    expected = X.transpose(1, 0, 2).reshape(3, 8).argmax(1)
    np.testing.assert_array_equal(tw.reduce(np.asfortranarray(X), "argmax", (2, 0)), expected)


def test_results_keep_the_memory_order_of_x():
    x = np.asfortranarray(X)
    assert tw.reduce(x, "sum", 1).flags.f_contiguous
    assert tw.reduce_backward(np.ones((2, 4), np.float32), x, "sum", 1).flags.f_contiguous


def test_broadcast_swapped_and_listed_input():
    np.testing.assert_array_equal(
        tw.reduce(np.broadcast_to(X[0, 0], (5, 4)), "sum", 0), 5 * X[0, 0]
    )
    np.testing.assert_array_equal(tw.reduce(X.astype(">f4"), "sum", 0), X.sum(0))
    np.testing.assert_array_equal(tw.reduce([[1, 2], [4, 7]], "mean", 0), [2.5, 4.5])


def test_out_may_be_a_view_of_x():
    x = X.copy()
    tw.reduce(x, "sum", 0, out=x[1, ::-1])
    np.testing.assert_array_equal(x, [X[0], X.sum(0)[::-1]])


def test_empty_input():
    x = np.empty((0, 3), np.float32)
    np.testing.assert_array_equal(tw.reduce(x, "sum", 0), [0, 0, 0])
    np.testing.assert_array_equal(tw.reduce(x, "mean", 0), [np.nan] * 3)
    np.testing.assert_array_equal(tw.moments(x, 0), np.full((2, 3), np.nan))
    assert tw.reduce(x, "argmax", 1).shape == (0,)
    assert tw.reduce_backward(np.ones(3), x, "mean", 0).shape == (0, 3)


@pytest.mark.parametrize("ddof", [0, 1, 2])
def test_moments_are_numpys(ddof):
    result = tw.moments(X, (0, 2), keepdims=True, ddof=ddof)
    np.testing.assert_allclose(result.mean, X.mean((0, 2), keepdims=True), rtol=1e-7)
    np.testing.assert_allclose(result.variance, X.var((0, 2), ddof=ddof, keepdims=True), rtol=1e-6)


def test_a_variance_with_no_freedom_left_is_not_finite():
    np.testing.assert_array_equal(
        tw.moments([[1, 1], [1, 2]], 0, ddof=3).variance, [np.nan, np.inf]
    )


@pytest.mark.parametrize("kind", ["sum", "mean", "min", "max"])
@pytest.mark.parametrize("axis", [None, 1, (0, 2)])
def test_finite_differences_confirm_the_gradient(kind, axis, rng):
    x, direction = rng.standard_normal((2, 4, 5, 6))
    dy = rng.standard_normal(x.sum(axis).shape)

    slope = slope_along(direction, x, lambda x: np.vdot(dy, tw.reduce(x, kind, axis)))

    assert np.vdot(tw.reduce_backward(dy, x, kind, axis), direction) == pytest.approx(slope, 1e-7)


def test_the_first_extreme_or_nan_takes_the_gradient():
    dx = tw.reduce_backward([[2], [3]], [[1, 5, 5], [9, np.nan, np.nan]], "max", 1)
    np.testing.assert_array_equal(dx, [[0, 2, 0], [0, 3, 0]])


def test_the_gradient_of_a_mean_needs_only_a_shape():
    np.testing.assert_array_equal(tw.reduce_backward([2, 4], (2, 2), "mean", 0), [[1, 2], [1, 2]])


@pytest.mark.parametrize(
    "operation", [tw.Reduce(X, "argmin", (2, 0), keepdims=True), tw.Moments(X, 1, ddof=1)]
)
def test_operations_survive_saving(operation):
    assert tw.loads(tw.dumps(operation)) == pickle.loads(pickle.dumps(operation)) == operation


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda: tw.reduce(X, "median"), tw.ArgumentError, "kind.*'sum'.*median"),
        (lambda: tw.reduce(X, "sum", 3), tw.ShapeError, r"no axis 3 .* \(2, 3, 4\)"),
        (lambda: tw.reduce(X, "sum", (0, -3)), tw.ArgumentError, "twice"),
        (lambda: tw.reduce(X, "sum", range(1 << 60)), tw.Error, "axis"),
        (lambda: tw.reduce(X, "sum", 1.5), tw.ArgumentError, "axis.*1.5"),
        (lambda: tw.reduce(X, "sum", keepdims="no"), tw.ArgumentError, "keepdims"),
        (lambda: tw.reduce(X[:0], "max", 0), tw.ShapeError, "no element"),
        (lambda: tw.reduce(X * 1j, "max"), tw.DTypeError, "complex"),
        (lambda: tw.reduce(X, "sum", 0, out=X[0, 0]), tw.ShapeError, r"\(4,\).*\(3, 4\)"),
        (lambda: tw.reduce(X, "argmax", 0, out=X[0]), tw.DTypeError, "float32.*int64"),
        (lambda: tw.moments(X, ddof=-1), tw.ArgumentError, "ddof.*-1"),
        (lambda: tw.moments(X, 0, out=X[0]), tw.ArgumentError, "each of 2 results"),
        (lambda: tw.reduce_backward(X[0], X, "argmax", 0), tw.ArgumentError, "kind.*argmax"),
        (lambda: tw.reduce_backward(X[0], X, "sum", 1), tw.ShapeError, r"\(2, 4\) or \(2, 1, 4\)"),
        (lambda: tw.reduce_backward(X[0], X.shape, "max", 0), tw.ArgumentError, "needs the array"),
        (lambda: tw.reduce_backward(1.0, (1 << 40, 1 << 40), "sum"), tw.ShapeError, "limit"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
