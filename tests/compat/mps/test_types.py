"""Narrow images and matrices give what the same numbers give in float64, rounded once."""

import tracemalloc

import numpy as np
import pytest

from tests.support.types import dtype_named
from tilewright.compat import mps

# The most that storing a number from 0 to 1 may change it by.
STEPS = {"float32": 1e-6, "float16": 2**-11, "bfloat16": 2**-8, "uint8": 2**-9, "uint16": 2**-16}
PAIRS = [
    *((name, name) for name in STEPS if name != "float32"),
    ("uint8", "float32"),
    ("float16", "float32"),
    ("float32", "uint8"),
]


def stored(numbers, name):
    dtype = dtype_named(name)
    return (numbers * np.iinfo(dtype).max if dtype.kind == "u" else numbers).astype(dtype)


def numbers_in(pixels):
    return pixels.astype(float) / (np.iinfo(pixels.dtype).max if pixels.dtype.kind == "u" else 1)


def assert_stores(result, wanted):
    step = STEPS[result.dtype.name]
    np.testing.assert_allclose(numbers_in(result), wanted, rtol=0, atol=1.01 * step)


@pytest.mark.parametrize(("source", "result"), PAIRS)
def test_images(source, result, device, rng):
    x, dy = stored(rng.random((4, 6, 3)), source), stored(rng.random((2, 3, 3)), source)
    windows = numbers_in(x).reshape(2, 2, 3, 2, 3)
    pool = mps.MPSCNNPoolingMax(device, 2, 2, 2, 2)
    gradient = mps.MPSCNNPoolingL2NormGradient(device, 2, 2, 2, 2)
    pool.offset = gradient.offset = (1, 1)

    def destination(*shape):
        return np.zeros(shape, dtype_named(result))

    assert_stores(pool(x, out=destination(2, 3, 3)), windows.max((1, 3)))
    norms = np.sqrt(np.square(windows).sum((1, 3), keepdims=True))
    wanted = windows / norms * numbers_in(dy)[:, None, :, None]
    assert_stores(gradient(dy, x, out=destination(4, 6, 3)), wanted.reshape(x.shape))
    mean = mps.MPSNNReduceRowMean(device)(x, out=destination(4, 1, 3))
    assert_stores(mean, numbers_in(x).mean(1, keepdims=True))


@pytest.mark.parametrize("name", ["float16", "bfloat16"])
def test_statistics_of_a_matrix_of_halves_are_not_rounded_to_halves(name, device):
    x, (mean, variance) = stored(np.array([[-512.0], [256.0]]), name), np.zeros((2, 1), np.float32)
    kernel = mps.MPSMatrixBatchNormalization(device)
    kernel.compute_statistics = True

    y = kernel(x, mean, variance)

    assert (y.dtype, y.astype(float).ravel().tolist()) == (x.dtype, [-1, 1])
    assert (mean[0], variance[0]) == (-128, 384**2)


def test_an_image_of_bytes_is_not_copied_to_floats(device):
    image, kernel = np.full((1024, 1024, 4), 51, np.uint8), mps.MPSImageReduceColumnMean(device)
    kernel(image)

    tracemalloc.start()
    means = kernel(image)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert peak < image.nbytes
    np.testing.assert_allclose(means, 0.2, rtol=1e-6)
