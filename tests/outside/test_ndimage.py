"""`tw.conv` beside SciPy's filters, with the names of the modes that the manual gives."""

import numpy as np
import pytest

import tilewright as tw
from tests.support.checks import relative_error
from tests.support.manual import table_in
from tests.support.outside import require_module
from tilewright.operations.windows import PADDING_MODES

ndimage, signal = require_module("scipy.ndimage"), require_module("scipy.signal")
NAMES = {
    ours.strip('`"'): row["`scipy.ndimage`"].strip('`"')
    for ours, row in table_in("docs/usage.md", "`padding_mode`").items()
}
SHAPES = [
    ((300,), (9,)),
    ((56, 70), (5, 5)),
    ((56, 70), (4, 10)),
    ((56, 70), (25, 25)),
    ((5, 4), (5, 11)),  # the window reaches past the far end
    ((9, 14, 20), (3, 5, 3)),
]


@pytest.mark.parametrize("algorithm", ["auto", "fft"])
@pytest.mark.parametrize("mode", PADDING_MODES)
@pytest.mark.parametrize(("size", "taps"), SHAPES)
def test_correlation_and_convolution_agree_with_ndimage(size, taps, mode, algorithm, rng):
    x, w = rng.standard_normal(size), rng.standard_normal(taps)
    options = {"layout": "spatial", "padding_mode": mode, "algorithm": algorithm}

    correlated = tw.conv(x, w, padding=[(n // 2, (n - 1) // 2) for n in taps], **options)
    convolved = tw.conv(x, np.flip(w), padding="same", **options)

    assert relative_error(correlated, ndimage.correlate(x, w, mode=NAMES[mode])) < 1e-14
    assert relative_error(convolved, ndimage.convolve(x, w, mode=NAMES[mode])) < 1e-14


@pytest.mark.parametrize("taps", [5, 41])
def test_a_photograph_of_bytes_agrees_with_ndimage(taps, rng):
    image, w = require_module("skimage.data").camera(), rng.random((taps, taps), np.float32)

    result = tw.conv(image, w, layout="spatial", padding="same", padding_mode="symmetric")

    assert relative_error(result, ndimage.correlate(image, w, np.float64)) < 1e-6


def test_the_sizes_of_scipy_signal(rng):
    x, w = rng.standard_normal((56, 70)), rng.standard_normal((4, 10))
    paddings = {"valid": "valid", "same": [(2, 1), (5, 4)], "full": (3, 9)}

    for name, padding in paddings.items():
        result = tw.conv(x, np.flip(w), layout="spatial", padding=padding)
        assert relative_error(result, signal.fftconvolve(x, w, name)) < 1e-14
