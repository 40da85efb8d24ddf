"""Attention and its gradient, against the reference."""

from unittest import mock

import numpy as np
import pytest

import tilewright as tw
from tests.support.attention import both_ways, check, problem
from tests.support.pooling import pick, random_spec
from tilewright.cuda import attention, reduction
from tilewright.graph.layers.attention import GuardedAttention
from tilewright.planning.lookup import CPU


def small_slabs():
    return mock.patch.multiple(attention, _MOST_SCORES=1, _FEWEST_QUERIES=16)


def test_causal_groups_in_slabs(gpu, rng):
    with small_slabs():
        check(gpu, rng, problem(37, 43, heads=(4, 2)), causal=True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_other_types(gpu, rng, dtype):
    check(gpu, rng, problem(40, 48, 16, dtype=dtype), rng.standard_normal((40, 48)).astype(dtype))


@pytest.mark.slow
def test_rows_too_long_for_one_team(gpu, rng):
    with mock.patch.object(reduction, "_LONGEST_RUN", 1):
        check(gpu, rng, problem(2, 300, 4), results="dq")


@pytest.mark.slow
@pytest.mark.parametrize("number", range(6))
def test_any_strides_batches_and_masks(gpu, rng, number):
    batch, heads, group = pick(rng, (), (2,), (2, 3)), pick(rng, 1, 2), pick(rng, 1, 3)
    queries, keys, size = pick(rng, 1, 7, 20), pick(rng, 5, 12), pick(rng, 1, 3, 8)

    def broadcast(shape):
        return tuple(pick(rng, n, n, 1) for n in shape)

    shapes = [(heads * group, queries, size), (heads, keys, size), (heads, keys, pick(rng, 2, 9))]
    factors = [random_spec(rng, (*broadcast(batch), *shape), "float64", "C") for shape in shapes]
    scores = broadcast((*tw.Attention(*factors).sizes.rows, keys))
    mask = pick(rng, None, rng.random(scores) < 0.7, rng.standard_normal(scores))
    with small_slabs():
        check(gpu, rng, factors, mask, causal=queries > 1 and pick(rng, False, True))


@pytest.mark.parametrize("kind", ["bool", "float32"])
def test_what_is_masked_moves_nothing(gpu, rng, kind):
    q, k, v, dy = rng.standard_normal((4, 2, 64, 32), np.float32)
    keeps = np.ones((2, 64, 64), bool)
    keeps[..., 40:] = keeps[1, 0] = False
    mask = keeps if kind == "bool" else np.where(keeps, 0, -np.inf).astype(kind)
    clean = both_ways(q, k, v, dy, "cuda", mask=mask)
    assert not clean[0][1, 0].any() and not clean[2][:, 40:].any()
    k[:, 40:] = v[:, 40:] = q[1, 0] = dy[1, 0] = np.nan
    for actual, wanted in zip(both_ways(q, k, v, dy, "cuda", mask=mask), clean, strict=True):
        np.testing.assert_array_equal(actual, wanted)


def test_scratch_grows_with_the_length_and_not_its_square(gpu):
    def scratch_bytes(length):
        return tw.plan(
            tw.Attention(*problem(length, length, 64, heads=(64, 64))), "cuda"
        ).scratch_bytes

    assert scratch_bytes(16_384) < 3 * scratch_bytes(8192)


def test_a_guarded_layer_gives_zeros_for_weights_that_are_nan(gpu, rng):
    q, k, v = rng.standard_normal((3, 2, 5, 4), np.float32)
    q[1, 2] = np.nan
    expected, _ = GuardedAttention().evaluate(CPU, q, k, v)
    y, _ = GuardedAttention().evaluate(gpu.engine, q, k, v)
    assert not expected[1, 2].any()
    np.testing.assert_allclose(y, expected, 0, 1e-6)
