"""`tw.matmul` and `tw.matmul_backward`, as they are called."""

import pickle

import numpy as np
import pytest

import tilewright as tw


def whole(rng, *shape):
    return rng.integers(-3, 4, shape).astype(np.float32)


def test_a_linear_layer(rng):
    x, w, bias = whole(rng, 2, 5, 9), whole(rng, 7, 9), whole(rng, 7)
    y = tw.matmul(x, w.T, bias, post_ops="relu")

    np.testing.assert_array_equal(y, np.maximum(x @ w.T + bias, 0))
    assert y.dtype == np.float32 and y.flags.c_contiguous


def test_gradients_lie_as_their_factors_do_and_may_be_asked_for_alone(rng):
    dy, x, w = whole(rng, 2, 5, 7), whole(rng, 2, 5, 9), whole(rng, 7, 9)
    da, db = tw.matmul_backward(dy, x, w.T)

    np.testing.assert_array_equal(da, dy @ w)
    np.testing.assert_array_equal(db.T, np.einsum("nmo,nmi->oi", dy, x))
    assert db.T.flags.c_contiguous
    alone = tw.matmul_backward(dy, x, w.T, results="db", out=(out := np.empty((9, 7), "f")))
    assert alone.da is None and alone.db is out
    np.testing.assert_array_equal(out, db)


def test_out_may_be_a_factor(rng):
    a, b = whole(rng, 20, 20), whole(rng, 20, 20)
    expected = a @ b
    np.testing.assert_array_equal(tw.matmul(a, b, out=a), expected)


@pytest.mark.parametrize(("a", "b"), [((0, 3), (3, 2)), ((2, 0), (0, 3)), ((0, 2, 3), (3, 2))])
def test_empty_factors(a, b):
    a, b = np.ones(a, np.float32), np.ones(b, np.float32)
    np.testing.assert_array_equal(y := tw.matmul(a, b, np.float32(2)), a @ b + 2, strict=True)
    for gradient, factor in zip(tw.matmul_backward(y, a, b), (a, b), strict=True):
        np.testing.assert_array_equal(gradient, 0 * factor, strict=True)


def test_lists_and_vectors():
    assert tw.matmul([1, 2, 3], [4, 5, 6]).tolist() == 32
    assert [g.tolist() for g in tw.matmul_backward(2.0, [1, 2], [4, 5])] == [[8, 10], [2, 4]]


def test_operations_are_saved_and_pickled():
    a, b = tw.TensorSpec((2, 5, 9)), tw.Quantized(tw.TensorSpec((9, 7), "int8", "F"), 0.5)
    forward = tw.Matmul(a, b, tw.TensorSpec((7,)), post_ops="gelu")
    for operation in forward, tw.MatmulBackward(forward.outputs["y"], a, b, results="da"):
        assert tw.loads(tw.dumps(operation)) == operation == pickle.loads(pickle.dumps(operation))


A, B = np.ones((2, 3), np.float32), np.ones((3, 4), np.float32)
Q = tw.Quantized(np.ones((3, 3), np.int8), 1.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tw.matmul(A, B.T), r"a has 3 columns .* b has 4 rows .* pass b\.T"),
        (lambda: tw.matmul(A, 2.0), "at least one axis"),
        (lambda: tw.matmul([A] * 2, [B] * 3), r"\(2,\), and of b, \(3,\), do not broadcast"),
        (lambda: tw.matmul(A, B, np.ones(3)), r"bias has shape \(3,\)"),
        (lambda: tw.matmul(Q, Q, np.ones((3, 1), np.int32)), r"needs shape \(3,\)"),
        (lambda: tw.matmul(A, B, algorithm="fft"), "algorithm"),
        (lambda: tw.matmul_backward(A, A, B), r"dy has shape \(2, 3\), .* has \(2, 4\)"),
        (lambda: tw.matmul_backward(A @ B, A, B, results=("db", "da")), "results must be"),
        (lambda: tw.matmul_backward(A @ B, A, B, results=()), "results must be"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(tw.Error, match=message):
        call()
