from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilewright as tw
from tests.support.attention import both_ways, check, problem
from tests.support.checks import normal, relative_error
from tests.support.layouts import specs
from tests.support.threads import same_at_any_thread_count, using_threads
from tests.support.types import spec_named
from tilewright.cpu.engine import CpuEngine
from tilewright.cpu.ops.attention import planner

HOST = CpuEngine()
ROWS = pytest.mark.parametrize("queries", [1, 75], ids=["decoding", "many queries"])


def small_blocks():
    """While this holds, short sequences are cut into blocks, tasks and parts, as long ones are."""
    sizes = {"_BLOCK_ROWS": 12, "_BLOCK_KEYS": 1, "_TASK_ROWS": 24, "_PART_ROWS": 12}
    return mock.patch.multiple(planner, **sizes)


def test_causal_groups_on_every_instruction_set(any_cpu, rng):
    with small_blocks():
        check(any_cpu, rng, problem(77, 83, heads=(4, 2)), causal=True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_few_queries_on_every_instruction_set(dtype, any_cpu, rng):
    for queries in (1, 2, 3, 8):
        check(any_cpu, rng, problem(queries, 43, 19, dtype=dtype), results="dq")


def test_keys_and_values_that_are_given_as_transposes(rng):
    q, _, _ = problem(40, 70)
    k = tw.TensorSpec((2, 70, 20), order=(0, 2, 1))
    for blocks in (nullcontext(), small_blocks()):
        with blocks:
            check(HOST, rng, [q, k, k])


def test_a_float64_bias_past_the_range_of_float32_stays_finite(rng):
    q, k, v = rng.standard_normal((3, 3, 4), np.float32)
    np.testing.assert_array_equal(tw.attention(q, k, v, mask=np.array([0, 1e39, 0])).y, v[[1] * 3])


def test_a_list_of_flags_is_a_mask(rng):
    q, k, v = rng.standard_normal((3, 3, 4))
    np.testing.assert_allclose(tw.attention(q, k, v, mask=[False, True, False]).y, v[[1, 1, 1]])


@pytest.mark.slow
@pytest.mark.parametrize("causal", [False, True])
def test_every_length_around_the_tiles_and_the_blocks(causal, cpu, rng):
    for queries, keys in zip(
        [2, 3, 4, 5, 6, 7, 8, 9, 11, 12, 13, 47, 48, 49, 97, 530, 1],
        [65, 64, 63, 49, 48, 47, 33, 32, 31, 17, 16, 15, 257, 256, 255, 530, 513],
        strict=True,
    ):
        check(cpu, rng, problem(queries, keys), causal=causal and queries > 3)


@pytest.mark.slow
@ROWS
def test_every_size_around_the_vectors(queries, cpu, rng):
    for size, value_size in [(1, 1), (3, 17), (16, 15), (33, 48), (64, 80), (130, 129)]:
        with small_blocks():
            check(cpu, rng, problem(queries, 70, size, value_size), scale=0.1)


@pytest.mark.slow
@given(st.data(), st.booleans(), st.booleans())
def test_any_strides_batches_and_masks(data, causal, is_small):
    rng, pick = np.random.default_rng(1), lambda *choices: data.draw(st.sampled_from(choices))
    batch, heads, group = pick((), (2,), (2, 3)), pick(1, 2), pick(1, 3)
    queries, keys, size = pick(2, 7, 40), pick(5, 70), pick(3, 20)

    def broadcast(shape):
        return tuple(pick(n, n, 1) for n in shape)

    shapes = [(heads * group, queries, size), (heads, keys, size), (heads, keys, pick(2, 17))]
    factors = [data.draw(specs((*broadcast(batch), *shape), "float64")) for shape in shapes]
    scores = broadcast((*tw.Attention(*factors).sizes.rows, keys))
    mask = pick(None, rng.random(scores) < 0.7, rng.standard_normal(scores))
    mask_spec = None if mask is None else data.draw(specs(scores, mask.dtype))
    with small_blocks() if is_small else nullcontext():
        check(HOST, rng, factors, mask, mask_spec=mask_spec, causal=causal)


@pytest.mark.slow
@pytest.mark.parametrize("results", ["dq", "dk", "dv", ("dk", "dv"), ("dq", "dv")], ids=str)
def test_some_of_the_gradients(results, rng):
    with small_blocks():
        check(HOST, rng, problem(40, 70), results=results)


@pytest.mark.slow
@ROWS
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision(dtype, queries, cpu, rng):
    factors = problem(queries, 70, dtype=dtype)
    mask = normal(rng, spec_named(dtype, (queries, 70)))
    check(cpu, rng, factors, mask)
    with small_blocks():
        check(cpu, rng, factors, mask)


@ROWS
@pytest.mark.parametrize("kind", ["bool", "float32", "float64"])
def test_what_is_masked_moves_nothing(kind, queries, rng):
    """The last keys are padding, one key is hidden in the middle, and so is one whole query."""
    q, k, v, dy = (
        rng.standard_normal((2, n, 20), np.float32) for n in (queries, 600, 600, queries)
    )
    keeps = np.ones((2, queries, 600), bool)
    keeps[..., 290:] = keeps[..., 7] = keeps[1, 0] = False
    mask = keeps if kind == "bool" else np.where(keeps, 0, -np.inf).astype(kind)
    clean = both_ways(q, k, v, dy, mask=mask)
    assert not clean[0][1, 0].any() and not clean[2][:, 290:].any()
    for junk in (np.nan, np.inf, 3e38):
        k[:, 290:] = v[:, 290:] = k[:, 7] = v[:, 7] = q[1, 0] = dy[1, 0] = junk
        for actual, wanted in zip(both_ways(q, k, v, dy, mask=mask), clean, strict=True):
            np.testing.assert_array_equal(actual, wanted)


def test_nan_reaches_only_what_may_see_it(cpu, rng):
    q, k, v, dy = rng.standard_normal((4, 100, 20), np.float32)
    clean = both_ways(q, k, v, dy, cpu, causal=True)
    v[60, 3] = np.nan
    y, dq, _, dv = both_ways(q, k, v, dy, cpu, causal=True)
    assert np.argwhere(np.isnan(y)).tolist() == [[row, 3] for row in range(60, 100)]
    np.testing.assert_array_equal(dq[:60], clean[1][:60])
    np.testing.assert_array_equal(dv, clean[3])
    assert np.isnan(dq[60:]).all()


@pytest.mark.parametrize("bias", [-1e9, np.finfo(np.float32).min, np.finfo(np.float64).min])
def test_a_huge_bias_on_a_whole_row_leaves_equal_weights_in_both_directions(bias, rng):
    q, k, v, dy = rng.standard_normal((4, 300, 20), np.float32)
    mask = np.zeros((300, 300), np.asarray(bias).dtype)
    mask[0], dy[1:] = bias, 0
    y, *_, dv = both_ways(q, k, v, dy, mask=mask)
    np.testing.assert_allclose(y[0], v.mean(0), atol=1e-6)
    np.testing.assert_allclose(dv, np.tile(dy[0] / 300, (300, 1)), 1e-5)


@ROWS
@pytest.mark.parametrize("slope", [1, -1])
def test_logits_that_rise_or_fall_to_ten_thousand(slope, queries, rng):
    """Whole numbers make the scores exact."""
    q, k = np.ones((queries, 2), np.float32), np.zeros((2000, 2), np.float32)
    k[:, 0], k[:, 1] = np.arange(2000) // 100 * 500 * slope, rng.integers(-3, 4, 2000)
    v, dy = (rng.standard_normal((n, 20), np.float32) for n in (2000, queries))
    actual = both_ways(q, k, v, dy, scale=1)
    wanted = both_ways(*(array.astype(np.float64) for array in (q, k, v, dy)), scale=1)
    assert all(relative_error(actual[i], wanted[i]) < 2e-6 for i in (0, 2, 3))


@pytest.mark.parametrize("heads", [(1, 1), (12, 12), (32, 8), (32, 1)], ids=str)
def test_scratch_grows_with_the_length_and_not_its_square(heads):
    q, k, v = problem(16_384, 16_384, 128, heads=heads)
    forward = tw.Attention(q, k, v, mask=tw.TensorSpec((16_384, 16_384), bool))
    backward = tw.AttentionBackward(q, q, k, v, y=q, log_sum=forward.outputs["log_sum"])
    with using_threads(16):
        assert all(tw.plan(operation).scratch_bytes < 40e6 for operation in (forward, backward))


def test_bits_do_not_depend_on_the_threads(rng):
    arrays = rng.standard_normal((4, 2, 700, 20), np.float32)
    same_at_any_thread_count(lambda: both_ways(*arrays, CpuEngine(), causal=True))
