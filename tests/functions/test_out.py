"""The rules of `out=`, which are the same for a function and for a primitive."""

from functools import partial
from itertools import product

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import tilewright as tw
from tests.functions.test_inputs import CALLS, FORMS, W, X, each, expected, read_only

SHAPE = (2, 2, 3, 4)


@pytest.fixture(params=["function", "primitive"])
def convolve(request):
    return tw.conv if request.param == "function" else tw.plan(tw.Conv(X, W)).compile()


@pytest.mark.parametrize("form", [name for name in FORMS if name not in ("read-only", "unaligned")])
def test_any_writable_array_is_filled_and_returned(form, convolve):
    out = FORMS[form](np.full(SHAPE, np.nan, np.float32))

    assert convolve(X, W, out=out) is out
    filled = np.from_dlpack(out) if form == "DLPack" else out
    np.testing.assert_array_equal(filled, expected(X, W))


def test_nothing_around_a_view_is_written(convolve):
    canvas = np.full((4, 4, 5, 10), -1, np.float32)
    inside = np.s_[1:3, 1:3, 1:4, 1:9:2]

    convolve(X, W, out=canvas[inside])

    np.testing.assert_array_equal(canvas[inside], expected(X, W))
    canvas[inside] = -1
    assert (canvas == -1).all()


@pytest.mark.parametrize("start", [0, 1, 50])
def test_out_may_overlap_an_input(start, convolve):
    x = X.copy()
    out = x.ravel()[start : start + np.prod(SHAPE)].reshape(SHAPE)

    np.testing.assert_array_equal(convolve(x, W, out=out), expected(X, W))


def test_adding_out_accumulates():
    total = np.ones(SHAPE, np.float32)
    for _ in range(2):
        tw.conv(X, W, post_ops=tw.post.add(total), out=total)

    np.testing.assert_array_equal(total, 1 + 2 * expected(X, W))


def test_the_added_array_may_be_a_shifted_view_of_out():
    memory = np.arange(1 + np.prod(SHAPE), dtype=np.float32)
    added, out = memory[:-1].reshape(SHAPE), memory[1:].reshape(SHAPE)
    wanted = added + expected(X, W)

    np.testing.assert_array_equal(tw.conv(X, W, post_ops=tw.post.add(added), out=out), wanted)


@pytest.mark.parametrize(
    ("spoil", "error", "message"),
    [
        (read_only, tw.ArgumentError, "out is read-only"),
        (partial(as_strided, strides=(48, 0, 16, 4)), tw.ArgumentError, "out overlaps itself"),
        (partial(as_strided, strides=(96, 48, 8, 4)), tw.ArgumentError, "out overlaps itself"),
        (lambda a: a[:1], tw.ShapeError, r"out has shape \(1, 2, 3, 4\).*has \(2, 2, 3, 4\)"),
        (lambda a: a.view(bool)[..., ::4], tw.DTypeError, "out has type bool.*has float32"),
        (np.ndarray.tolist, tw.DTypeError, "out must be an array to write in, got a list"),
        (lambda a: (a, a), tw.ArgumentError, "out needs an array for each of 1 results, got 2"),
    ],
)
def test_a_bad_out_is_refused_and_left_as_it_was(spoil, error, message, convolve):
    memory = np.zeros(SHAPE, np.float32)
    convolve(X, W, out=memory.copy())

    with pytest.raises(error, match=f"conv: {message}"):
        convolve(X, W, out=spoil(memory))
    assert not memory.any()


def test_several_results_take_a_tuple_with_gaps():
    gradients = partial(tw.conv_backward_weights, np.ones(SHAPE, np.float32), X, W.shape)
    dbias = np.zeros(2, np.float32)

    result = gradients(with_bias=True, out=(None, dbias))

    assert result.dbias is dbias
    assert dbias.tolist() == [24, 24]
    np.testing.assert_array_equal(result.dw, gradients())


def test_results_may_not_overlap_each_other():
    dw = np.zeros(W.shape, np.float32)
    with pytest.raises(tw.ArgumentError, match="arrays of out overlap each other"):
        tw.conv_backward_weights(
            np.ones(SHAPE, np.float32), X, W.shape, with_bias=True, out=(dw, dw.ravel()[:2])
        )
    assert not dw.any()


@pytest.mark.parametrize("name", CALLS)
def test_each_result_of_any_function_may_go_to_a_view(name):
    function, arrays = CALLS[name]
    wanted = each(function(*arrays))
    canvases = [np.full((*result.shape, 2), np.nan, np.float32) for result in wanted]
    out = tuple(np.flip(canvas[..., 0]) for canvas in canvases)

    for result, target, canvas, right in zip(
        each(function(*arrays, out=out)), out, canvases, wanted, strict=True
    ):
        assert result is target
        np.testing.assert_allclose(result, right, 1e-5, 1e-5)
        assert np.isnan(canvas[..., 1]).all()


@pytest.mark.parametrize("name", CALLS)
def test_any_result_may_overwrite_any_input_of_its_shape(name):
    function, arrays = CALLS[name]
    wanted = each(function(*arrays))
    places = product(enumerate(wanted), enumerate(arrays))
    pairs = [(i, j) for (i, result), (j, array) in places if result.shape == array.shape]
    assert pairs
    for i, j in pairs:
        copies = [array.copy() for array in arrays]
        out = tuple(copies[j] if position == i else None for position in range(len(wanted)))
        for result, right in zip(each(function(*copies, out=out)), wanted, strict=True):
            np.testing.assert_allclose(result, right, 1e-5, 1e-5, err_msg=f"{i} over {j}")
