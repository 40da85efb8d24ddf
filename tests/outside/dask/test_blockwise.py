"""Softmax, the norms, attention and resize: where they are cut, and what is summed."""

import numpy as np
import pytest

import tilewright as tw
from tests.outside.dask.chunking import chunked, computed, da, dask, each_result


def normal(rng, *shape):
    return rng.standard_normal(shape, np.float32)


def assert_same(lazy, wanted):
    assert [r is None for r in lazy] == [r is None for r in wanted]
    for actual, right in zip(computed(lazy), each_result(wanted), strict=True):
        np.testing.assert_allclose(actual, right, 2e-5, 2e-5, strict=True)


def test_axes_are_joined_only_where_the_work_needs_them_whole():
    x = da.zeros((4, 12, 10, 8), chunks=((1, 3), (5, 4, 3), 5, 4), dtype="f4")
    batch, channels, rows, columns = x.chunks

    assert tw.softmax(x, 1).chunks == (batch, (12,), rows, columns)
    assert tw.softmax_backward(x, x).chunks == (batch, channels, rows, (8,))
    assert tw.layer_norm(x, axis=(2, 3)).y.chunks == (batch, channels, (10,), (8,))
    assert tw.layer_norm(x, axis=1).mean.chunks == (batch, rows, columns)
    assert tw.group_norm(x, 3).y.chunks == (batch, (4, 4, 4), (10,), (8,))
    assert tw.group_norm(x, 2).mean.chunks == (batch, (1, 1))
    assert tw.attention(x, x, x, causal=True).y.chunks == (batch, channels, rows, (8,))
    assert tw.attention(x, x[:, :1], x[:, :1]).log_sum.chunks == (batch, channels, rows)
    assert tw.attention(x, x[:, :3], x[:, :3]).log_sum.chunks == (batch, (4, 4, 4), rows)
    assert tw.resize(x, 3).chunks == (batch, channels, (3,), (3,))
    assert tw.resize_backward(x, (4, 12, 10, 3), axes=3).chunks == (batch, channels, rows, (3,))
    w = np.ones((12, 12, 1, 1))
    assert tw.conv_transpose_backward(x, x, w).dx.chunks == (batch, (12,), rows, columns)


def test_any_one_array_may_bring_the_chunks():
    x, lazy = np.zeros((6, 4, 4), np.float32), da.zeros((6, 1, 4), chunks=2, dtype="f4")

    assert tw.attention(x, x, x, mask=lazy).y.chunks == ((2, 2, 2), (4,), (4,))
    assert tw.layer_norm(x, post_ops=tw.post.add(lazy)).y.chunks == ((2, 2, 2), (4,), (4,))


def test_one_block_of_a_result_reads_only_its_own_rows():
    read = []

    def record(block, block_id):
        read.append(block_id)
        return block

    x = da.ones((40, 20), chunks=10, dtype="f4").map_blocks(record, meta=np.empty((0, 0), "f4"))
    tw.layer_norm(tw.softmax(x)).y[10:20].compute()

    assert sorted(read) == [(1, 0), (1, 1)]


@pytest.mark.parametrize("results", [("dx", "dscale", "dshift"), "dscale", ("dx", "dshift")])
@pytest.mark.parametrize(
    ("forward", "backward", "options"),
    [
        (tw.layer_norm, tw.layer_norm_backward, {"axis": 1}),
        (tw.layer_norm, tw.layer_norm_backward, {"axis": 1, "center": False}),
        (tw.group_norm, tw.group_norm_backward, {"groups": 3}),
    ],
    ids=["layer", "rms", "group"],
)
def test_a_norms_gradients_follow_from_its_lazy_statistics(
    forward, backward, options, results, rng
):
    def step(x, dy, scale, gate):
        shared = options | {"scale": scale, "post_ops": [tw.post.multiply(gate), "tanh"]}
        y, mean, variance = forward(x, **shared)
        return y, *backward(dy, x, mean=mean, variance=variance, results=results, **shared)

    x, dy, scale, gate = (normal(rng, *shape) for shape in [(4, 6, 5), (4, 6, 5), (6,), (6, 1)])
    lazy = step(da.from_array(x, (2, 2, 3)), dy, chunked(rng, scale), chunked(rng, gate))
    assert_same(lazy, step(x, dy, scale, gate))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mask", [None, "bool", "float32"])
@pytest.mark.parametrize("shared", [(2, 4), (2, 2), (1, 1), ()], ids=str)
def test_attention_sums_the_gradients_of_what_its_blocks_share(shared, mask, causal, rng):
    def step(q, k, v, dy):
        y, log_sum = tw.attention(q, k, v, **options)
        return y, log_sum, *tw.attention_backward(dy, q, k, v, y=y, log_sum=log_sum, **options)

    (q, dy), (k, v) = normal(rng, 2, 2, 4, 9, 3), normal(rng, 2, *shared, 7, 3)
    options = {"causal": causal, "mask": mask and rng.integers(0, 3, (2, 1, 1, 7)).astype(mask)}

    assert_same(step(da.from_array(q, (1, 3, 4, 2)), chunked(rng, k), v, dy), step(q, k, v, dy))


def test_a_later_block_of_causal_queries_does_not_see_nan_in_its_future():
    v = np.float32([[1], [1], [1], [np.nan]])
    y = tw.attention(da.ones((4, 1), chunks=2, dtype="f4"), v, v, mask=v.T, causal=True).y

    np.testing.assert_allclose(y.compute(), v, 1e-6)


def test_shares_of_16_bit_gradients_are_not_rounded():
    """Each share is past the range of float16, and their sum is not."""
    dy = np.float16([[60000], [60000], [-60000], [-59968]])
    q, k, lazy = np.zeros_like(dy), np.zeros((1, 1), np.float16), da.from_array(dy, 2)
    dq, _, dv = dask.compute(*tw.attention_backward(lazy, q, k, k, y=q, log_sum=np.zeros(4, "f4")))
    x = dy[:, None]
    dw = tw.conv_transpose_backward(lazy[:, None], np.ones_like(x), k[None]).dw.compute()

    assert (dq.dtype, dv.dtype, dw.dtype) == (np.float16,) * 3
    assert dv.item() == dw.item() == 32


def test_each_block_of_a_quantised_result_has_its_own_scales(rng):
    x, quantize = normal(rng, 6, 5), (2.0 ** -np.arange(2, 8), 0, "uint8", 0)
    lazy, wanted = (tw.softmax(a, quantize=quantize) for a in (da.from_array(x, 2), x))

    np.testing.assert_array_equal(lazy.q.compute(), wanted.q)


def test_an_image_of_bytes_is_resized_as_in_memory(rng):
    x = rng.integers(0, 256, (5, 9, 8, 3), np.uint8)
    options = {"scales": 2, "convention": "opencv", "layout": "channels_last"}

    assert_same((tw.resize(chunked(rng, x), **options),), (tw.resize(x, **options),))


def test_plain_integer_results_are_narrowed_by_dtype():
    x = da.from_array(np.array([-1, 0.5, 1.5, 999]), chunks=3)
    assert tw.elementwise(x, dtype="uint8").compute().tolist() == [0, 0, 2, 255]
    y = tw.elementwise(x, dtype=np.int64, rounding="armnn")
    assert (y.dtype, y.compute().tolist()) == (np.int64, [-1, 1, 2, 999])
