import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilewright as tw
from tilewright.operations.windows import PADDING_MODES

PAIRS = st.tuples(st.integers(-2, 14), st.integers(-2, 14))


@pytest.mark.parametrize("mode", PADDING_MODES)
@given(shape=st.tuples(st.integers(4, 6), st.integers(4, 5)), widths=st.tuples(PAIRS, PAIRS))
def test_pad_is_numpys_then_a_crop_and_its_gradient_is_the_adjoint(mode, shape, widths):
    rng = np.random.default_rng(0)
    x = rng.integers(-99, 99, shape).astype("float32")
    grown = np.pad(x, np.maximum(widths, 0), "constant" if mode == "zeros" else mode)
    crops = [slice(max(-before, 0), after if after < 0 else None) for before, after in widths]

    y = tw.pad(x, widths, mode=mode)
    dy = rng.integers(-9, 9, y.shape).astype("float32")
    dx = tw.pad_backward(dy, widths, mode=mode)

    np.testing.assert_array_equal(y, grown[tuple(crops)])
    assert (y * dy).sum() == (x * dx).sum()


def test_the_ways_to_write_widths():
    x = np.ones((2, 3))

    assert [tw.Pad(x, w).widths for w in (1, (1, 2), [0, (1, 2)], np.array([[0, 1], [2, 3]]))] == [
        ((1, 1), (1, 1)),
        ((1, 1), (2, 2)),
        ((0, 0), (1, 2)),
        ((0, 1), (2, 3)),
    ]


def test_values_and_empty_arrays():
    np.testing.assert_array_equal(tw.pad([1.0], 1, value=-np.inf), [-np.inf, 1, -np.inf])
    np.testing.assert_array_equal(tw.pad(np.ones(0), 1, value=7), [7, 7])
    np.testing.assert_array_equal(tw.pad_backward(np.ones(0), -1), [0, 0])
    assert tw.pad(np.ones((0, 3)), [0, 1], mode="reflect").shape == (0, 5)


def test_the_result_may_hold_the_input():
    y = np.arange(7.0)

    tw.pad(y[2:5], 2, mode="reflect", out=y)

    np.testing.assert_array_equal(y, [4, 3, 2, 3, 4, 3, 2])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tw.pad([1.0], (1, 2)), tw.ArgumentError, r"each axis of shape \(1,\)"),
        (lambda: tw.pad([1.0], 0.5), tw.ArgumentError, "must be an integer"),
        (lambda: tw.pad([1.0], -1), tw.ShapeError, r"axis 0, widths \(-1, -1\).*the 1 elements"),
        (lambda: tw.pad_backward([1.0], 1), tw.ShapeError, "axis 0, widths"),
        (lambda: tw.pad(np.ones(0), 1, mode="edge"), tw.ShapeError, "no data to repeat"),
        (lambda: tw.pad([1.0], 1, mode="constant"), tw.ArgumentError, "one of 'zeros'"),
        (lambda: tw.pad([1.0], 1, mode="wrap", value=1), tw.ArgumentError, "goes with mode"),
        (lambda: tw.pad([1.0], 2**46), tw.ShapeError, "16 TiB"),
    ],
)
def test_errors_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
