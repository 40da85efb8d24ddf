"""`tw.attention` and `tw.attention_backward`, as they are called."""

from functools import partial

import numpy as np
import pytest

import tilewright as tw
from tests.support.sweeps import slope_along

Q, K, V, DY = (
    np.random.default_rng(seed).standard_normal(shape, np.float32)
    for seed, shape in enumerate([(2, 4, 3, 8), (2, 2, 5, 8), (2, 2, 5, 6), (2, 4, 3, 6)])
)
KEPT = np.array([True, False, True, True, False])
assert_close = partial(np.testing.assert_allclose, rtol=1e-5, atol=2e-6, strict=True)


def gradient_of(q, k, v, **options):
    """The backward function, which lacks only dy."""
    forward = tw.attention(q, k, v, **options)
    return partial(tw.attention_backward, q=q, k=k, v=v, **forward._asdict(), **options)


@pytest.mark.parametrize("scale", [None, 0.25, -1, 0])
def test_adjacent_heads_share_their_keys_and_values(scale):
    powers = np.exp(Q @ K.repeat(2, 1).mT * (8**-0.5 if scale is None else scale))
    result = tw.attention(Q, K, V, scale=scale)

    assert_close(result.y, powers / powers.sum(-1, keepdims=True) @ V.repeat(2, 1))
    assert_close(result.log_sum, np.log(powers.sum(-1)))


def test_lists_need_neither_batch_nor_heads():
    y, log_sum = tw.attention([[0, 0]], [[1, 2], [3, 4]], [[10], [20]])
    assert (y.tolist(), log_sum.tolist()) == ([[15]], [pytest.approx(np.log(2))])


@pytest.mark.parametrize("mask", [KEPT, np.where(KEPT, 0, -np.inf)], ids=["bool", "float"])
def test_masked_keys_might_as_well_be_missing_even_if_they_are_nan(mask):
    k, v = (np.where(KEPT[:, None], array, np.nan) for array in (K, V))
    fewer = Q, K[:, :, KEPT], V[:, :, KEPT]
    (dq, dk, dv), wanted = gradient_of(Q, k, v, mask=mask)(DY), gradient_of(*fewer)(DY)

    assert_close(tw.attention(Q, k, v, mask=mask).y, tw.attention(*fewer).y)
    for result, right in zip((dq, dk[:, :, KEPT], dv[:, :, KEPT]), wanted, strict=True):
        assert_close(result, right)
    assert not dk[:, :, ~KEPT].any() and not dv[:, :, ~KEPT].any()


def test_causal_counts_from_the_first_key_and_joins_the_mask():
    both = tw.attention(Q, K, V, mask=KEPT, causal=True)
    assert_close(both.y, tw.attention(Q, K, V, mask=np.tri(3, 5, dtype=bool) & KEPT).y)


@pytest.mark.parametrize(("keys", "mask"), [(5, False), (5, -np.inf), (0, None)])
def test_a_query_with_nothing_to_attend_to_gives_zeros(keys, mask):
    arrays = Q, K[:, :, :keys], V[:, :, :keys]
    y, log_sum = tw.attention(*arrays, mask=mask)

    assert y.shape == DY.shape and not y.any() and (log_sum == -np.inf).all()
    assert not any(gradient.any() for gradient in gradient_of(*arrays, mask=mask)(DY))


@pytest.mark.parametrize("empty", [np.s_[:0], np.s_[:, :0], np.s_[:, :, :0]], ids=range(3))
def test_without_queries_the_keys_have_gradients_of_zero(empty):
    dq, dk, dv = gradient_of(Q[empty], K[0], V[0])(DY[empty])

    assert dq.shape == Q[empty].shape
    np.testing.assert_array_equal(dk, np.zeros_like(K[0]), strict=True)
    np.testing.assert_array_equal(dv, np.zeros_like(V[0]), strict=True)


def test_gradients_are_summed_over_broadcast_batches_and_shared_heads(rng):
    arrays, options = [Q[0], K, V[:1]], {"causal": True, "mask": rng.standard_normal((4, 1, 5))}
    arrays = [array.astype(float) for array in arrays]

    def loss(i, array):
        return np.vdot(DY, tw.attention(*arrays[:i], array, *arrays[i + 1 :], **options).y)

    for i, gradient in enumerate(gradient_of(*arrays, **options)(DY.astype(float))):
        step = rng.standard_normal(arrays[i].shape)
        slope = slope_along(step, arrays[i], partial(loss, i))
        assert gradient.shape == step.shape
        assert np.vdot(gradient, step) == pytest.approx(slope, 1e-6)


@pytest.mark.parametrize("results", ["dq", "dk", ["dv"], ("dq", "dv")], ids=str)
def test_gradients_may_be_asked_for_alone(results):
    backward = gradient_of(Q, K, V)
    whole = backward(DY)._asdict()
    out = {name: np.full_like(array, np.nan) for name, array in whole.items() if name in results}

    some = backward(DY, results=results, out=tuple(out.values()))

    assert all(result is out.get(name) for name, result in some._asdict().items())
    for name, result in out.items():
        assert_close(result, whole[name])


def test_heads_that_are_cut_from_tokens_join_again_without_a_copy():
    q, k, v = (a.swapaxes(1, 2).astype(np.float16, "C").swapaxes(1, 2) for a in (Q, K, V))
    y, log_sum = tw.attention(q, k, v)

    assert log_sum.dtype == np.float32
    for result in y, *gradient_of(q, k, v)(DY.astype(np.float16)):
        assert result.swapaxes(1, 2).flags.c_contiguous and result.dtype == np.float16


def test_a_primitive_with_open_orders_and_prepared_keys():
    specs = (tw.TensorSpec(array.shape, order="any") for array in (Q, K, V))
    primitive = tw.plan(tw.Attention(*specs, mask=KEPT), constant=("k", "mask")).compile()

    result = primitive(Q, primitive.prepare("k", K), V, primitive.prepare("mask", KEPT))

    assert_close(result.y, tw.attention(Q, K, V, mask=KEPT).y)


@pytest.mark.parametrize(("planned", "given"), [(bool, "f4"), ("f4", bool), (bool, "i8")])
def test_a_primitive_does_not_take_one_kind_of_mask_for_the_other(planned, given):
    primitive = tw.plan(tw.Attention(Q, K, V, mask=KEPT.astype(planned))).compile()
    with pytest.raises(tw.DTypeError, match=f"mask has type {np.dtype(given)}, but was planned"):
        primitive(Q, K, V, KEPT.astype(given))


forward = partial(tw.attention, Q, K, V)
backward = partial(tw.attention_backward, q=Q, k=K, v=V, y=DY, log_sum=DY[..., 0])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: tw.attention(Q[0, 0, 0], K, V), tw.ShapeError, r"must be \(..., heads, length"),
        (lambda: tw.attention(Q, V, V), tw.ShapeError, "q and k need the same size"),
        (lambda: tw.attention(Q, K, V[:, :1]), tw.ShapeError, "k and v need the same heads"),
        (lambda: tw.attention(Q, K, V[:, :, :4]), tw.ShapeError, "the same heads and length"),
        (lambda: tw.attention(Q[:, :3], K, V), tw.ShapeError, "3 heads of q .* the 2 .* swapaxes"),
        (lambda: tw.attention(Q, K[:, :0], V[:, :0]), tw.ShapeError, "no multiple of the 0"),
        (lambda: tw.attention(Q, K[[0, 1, 1]], V), tw.ShapeError, "batches do not broadcast"),
        (lambda: tw.attention(Q, K, None), tw.DTypeError, "v must be an array of numbers"),
        (lambda: forward(mask=KEPT[:3]), tw.ShapeError, r"\(3,\), .* the scores' \(2, 4, 3, 5\)"),
        (lambda: forward(mask=KEPT.view("u1")), tw.DTypeError, "uint8, so its meaning is unclear"),
        (lambda: forward(causal=KEPT), tw.ArgumentError, "causal must be True or False"),
        (lambda: forward(scale=np.inf), tw.ArgumentError, "scale must be finite, got inf"),
        (lambda: forward(scale="auto"), tw.ArgumentError, "scale must be a real number"),
        (lambda: forward(out=DY.copy()), tw.ArgumentError, "each of 2 results, got 1"),
        (lambda: backward(Q), tw.ShapeError, r"dy has shape \(2, 4, 3, 8\), .* \(2, 4, 3, 6\)"),
        (lambda: backward(DY, y=DY[0]), tw.ShapeError, r": y has shape \(4, 3, 6\)"),
        (lambda: backward(DY, log_sum=DY[..., :1]), tw.ShapeError, r"must have \(2, 4, 3\) to go"),
        (lambda: backward(DY, log_sum=None), tw.ArgumentError, "attention returned, not None"),
        (lambda: backward(DY, results=("dv", "dq")), tw.ArgumentError, "some of .* in order"),
    ],
)
def test_mistakes_are_named(call, error, message):
    with pytest.raises(error, match=f"^attention.*{message}"):
        call()
