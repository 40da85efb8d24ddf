"""A layer that `algorithm="auto"` gives to Winograd's method, for each interface to run."""

import numpy as np

import tilewright as tw
from tests.support.contract import Contract

X = Y = (1, 64, 32, 32)  # with a padding of 1
W = (64, 64, 3, 3)


def check_contract(rng, convolve):
    """`convolve(x, w, dy)` gives y, and then perhaps dx and dw."""
    x, w, dy = (rng.standard_normal(shape, "f4") for shape in (X, W, Y))
    whole = [np.rint(5 * array) for array in (x, w, dy)]
    x[..., :9], x[..., 21, 21] = 0, -3.4e30
    dy[..., :9, :], dy[..., 20:23, 20:23] = 0, 0
    assert tw.plan(tw.Conv(x, w, padding=1)).algorithm == "winograd"

    for arrays in ([x, w, dy], whole):
        for result, (operation, inputs) in zip(convolve(*arrays), _passes(*arrays), strict=False):
            Contract(operation, inputs).check(result, operation)


def _passes(x, w, dy):
    yield tw.Conv(x, w, padding=1), (x, w)
    yield tw.ConvBackwardData(dy, w, X, padding=1), (dy, w)
    yield tw.ConvBackwardWeights(dy, x, W, padding=1), (dy, x)
