"""Pooling and its gradients under the "onednn" convention, against oneDNN."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tilewright as tw
from benchmarks.peers.onednn_pooling import Pooling
from tests.support.pooling import pick, sampled_result

PROBLEMS = 60


@pytest.mark.parametrize(
    ("algorithm", "kind", "divisor"),
    [
        ("max", "max", None),
        ("average", "average", None),
        ("average with padding", "average", "kernel"),
    ],
)
def test_random_windows(algorithm, kind, divisor, onednn_process, rng):
    for number in range(PROBLEMS):
        size = rng.integers(1, 5, rank := pick(rng, 1, 2, 2, 3))
        stride, padding = rng.integers(1, 4, rank).tolist(), rng.integers(0, size, (2, rank))
        shape = (2, pick(rng, 1, 3, 16), *(size + rng.integers(0, 9, rank)))
        x = rng.integers(-3, 4, shape).astype(np.float32)
        keywords = {"stride": stride, "padding": padding.T.tolist(), "divisor": divisor}
        forward = tw.Pool(x, kind, size.tolist(), convention="onednn", **keywords)
        dy = rng.standard_normal(forward.outputs["y"].shape, np.float32)
        backward = tw.PoolBackward(dy, x, kind, size.tolist(), convention="onednn", **keywords)

        results = sampled_result(number, forward, x), sampled_result(number, backward, dy, x)

        theirs = Pooling(algorithm, x, dy, stride, size.tolist(), [0] * rank, *padding.tolist())
        for actual, wanted in zip(results, onednn_process.call(theirs.results), strict=True):
            assert_allclose(actual, wanted, rtol=1e-5, atol=1e-5, err_msg=str(backward))
