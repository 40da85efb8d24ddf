"""What `compat.ndimage` promises beyond SciPy's results, which tests/outside compares with."""

from unittest import mock

import numpy as np
import pytest

import tilewright as tw
from tilewright.compat import ndimage
from tilewright.compat.ndimage import running


def test_modes_and_origins():
    def shifted(function, mode, origin):
        return function([1, 2, 3, 4], [1, 0, 0, 0], mode=mode, cval=9, origin=origin).tolist()

    assert shifted(ndimage.correlate, "reflect", 0) == [2, 1, 1, 2]
    assert shifted(ndimage.correlate, "mirror", 1) == [4, 3, 2, 1]
    assert shifted(ndimage.correlate, "constant", -1) == [9, 1, 2, 3]
    assert shifted(ndimage.convolve, "nearest", 0) == [3, 4, 4, 4]
    assert shifted(ndimage.convolve1d, "wrap", -1) == [2, 3, 4, 1]


def test_integers_round_and_saturate():
    x = np.array([1, 3, 5, 7, 200], np.uint8)

    assert ndimage.correlate1d(x, [0.5]).tolist() == [0, 2, 2, 4, 100]
    assert ndimage.correlate1d(x, [1.9]).tolist() == [2, 6, 10, 13, 255]
    assert ndimage.sobel(x[::-1]).tolist() == [0] * 5
    assert ndimage.sobel(x[::-1], output=np.int8).tolist() == [-128, -128, -4, -4, -2]
    assert ndimage.maximum_filter(x, 3, mode="constant", cval=300).tolist() == [255, 5, 7, 200, 255]
    assert ndimage.uniform_filter([True, False, True, True, False], 3).tolist() == [1, 1, 1, 1, 0]


def test_nothing_is_rounded_between_passes():
    x = np.array([[1, 0, 0], [1, 0, 0], [1, 1, 1]], np.uint8)  # rounded means would give 1/3

    for image in (x, x.T):
        assert ndimage.uniform_filter(image, 3, mode=("wrap", "nearest"))[1, 1] == 1


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
def test_extremes_of_64_bits_are_exact(dtype):
    top = np.iinfo(dtype).max
    x = top - np.array([5, 1, 4, 3, 6], dtype)

    assert (top - ndimage.maximum_filter(x, 3)).tolist() == [1, 1, 1, 3, 3]
    least = ndimage.minimum_filter1d(x, 3, mode="constant", cval=top - 7, output=np.uint64)
    assert (top - least).tolist() == [7, 5, 4, 6, 7]


def test_wide_results_and_weights_get_wide_arithmetic():
    x = np.array([65535, 65533], np.uint16)

    assert ndimage.correlate1d(x, [1001], output=np.int32).tolist() == [65600535, 65598533]
    assert ndimage.correlate1d(x, [1001], output=float).tolist() == [65600535, 65598533]
    assert ndimage.sobel(x, output=float, mode="constant", cval=0.1)[0] == 65533 - 0.1
    assert ndimage.correlate1d(x, [0.1], output=float).tolist() == [65535 * 0.1, 65533 * 0.1]
    assert ndimage.correlate1d(np.float32([2.0**-100]), [2.0**200]).tolist() == [2.0**100]


def test_nan_reaches_every_window_that_covers_it():
    x = np.array([1, 2, np.nan, 4, 5, 6])
    results = [ndimage.correlate(x, [1, 0, 1]), ndimage.uniform_filter(x, 3)]
    results += ndimage.minimum_filter(x, 3), ndimage.maximum_filter(x, 3)

    for result in results:
        assert np.isnan(result).tolist() == [False, True, True, True, False, False]


def test_weights_that_change_in_place_are_read_again():
    x, weights = np.ones(3), np.ones(2)
    ndimage.correlate(x, weights)
    weights[0] = 5

    assert ndimage.correlate(x, weights).tolist() == [6, 6, 6]


COMMON = {
    "gaussian": lambda x: ndimage.gaussian_filter(x, 1.5),
    "uniform": lambda x: ndimage.uniform_filter(x, 4, mode="constant"),
    "minimum": lambda x: ndimage.minimum_filter(x, 5),
    "sobel": lambda x: ndimage.sobel(x, mode="mirror"),
    "convolve": lambda x: ndimage.convolve(x, np.eye(3) / 3, axes=(0, 1)),
}


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
@pytest.mark.parametrize("function", COMMON.values(), ids=COMMON)
def test_a_common_filter_is_one_call_from_the_input_to_the_result(function, dtype):
    x, spy = np.zeros((20, 30, 40), dtype), mock.Mock()
    spy.conv.side_effect = spy.pool.side_effect = lambda *_, out, **__: out

    with mock.patch.multiple(running, conv=spy.conv, pool=spy.pool):
        result = function(x)

    (call,) = spy.mock_calls
    assert call.args[0] is x
    assert call.kwargs["out"] is result


def test_a_constant_that_fits_pads_in_the_images_type():
    x = np.zeros((500, 500), np.uint8)
    keywords = {"mode": "constant", "cval": 7, "output": np.empty_like(x)}

    with mock.patch.object(running, "conv", wraps=tw.conv) as conv:
        ndimage.gaussian_filter(x, 1, **keywords)

    assert [(c.args[0].shape, c.args[0].dtype) for c in conv.mock_calls] == [((508, 508), np.uint8)]


X = np.ones((3, 3))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ndimage.minimum_filter(X, footprint=np.eye(3)), "arbitrary footprint"),
        (lambda: ndimage.convolve(X, X * 1j), "weights of type complex128"),
        (lambda: ndimage.correlate(X[None, None], np.ones((2,) * 4)), r"shape \(2, 2, 2, 2\)"),
        (lambda: ndimage.median_filter, "does not serve 'median_filter'"),
    ],
)
def test_what_is_not_served_names_itself(call, message):
    with pytest.raises(tw.UnsupportedError, match=message):
        call()


def test_a_name_that_is_not_served_is_a_missing_attribute():
    assert not hasattr(ndimage, "label")
    with pytest.raises(ImportError, match="'label'"):
        from tilewright.compat.ndimage import label  # noqa: F401


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"mode": ("wrap", "edge")}, "mode must be one of .* got 'edge'"),
        ({"sigma": "wide"}, "sigma must be a real number, got 'wide'"),
        ({"sigma": np.inf}, "sigma must be finite"),
        ({"sigma": [[1, 2], [3, 4]]}, r"sigma must be a real number, got \(1, 2\)"),
        ({"cval": None}, "cval must be a number, got None"),
        ({"radius": (1, 1.5)}, "radius must be an integer, got 1.5"),
    ],
)
def test_a_bad_argument_is_shown_and_nothing_is_written(keywords, message):
    output = np.zeros_like(X)

    with pytest.raises(tw.Error, match=f"gaussian_laplace: {message}"):
        ndimage.gaussian_laplace(X, **{"sigma": 1} | keywords, output=output)

    assert not output.any()


def test_a_size_beside_a_footprint_warns_at_the_call():
    with pytest.warns(UserWarning, match="size is ignored") as caught:
        result = ndimage.maximum_filter([1, 0, 0, 0], 5, footprint=[1, 1, 1])

    assert result.tolist() == [1, 1, 0, 0]
    assert caught[0].filename == __file__
