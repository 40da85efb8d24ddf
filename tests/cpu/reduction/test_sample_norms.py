"""Layer norm and group norm."""

from itertools import permutations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.lib.stride_tricks import sliding_window_view

import tilewright as tw
from tests.support.checks import normal, relative_error
from tests.support.layouts import specs
from tests.support.norms import check_norm
from tests.support.sweeps import small_tasks
from tests.support.threads import same_at_any_thread_count
from tests.support.types import spec_named
from tilewright import reference
from tilewright.cpu.engine import CpuEngine
from tilewright.cpu.machine.processor import Caches

ORDERS = pytest.mark.parametrize("order", ["C", "channels_last"])
NORMS = {"layer": {"axis": 1}, "group": {"groups": 3}}
SOME_RESULTS = ["dx", "dscale", "dshift", ("dx", "dshift"), ("dscale", "dshift")]


@ORDERS
@pytest.mark.parametrize("kind", NORMS)
def test_both_orders(kind, order, rng):
    with small_tasks():
        check_norm(CpuEngine(), rng, kind, tw.TensorSpec((9, 21, 5, 7), order=order), **NORMS[kind])


@pytest.mark.slow
@ORDERS
@pytest.mark.parametrize("kind", NORMS)
def test_every_instruction_set(kind, order, any_cpu, rng):
    spec = tw.TensorSpec((3, 21, 5, 7), order=order)
    check_norm(any_cpu, rng, kind, spec, post_ops=["silu"], **NORMS[kind])


@pytest.mark.slow
@pytest.mark.parametrize("order", list(permutations(range(4))), ids=str)
def test_blocks_in_every_memory_order(order, rng):
    """A sweep must not merge an axis that blocks cut with one that lies outside it."""
    spec = tw.TensorSpec((37, 6, 3, 5), "float64", order)
    with small_tasks():
        check_norm(CpuEngine(), rng, "layer", spec, axis=1)
        for groups in (1, 2):
            check_norm(CpuEngine(), rng, "group", spec, affine=False, groups=groups)


def test_a_batch_that_lies_inside_the_channels(rng):
    check_norm(CpuEngine(), rng, "group", tw.TensorSpec((64, 16, 49), order=(1, 0, 2)), groups=1)


def test_sliding_windows_whose_hop_is_the_width_of_a_block(rng):
    signal = rng.standard_normal((2, 101 * 399 + 301), np.float32)
    x = sliding_window_view(signal, 301, axis=1)[:, ::101]
    y, wanted = (tw.group_norm(array, 301, axis=-1).y for array in (x, x.copy()))
    np.testing.assert_allclose(y, wanted, atol=1e-6)


@pytest.mark.parametrize("kind", NORMS)
def test_dy_in_another_memory_order_than_x(kind, rng):
    spec, dy_spec = (tw.TensorSpec((4, 21, 40, 40), order=o) for o in ("C", "channels_last"))
    check_norm(CpuEngine(), rng, kind, spec, dy_spec=dy_spec, **NORMS[kind])


def test_rms_norm(rng):
    check_norm(CpuEngine(), rng, "layer", tw.TensorSpec((50, 37)), center=False)


@pytest.mark.slow
def test_every_width_around_the_vectors(cpu, rng):
    for n in [*range(3, 19), 31, 32, 33, 63, 64, 65, 511, 512, 513, 3073]:
        check_norm(cpu, rng, "layer", tw.TensorSpec((37, n)))


@pytest.mark.slow
@ORDERS
def test_groups_of_any_size_on_maps_of_any_size(order, rng):
    for channels, pixels in [(1, 70), (2, 16), (4, 15), (5, 33), (17, 1), (40, 3), (70, 65)]:
        with small_tasks():
            spec = tw.TensorSpec((11, 4 * channels, pixels), order=order)
            check_norm(CpuEngine(), rng, "group", spec, groups=4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", NORMS)
@pytest.mark.parametrize("results", SOME_RESULTS, ids=str)
def test_some_of_the_gradients(kind, results, rng):
    spec = tw.TensorSpec((9, 21, 35))
    check_norm(CpuEngine(), rng, kind, spec, results=results, post_ops=["tanh"], **NORMS[kind])


@pytest.mark.parametrize("kind", NORMS)
def test_samples_that_are_too_large_for_one_task(kind, rng):
    options = {"axis": (1, 2)} if kind == "layer" else {"groups": 1}
    with small_tasks():
        spec = tw.TensorSpec((2, 30, 700), order="channels_last")
        check_norm(CpuEngine(), rng, kind, spec, **options)


@pytest.mark.slow
@given(st.data(), st.sampled_from(list(NORMS)), st.booleans())
def test_any_rank_axes_and_strides(data, kind, affine):
    shape = data.draw(st.lists(st.sampled_from([4, 6, 20]), min_size=1, max_size=4))
    axis = st.integers(0, len(shape) - 1)
    if kind == "layer":
        axes = data.draw(st.lists(axis, min_size=1, unique=True))
        options = {"axis": axes, "center": data.draw(st.booleans())}
    else:
        options = {"axis": data.draw(axis), "groups": data.draw(st.sampled_from([1, 2]))}
    spec, dy_spec = (data.draw(specs(shape, "float64")) for _ in range(2))
    with small_tasks():
        check_norm(CpuEngine(), np.random.default_rng(1), kind, spec, affine, dy_spec, **options)


@pytest.mark.slow
@pytest.mark.parametrize("kind", NORMS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision(kind, dtype, rng):
    check_norm(CpuEngine(), rng, kind, spec_named(dtype, (9, 21, 35)), **NORMS[kind])


@pytest.mark.slow
@ORDERS
@pytest.mark.parametrize("kind", NORMS)
def test_chains_of_post_ops_with_arrays(kind, order, rng):
    spec = tw.TensorSpec((3, 6, 70), order=order)
    gains = normal(rng, tw.TensorSpec((6, 1)))
    steps = [tw.post.add(normal(rng, spec)), tw.post.multiply(gains), "silu"]
    check_norm(CpuEngine(), rng, kind, spec, post_ops=steps, **NORMS[kind])


@ORDERS
@pytest.mark.parametrize("kind", NORMS)
def test_a_large_mean_or_an_outlier_costs_no_accuracy(kind, order, rng):
    spec = tw.TensorSpec((9, 21, 5, 7), order=order)
    x = normal(rng, spec) + np.float32(1e6)
    x[0, 0, 0, 0] = x[1, 10, 2, 3] = 0
    operation = (tw.LayerNorm if kind == "layer" else tw.GroupNorm)(spec, **NORMS[kind])
    results = zip(tw.plan(operation).compile()(x), reference.evaluate(operation, x), strict=True)
    for actual, wanted in results:
        np.testing.assert_allclose(actual, wanted, 5e-7, 5e-7)


def test_the_gradient_of_the_scale_is_accurate_over_many_rows(rng):
    x = rng.standard_normal((200_000, 20), np.float32)
    dy = x + np.float32(0.1)
    z, mean, variance = tw.layer_norm(x)
    _, dscale, dshift = tw.layer_norm_backward(dy, x, mean=mean, variance=variance)
    assert relative_error(dscale, (dy * z).sum(0, np.float64)) < 2e-7
    assert relative_error(dshift, dy.sum(0, np.float64)) < 2e-7


@pytest.mark.parametrize("kind", NORMS)
def test_results_may_replace_their_inputs_even_past_the_caches(kind, rng):
    forward, backward = getattr(tw, f"{kind}_norm"), getattr(tw, f"{kind}_norm_backward")
    x, dy = rng.standard_normal((2, 40, 21, 128), np.float32)
    y, mean, variance = forward(x, **NORMS[kind])
    options = {"mean": mean, "variance": variance, **NORMS[kind]}
    wanted = backward(dy, x, **options)
    small = CpuEngine(caches=Caches(l3=1000))
    actual = backward(dy, x, **options, out=(dy, None, None), engine=small)
    for a, b in zip(actual, wanted, strict=True):
        np.testing.assert_array_equal(a, b)
    np.testing.assert_array_equal(forward(x, **NORMS[kind], out=(x, None, None), engine=small).y, y)


@pytest.mark.parametrize("kind", NORMS)
def test_bits_do_not_depend_on_the_threads(kind, rng):
    x, dy = rng.standard_normal((2, 40, 21, 1280), np.float32)

    def both_ways():
        y, mean, variance = getattr(tw, f"{kind}_norm")(x, **NORMS[kind])
        backward = getattr(tw, f"{kind}_norm_backward")
        return [y, mean, variance, *backward(dy, x, mean=mean, variance=variance, **NORMS[kind])]

    same_at_any_thread_count(both_ways)
