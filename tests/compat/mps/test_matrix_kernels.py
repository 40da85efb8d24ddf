"""Products of matrices, and softmax along their rows."""

import numpy as np
import pytest

import tilewright as tw
from tests.support.mps_formulas import nans, run
from tilewright.compat import mps


@pytest.mark.parametrize(("left", "right"), [(False, False), (True, False), (False, True)])
def test_a_product_of_blocks_of_some_matrices(left, right, device, rng):
    a, b, c = rng.integers(-3, 4, (3, 4, 7, 7)).astype(np.float32)
    kernel, wanted = mps.MPSMatrixMultiplication(device, left, right, 2, 3, 4, 2, -3), c.copy()
    kernel.left_matrix_origin, kernel.right_matrix_origin = (1, 2), (3, 0)
    kernel.result_matrix_origin, kernel.batch_start, kernel.batch_size = (0, 4), 1, 2

    kernel(a, b, out=c)

    first = a[1:3, 1:5, 2:4].swapaxes(1, 2) if left else a[1:3, 1:3, 2:6]
    second = b[1:3, 3:6, :4].swapaxes(1, 2) if right else b[1:3, 3:7, :3]
    wanted[1:3, :2, 4:] = 2 * first @ second - 3 * wanted[1:3, :2, 4:]
    np.testing.assert_array_equal(c, wanted)


def test_matrices_in_buffers_with_gaps_and_a_result_that_is_not_read(device):
    row_bytes = mps.MPSMatrixDescriptor.row_bytes_for_columns(3, "float16")
    descriptor = mps.MPSMatrixDescriptor(2, 2, row_bytes, "float16", matrices=2, matrix_bytes=18)
    a = mps.MPSMatrix(device.make_buffer(np.arange(18, dtype=np.float16)), descriptor)
    c = mps.MPSMatrix(device.make_buffer(nans(18, dtype=np.float16)), descriptor)

    mps.MPSMatrixMultiplication(device, 2, 2, 2)(a, a, out=c)

    assert (a.matrices, a.rows, a.row_bytes) == (2, 2, 6)
    assert c.data.contents().view(np.float16)[[0, 1, 3, 4, 9]].tolist() == [3, 4, 12, 19, 201]


def test_a_product_may_overwrite_a_factor(device, rng):
    a = rng.integers(-3, 4, (20, 20)).astype(np.float32)
    wanted, sizes = a @ a + a, {"result_rows": 20, "result_columns": 20, "interior_columns": 20}

    np.testing.assert_array_equal(
        mps.MPSMatrixMultiplication(device, beta=1, **sizes)(a, a, out=a), wanted
    )


def test_a_matrix_times_a_vector(device, rng):
    a, (x, y) = rng.integers(-3, 4, (3, 2)).astype(np.float32), np.float32([range(4)] * 2)
    kernel = mps.MPSMatrixVectorMultiplication(device, True, 2, 3, 2, 1)
    kernel.secondary_source_matrix_origin = kernel.result_matrix_origin = (1, 0)

    run(device, lambda commands: kernel.encode(commands, a, x, y))

    assert y.tolist() == [0, *(2 * x[1:] @ a + [1, 2]), 3]


def test_wrong_sizes_are_refused(device):
    kernel, a = mps.MPSMatrixMultiplication(device, 2, 2, 3), np.ones((2, 3))
    with pytest.raises(tw.ShapeError, match=r"right_matrix .* must hold \(3, 2\)"):
        kernel(a, a)
    with pytest.raises(tw.ShapeError, match=r"from 0 to 1, but .* have \[2, 2, 1\]"):
        kernel(np.stack([a, a]), a.T)
    with pytest.raises(tw.ShapeError, match="takes one matrix"):
        mps.MPSMatrixBatchNormalization(device)(a[None], a[0], a[0])
    for arguments, keywords in [((2, 2), {}), ((2, 2, 2), {"gamma": 1}), ((1,) * 8, {})]:
        with pytest.raises(tw.ArgumentError, match="or only the sizes"):
            mps.MPSMatrixMultiplication(device, *arguments, **keywords)


@pytest.mark.parametrize("log", ["", "Log"])
def test_softmax_and_its_gradient(log, device, rng):
    x, dy = rng.standard_normal((4, 6), np.float32), rng.standard_normal((3, 4), np.float32)
    kernel = getattr(mps, f"MPSMatrix{log}SoftMax")(device)
    kernel.source_matrix_origin, kernel.source_columns = (1, 1), 4

    y = kernel(x)
    dx = getattr(mps, f"MPSMatrix{log}SoftMaxGradient")(device)(dy, y)

    chances = np.exp(x[1:, 1:5].astype(float))
    chances /= chances.sum(1, keepdims=True)
    np.testing.assert_allclose(y, np.log(chances) if log else chances, atol=1e-6)
    weighted = dy if log else dy * chances
    np.testing.assert_allclose(dx, weighted - chances * weighted.sum(1, keepdims=True), atol=1e-5)
