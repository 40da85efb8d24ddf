import pickle
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import tilewright as tw
from tests.support.outside import CHECKOUT
from tests.support.resizing import backward_of, random_keywords, random_operation, random_sizes
from tilewright import reference
from tilewright.kernels.resize import taps_by_axis
from tilewright.operations.resize.conventions import CONVENTIONS

X = np.ones((1, 2, 4, 6), np.float32)


@given(seed=st.integers(0, 2**32))
def test_the_taps_are_the_references_matrix_and_the_gradient_its_transpose(seed):
    rng = np.random.default_rng(seed)
    (before,), (after,) = random_sizes(rng, 1, 60)
    forward = tw.Resize(np.eye(before), after, axes=0, **random_keywords(rng, 1))
    backward = backward_of(forward)

    (matrix,) = reference.evaluate(forward, np.eye(before))
    (product,) = reference.evaluate(backward, matrix)

    assert_allclose(product, matrix.T @ matrix, atol=1e-12)
    for operation, expected in ((forward, matrix), (backward, matrix.T)):
        dense = np.eye(before)
        if taps := taps_by_axis(operation).get(0):
            dense = np.zeros(taps.shape)
            dense[taps.targets, taps.sources] = taps.weights
        assert_allclose(dense, expected, atol=1e-12)
        assert_array_equal(dense != 0, expected != 0)


def test_layouts_and_axes_name_the_same_problem(rng):
    x = rng.standard_normal((2, 3, 5, 7))
    y = tw.resize(x, (9, 4))

    assert_allclose(
        tw.resize(x.transpose(0, 2, 3, 1), (9, 4), layout="nhwc"), y.transpose(0, 2, 3, 1)
    )
    assert_allclose(tw.resize(x[1, 2], (9, 4), layout="spatial"), y[1, 2])
    assert_allclose(tw.resize(x, (4, 9), axes=(-1, 2)), y)


def test_any_number_of_axes(rng):
    x = rng.standard_normal((2, 3, 4, 3, 5))
    operation = tw.Resize(x, (3, 2, 7, 2, 9), axes=range(5))

    assert_allclose(tw.plan(operation).compile()(x), *reference.evaluate(operation, x), atol=1e-14)


def test_the_result_keeps_the_memory_order_and_may_hold_the_input():
    x = np.asfortranarray(X)
    y = np.arange(8.0)

    tw.resize(y[2:6], 8, mode="nearest", axes=0, out=y)

    assert y.tolist() == [2, 2, 3, 3, 4, 4, 5, 5]
    assert tw.resize(x, 9).flags.f_contiguous


def test_each_system_has_its_own_size_for_a_scale():
    def size(scale, convention):
        return len(tw.resize(np.ones(10), scales=scale, axes=0, convention=convention))

    assert [size(0.77, name) for name in ("pytorch", "onnx", "opencv")] == [7, 7, 8]
    assert [size(float(np.float32(0.7)), name) for name in ("pytorch", "onnx")] == [6, 7]


def test_empty_arrays():
    assert tw.resize(X[:0], 5).shape == (0, 2, 5, 5)
    assert tw.resize(X, (0, 3)).shape == (1, 2, 0, 3)
    assert_array_equal(tw.resize_backward(X[:, :, :0], X.shape), 0 * X)


def test_the_types_of_results():
    q = tw.Quantized(np.uint8(X), 0.5, 3)

    assert tw.resize(X > 0, 5).dtype == tw.resize_backward(np.uint8(X), X.shape).dtype == np.float32
    assert (tw.resize(q, 5).scale, tw.resize(q, 5).zero_point) == (0.5, 3)
    assert tw.resize(X, 5, quantize=(0.25, 0, "int8")).q.max() == 4


def test_a_convention_only_fills_in_keywords():
    assert tw.Resize(X, 5, convention="tflite") == tw.Resize(X, (5, 5), coordinates="asymmetric")
    assert tw.Resize(np.uint8(X), 5) != tw.Resize(np.uint8(X), 5, rounding="half_even")


def test_operations_survive_saving_and_pickling(rng):
    for operation in (random_operation(rng) for _ in range(100)):
        for copy in (tw.loads(tw.dumps(operation)), pickle.loads(pickle.dumps(operation))):
            assert copy == operation
            assert (copy.geometry, copy.rounding) == (operation.geometry, operation.rounding)


@pytest.mark.parametrize(
    ("row", "field"),
    [
        ("`coordinates`", "coordinates"),
        ("`coordinates`, for nearest", "nearest_coordinates"),
        ("`nearest`", "nearest"),
        ("`index_arithmetic`", "index_arithmetic"),
        ("`cubic_coefficient`", "cubic_coefficient"),
        ("`cubic_coefficient`, antialiased", "antialiased_cubic_coefficient"),
        ("`antialias`, for linear", "antialias"),
        ("`exclude_outside`, antialiased", "antialiased_exclude_outside"),
        ("`rounding`", "rounding"),
    ],
)
def test_the_manual_has_each_convention_right(row, field):
    page = (CHECKOUT / "docs" / "resize.md").read_text(encoding="utf-8")
    cells = " | ".join(str(getattr(rules, field)) for rules in CONVENTIONS.values())

    assert f"| {row} | {cells.replace('None', 'containing')} |" in page


CROP = {"coordinates": "tf_crop_and_resize"}


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"size": None}, tw.ArgumentError, "needs a size, or else scales"),
        ({"size": (1, 2, 3)}, tw.ArgumentError, "each of the 2 spatial axes"),
        ({"size": -1}, tw.ArgumentError, "at least 0, got -1"),
        ({"size": 2.5}, tw.ArgumentError, "must be an integer, got 2.5"),
        ({"size": (2, 1 << 40)}, tw.ShapeError, "axis 3 from 6 to 1099511627776"),
        ({"x": X[:, :, :0]}, tw.ShapeError, "axis 2 of shape (1, 2, 0, 6) has nothing"),
        ({"x": X[0, 0]}, tw.ShapeError, "use layout='spatial'"),
        ({"mode": "bilinear"}, tw.ArgumentError, "'cubic', 'lanczos'; got 'bilinear'"),
        ({"convention": "mps"}, tw.ArgumentError, "convention must be one of"),
        ({"mode": "nearest", "antialias": True}, tw.ArgumentError, "does not go with mode"),
        ({"mode": "cubic", "antialias": "area"}, tw.ArgumentError, "does not go with mode"),
        ({"align_corners": True, "coordinates": "asymmetric"}, tw.ArgumentError, "contradicts"),
        ({"axes": (2, -2)}, tw.ArgumentError, "name an axis twice"),
        ({"axes": 4}, tw.ShapeError, "lacks some of the axes 4"),
        ({"scales": np.nan}, tw.ArgumentError, "scales must be positive"),
        ({"scales": 1e-9, "antialias": True}, tw.ShapeError, "taps, over the limit"),
        ({"region": [(0, 1)] * 2}, tw.ArgumentError, "needs coordinates='tf_crop_and_resize'"),
        ({"region": (0, 1), **CROP}, tw.ArgumentError, "a (start, end) pair for each axis"),
        ({"region": [(0, np.inf)] * 2, **CROP}, tw.ArgumentError, "region must be from"),
        ({"cubic_coefficient": np.nan}, tw.ArgumentError, "from -3 to 3, got nan"),
        ({"out": X}, tw.ShapeError, "the result has (1, 2, 5, 5)"),
    ],
)
def test_bad_calls(keywords, error, message):
    with pytest.raises(error, match=re.escape(message)):
        tw.resize(**{"x": X, "size": 5, **keywords})


@pytest.mark.parametrize("x_shape", [(4, 6), (1, 3, 4, 6)])
def test_the_gradient_needs_the_whole_shape_of_x(x_shape):
    with pytest.raises(tw.ShapeError, match=r"may differ only along the resized axes \(2, 3\)"):
        tw.resize_backward(X, x_shape)
