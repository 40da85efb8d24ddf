"""`tw.softmax` and `tw.softmax_backward`, as they are called."""

import numpy as np
import pytest

import tilewright as tw
from tests.support.sweeps import slope_along

X = np.log(np.float32([[1, 1, 2], [3, 4, 1]]))


@pytest.mark.parametrize(
    ("axis", "sums"), [((), [[4], [8]]), ((0,), [4, 5, 3]), ((None,), 12), (([1, -2],), 12)]
)
def test_the_sum_is_along_the_last_axis_or_any_others(axis, sums):
    wanted = np.exp(X) / np.float32(sums)

    np.testing.assert_allclose(tw.softmax(X, *axis), wanted, 1e-6, strict=True)
    np.testing.assert_allclose(tw.softmax(X, *axis, log=True), np.log(wanted), 1e-6, strict=True)


def test_lists_a_single_number_and_no_axis_at_all():
    assert tw.softmax([7, 7]).tolist() == [0.5, 0.5]
    assert tw.softmax(3.0, None).tolist() == 1
    assert tw.softmax([1, 2], ()).tolist() == [1, 1]


def test_special_values_stay_in_their_rows():
    x = np.float32([[1e4, 1e4], [0, -np.inf], [-np.inf, -np.inf], [np.inf, 0], [np.nan, 0]])

    np.testing.assert_array_equal(tw.softmax(x), [[0.5, 0.5], [1, 0], *[[np.nan] * 2] * 3])


@pytest.mark.parametrize("log", [False, True])
def test_the_gradient_is_that_of_finite_differences(log, rng):
    x, dy, step = rng.standard_normal((3, 4, 5))
    slope = slope_along(step, x, lambda x: np.vdot(dy, tw.softmax(x, 0, log=log)))
    dx = tw.softmax_backward(dy, tw.softmax(x, 0, log=log), 0, log=log)

    assert np.vdot(dx, step) == pytest.approx(slope, 1e-7)


def test_the_first_input_decides_the_order_and_the_type():
    first = np.asfortranarray(X, np.float16)
    for result in tw.softmax(first), tw.softmax_backward(first, X):
        assert result.flags.f_contiguous and result.dtype == np.float16


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty_arrays(shape):
    x = np.ones(shape, np.float32)
    assert tw.softmax(x).shape == tw.softmax_backward(x, x, log=True).shape == shape


def test_a_primitive_chooses_an_order_that_is_left_open():
    primitive = tw.plan(tw.Softmax(tw.TensorSpec(X.shape, order="any"))).compile()

    np.testing.assert_allclose(primitive(np.asfortranarray(X)), tw.softmax(X), 1e-6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tw.softmax(X, 2), tw.ShapeError, r"no axis 2 in x, which has shape \(2, 3\)"),
        (lambda: tw.softmax(3.0), tw.ShapeError, "no axis -1"),
        (
            lambda: tw.softmax(X, (1, -1)),
            tw.ArgumentError,
            r"axis \(1, -1\) names an axis .* twice",
        ),
        (lambda: tw.softmax(X, 1.0), tw.ArgumentError, "axis must be an integer, got 1.0"),
        (lambda: tw.softmax(X, log="yes"), tw.ArgumentError, "log must be True or False"),
        (lambda: tw.softmax(X, rounding="up"), tw.ArgumentError, "rounding must be one of"),
        (lambda: tw.softmax_backward(X, X.T), tw.ShapeError, r"\(2, 3\), but y has \(3, 2\)"),
        (lambda: tw.softmax_backward(X, None), tw.DTypeError, "y must be an array of numbers"),
        (lambda: tw.softmax_backward(X, X, log=2), tw.ArgumentError, "log must be True or False"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=f"^softmax.*{message}"):
        call()
