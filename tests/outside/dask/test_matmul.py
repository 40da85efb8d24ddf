"""Matrix products of Dask arrays give what NumPy arrays give, however they are cut."""

import numpy as np
import pytest

import tilewright as tw
from tests.outside.dask.chunking import chunked
from tests.support.outside import require_module

da = require_module("dask.array")

SHAPES = [
    ((9, 8), (8, 7)),
    ((8,), (3, 8, 7)),
    ((4, 1, 5, 8), (3, 8, 7)),
    ((3, 5, 8), (8,)),
    ((8,), (8,)),
    ((1, 1), (1, 7)),
]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("shapes", SHAPES)
def test_products_and_gradients(shapes, dtype, rng):
    a, b = (rng.integers(-3, 4, shape).astype(dtype) for shape in shapes)
    dy = rng.integers(-3, 4, np.shape(a @ b)).astype(dtype)
    y = tw.matmul(chunked(rng, a), chunked(rng, b), dy, post_ops="relu")
    gradients = tw.matmul_backward(chunked(rng, dy), chunked(rng, a), b)

    expected = tw.matmul(a, b, dy, post_ops="relu"), *tw.matmul_backward(dy, a, b)
    for lazy, wanted in zip((y, *gradients), expected, strict=True):
        assert lazy.shape == wanted.shape
        np.testing.assert_array_equal(lazy.compute(), wanted, strict=True)


def test_a_scale_for_each_column(rng):
    a, b = rng.integers(0, 256, (9, 8), np.uint8), rng.integers(-99, 99, (8, 7), np.int8)
    scales, bias = rng.uniform(0.01, 0.02, 7), rng.integers(-999, 999, 7, np.int32)

    def product(a, b):
        factors = tw.Quantized(a, 0.1, 120), tw.Quantized(b, scales, 0, axis=1)
        return tw.matmul(*factors, bias, quantize=(0.5, 0, "int8")).q

    np.testing.assert_array_equal(product(chunked(rng, a), da.from_array(b, 3)), product(a, b))
