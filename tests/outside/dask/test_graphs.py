"""What is built before anything runs, and what is refused."""

import numpy as np
import pytest

import tilewright as tw
from tests.outside.dask.chunking import chunked, da, dask, each_result
from tests.support.fast_layer import check_contract
from tests.support.processes import run_script

W = np.ones((1, 1, 3, 3), np.float32)
ONE = np.ones(1, np.float32)


def unreadable(block):
    raise AssertionError("a chunk was computed")


def image(size=40, chunks=10):
    blocks = da.empty((1, 1, size, size), chunks=chunks, dtype="f4")
    return blocks.map_blocks(unreadable, meta=np.empty((0,) * 4, "f4"))


MERGES = {
    "weights": lambda x: tw.conv_backward_weights(x, x, W.shape, padding=1, with_bias=True),
    "moments": tw.moments,
    "sum": lambda x: tw.reduce(x, "sum"),
    "argmax": lambda x: tw.reduce(x, "argmax"),
    "global average": lambda x: tw.pool(x, "average"),
    "global max": lambda x: tw.pool(x, "max", return_indices=True),
    "batch norm": tw.batch_norm,
    "its gradient": lambda x: tw.batch_norm_backward(x, x, mean=ONE, variance=ONE, training=True),
    "dscale": lambda x: tw.layer_norm_backward(x, x, mean=x, variance=x, axis=1),
    "dw": lambda x: tw.conv_transpose_backward(x, x, W, padding=1, post_ops="relu"),
    "dk": lambda x: tw.attention_backward(
        rows := x[0, 0, :, :, None, None],
        rows,
        W[0, 0, :, :1],
        W[0, 0, :, :1],
        y=rows,
        log_sum=rows[..., 0],
    ),
}


@pytest.mark.parametrize("function", MERGES.values(), ids=MERGES)
def test_no_task_gathers_from_all_of_256_chunks(function):
    for result in each_result(function(image(160))):
        assert max(map(len, result.dask.get_all_dependencies().values())) <= 16


def test_one_block_of_the_result_reads_only_its_neighbours():
    read = []

    def record(block, block_id):
        read.append(block_id[2:])
        return block

    x = da.ones((1, 1, 40, 40), chunks=10, dtype="f4").map_blocks(
        record, meta=np.empty((0,) * 4, "f4")
    )

    tw.conv(x, W, padding=1, padding_mode="wrap")[..., :10, 10:20].compute()

    assert sorted(read) == [(row, column) for row in (0, 1, 3) for column in (0, 1, 2)]


def test_chunks_follow_the_input():
    x = image(chunks=(1, 1, (7, 30, 3), (20, 20)))

    assert tw.conv(x, W, padding="same").chunks == x.chunks
    assert tw.conv_backward_data(x, W, x.shape, padding="same").chunks == x.chunks
    assert tw.pool(x, "max", 2).chunks[2:] == ((4, 15, 1), (10, 10))


def test_equal_calls_share_their_tasks_and_others_do_not():
    x = image()
    others = [
        tw.conv(x, W),
        tw.conv(x, 2 * W),
        tw.conv(x, W, post_ops=tw.post.relu(0.1)),
        tw.conv(x, W, post_ops=tw.post.relu(0.2)),
        tw.conv(x.rechunk(20), W),
    ]

    assert tw.conv(x, W.copy()).name == others[0].name
    assert len({result.name for result in others}) == len(others)


def test_numpy_arrays_are_taken_as_they_are_at_the_call():
    w = W.copy()
    y = tw.conv(da.ones((1, 1, 4, 4), chunks=2, dtype="f4"), w)
    w[...] = 0

    assert (y.compute() == 9).all()


def test_a_large_mean_does_not_spoil_the_variance(rng):
    x = (1e4 + rng.standard_normal((40, 3))).astype("f4")

    variance = tw.batch_norm(da.from_array(x, 3)).variance.compute()

    np.testing.assert_allclose(variance, x.var(0, dtype="f8"), 2e-7)


@pytest.mark.parametrize("dtype", [">f4", ">i2", "u8", "?"])
def test_types_that_the_kernels_take_as_copies(dtype, rng):
    x = rng.integers(0, 3, (5, 8)).astype(dtype)

    for kind in ("sum", "max"):
        actual = tw.reduce(chunked(rng, x), kind, 1).compute()
        np.testing.assert_array_equal(actual, tw.reduce(x, kind, 1), strict=True)


def test_threads_may_share_the_work(rng):
    x = rng.integers(-3, 4, (1, 1, 60, 60)).astype("f4")

    (y,) = dask.compute(tw.conv(da.from_array(x, 20), W, algorithm="direct"), scheduler="threads")

    np.testing.assert_array_equal(y, tw.conv(x, W, algorithm="direct"))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: tw.conv(x, np.ones((1, 2, 3, 3))), tw.ShapeError, "x has 1 channels"),
        (lambda x: tw.conv(x, W, dilation=50), tw.ShapeError, "larger than"),
        (
            lambda x: tw.conv(x, W[..., :1, :1], algorithm="winograd"),
            tw.UnsupportedError,
            "winograd",
        ),
        (lambda x: tw.elementwise(x, out=np.empty(x.shape, "f4")), tw.ArgumentError, "store"),
        (lambda x: tw.elementwise(np.ones(x.shape, "f4"), out=x), tw.ArgumentError, "no memory"),
        (lambda x: tw.elementwise(x, engine="cuda"), tw.UnsupportedError, "engine 'cpu'"),
        (lambda x: tw.moments(x[x > 0]), tw.ShapeError, "compute_chunk_sizes"),
        (lambda x: tw.moments(x.astype(complex)), tw.DTypeError, "real numbers"),
        (lambda x: tw.moments(da.ma.masked_less(x, 0)), tw.DTypeError, "MaskedArray"),
    ],
)
def test_mistakes_are_refused_before_anything_runs(call, error, message):
    with pytest.raises(error, match=message):
        call(image())


@pytest.mark.parametrize("function", [tw.moments, lambda x: tw.pad(x, 1), lambda x: tw.conv(x, W)])
def test_a_mask_that_only_the_chunks_show_is_refused(function):
    x = da.ones((1, 1, 4, 4), chunks=2, dtype="f4")
    masked = x.map_blocks(np.ma.masked_equal, 1, meta=x._meta)

    with pytest.raises(tw.DTypeError, match="x has masked elements"):
        dask.compute(function(masked))


FAR = 2.0**24 + np.arange(1, 9, 2).reshape(1, 1, 4)
WIDE_OPERANDS = {
    "elementwise": lambda x: tw.elementwise(x, tw.post.add(-FAR)),
    "statistics": lambda x: tw.batch_norm(x, mean=FAR[0, 0, :1], variance=ONE),
    "number": lambda x: tw.batch_norm(x, post_ops=[tw.post.linear(1e50), tw.post.linear(1e-50)]),
    "pooled number": lambda x: tw.pool(x, "average", post_ops=tw.post.linear(1e-42)),
    "pool_backward": lambda dy: tw.pool_backward(dy, FAR, "max", 3, stride=1, padding=1),
    "batch_norm_backward": lambda dy: tw.batch_norm_backward(
        dy - 2**24, FAR + 2**30, mean=[FAR.mean() + 2**30], variance=[1.0], training=True
    ),
}


@pytest.mark.parametrize("function", WIDE_OPERANDS.values(), ids=WIDE_OPERANDS)
def test_wide_operands_are_no_more_rounded_than_in_memory(function):
    x = FAR.astype("f4")
    lazy = function(da.from_array(x, 3))
    for actual, wanted in zip(each_result(lazy), each_result(function(x)), strict=True):
        assert actual.dtype == wanted.dtype
        np.testing.assert_allclose(actual.compute(), wanted, 1e-6, strict=True)


def test_weights_outside_the_range_of_the_arithmetic_are_refused():
    with pytest.raises(tw.ArgumentError, match="conv: w has a largest magnitude of"):
        tw.conv(image(), W.astype(float) * 1e50)


def test_dask_is_not_imported_for_numpy_arrays():
    run_script("""
        import sys
        import tilewright as tw
        tw.reduce([1.0, 2.0], "sum")
        assert "dask" not in sys.modules
    """)


@pytest.mark.filterwarnings("error")
def test_opposite_infinities_give_nan_without_a_warning():
    x = da.from_array(np.array([np.inf, -np.inf, 1]), 1)

    assert np.isnan(tw.reduce(x, "sum").compute())
    assert np.isnan(tw.moments(x).variance.compute())
    assert np.isnan(tw.pad_backward(x, 1, mode="edge").compute())


def test_chunks_keep_the_accuracy_contract_of_convolution(rng):
    def convolve(x, w, dy):
        x, dy = (da.from_array(array, (-1, -1, 16, -1)) for array in (x, dy))
        return dask.compute(
            tw.conv(x, w, padding=1),
            tw.conv_backward_data(dy, w, x.shape, padding=1),
            tw.conv_backward_weights(dy, x, w.shape, padding=1),
        )

    check_contract(rng, convolve)


def test_a_chunk_may_be_too_narrow_for_the_pairs_that_are_asked_for(rng):
    a = rng.standard_normal((70, 70), np.float32)
    lazy = da.from_array(a, 64)

    y = tw.matmul(lazy, lazy, algorithm="paired")
    gradients = tw.matmul_backward(lazy, lazy, lazy, algorithm="paired")

    np.testing.assert_allclose(dask.compute(y, *gradients), [a @ a, a @ a.T, a.T @ a], atol=1e-4)


def test_a_convolution_of_many_axes_is_cut_along_each(rng):
    x = rng.integers(-3, 4, (2, 5, 3, 4, 6, 2)).astype(np.float32)
    w = rng.integers(-3, 4, (1, 3, 1, 2, 3, 1)).astype(np.float32)
    lazy = da.from_array(x, chunks=(1, 3, 2, 4, 6, 2))
    window = {"layout": "spatial", "padding": "same", "padding_mode": "wrap"}
    for call in (
        lambda data: tw.conv(data, w, **window),
        lambda data: tw.conv_backward_data(data, w, x.shape, **window),
        lambda data: tw.conv_backward_weights(data, data, w.shape, **window),
        lambda data: tw.conv_transpose(data, w, layout="spatial"),
    ):
        np.testing.assert_array_equal(call(lazy).compute(), call(x))
