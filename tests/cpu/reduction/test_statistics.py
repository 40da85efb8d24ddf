from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tests.support.checks import assert_matches_reference, kernel_plans, normal, small_integers
from tests.support.sweeps import EDGES, VIEWS, small_tasks
from tests.support.threads import same_at_any_thread_count
from tilewright.cpu.engine import CpuEngine

KINDS = ["sum", "mean", "min", "max", "argmin", "argmax"]


def check(operation, engine, *arrays, error=0.0):
    (plan,) = kernel_plans(operation, engine)
    assert_matches_reference(plan, *arrays, error=error)


def check_reduce(x, kind, axis, engine, **options):
    check(tw.Reduce(x, kind, axis, **options), engine, x)


@pytest.mark.parametrize("kind", ["sum", "min", "argmax"])
def test_reductions_are_exact_at_every_edge(kind, cpu, rng):
    for shape, axis in EDGES:
        x = rng.integers(-40, 40, shape).astype(np.float32)
        check_reduce(x, kind, axis, cpu)
        with small_tasks():
            check_reduce(x, kind, axis, cpu)


def test_moments_are_right_at_every_edge(cpu, rng):
    for shape, axis in EDGES:
        x = normal(rng, tw.TensorSpec(shape)) + 5
        with small_tasks():
            check(tw.Moments(x, axis), cpu, x, error=1e-7)


@pytest.mark.parametrize("kind", ["mean", "max"])
def test_gradients_are_exact_at_every_edge(kind, cpu, rng):
    for shape, axis in EDGES:
        x = rng.integers(-40, 40, shape).astype(np.float32)
        dy = normal(rng, tw.TensorSpec(x.sum(axis).shape))
        with small_tasks():
            check(tw.ReduceBackward(dy, x, kind, axis), cpu, dy, x)


@pytest.mark.slow
@pytest.mark.parametrize("axis", [0, 1])
def test_every_width_up_to_65(axis, cpu, rng):
    for width in range(1, 66):
        x = rng.integers(-40, 40, (131, width)).astype(np.float32)
        check_reduce(x, "sum", axis, cpu)
        check_reduce(x, "argmax", axis, cpu)


@pytest.mark.parametrize("kind", ["sum", "min", "argmax"])
def test_arm_kernels(kind, neon, rng):
    x = rng.integers(-40, 40, (37, 21)).astype(np.float32)
    x[5, 20] = np.nan
    for axis in (0, 1):
        check_reduce(x, kind, axis, neon)


@pytest.mark.parametrize("kind", ["sum", "argmax"])
def test_rows_of_several_blocks(kind, cpu, rng):
    x = rng.integers(-40_000, 40_000, (17, 140_001)).astype(np.float32)
    check_reduce(x, kind, 1, cpu)


@pytest.mark.parametrize("view", VIEWS)
def test_views_are_read_in_place(view, rng):
    x = VIEWS[view](rng.integers(-40, 40, (6, 20, 40)).astype(np.float32))
    spec = tw.TensorSpec(x.shape, strides=[stride // 4 for stride in x.strides])
    for kind, axis in [("sum", 0), ("sum", (1, 2)), ("argmax", 1), ("argmax", None)]:
        (plan,) = kernel_plans(tw.Reduce(spec, kind, axis), CpuEngine())
        assert plan.specs["x"] == spec
        assert_matches_reference(plan, x)


@st.composite
def problems(draw):
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 5, 9, 20]), max_size=5))
    order = draw(st.permutations(range(len(shape))))
    axes = tuple(axis for axis in range(len(shape)) if draw(st.booleans()))
    return tw.TensorSpec(shape, draw(st.sampled_from(["float32", "float64"])), order), axes


@settings(max_examples=40)
@given(problems(), st.sampled_from(KINDS), st.booleans())
def test_any_rank_order_and_axes(problem, kind, keepdims):
    (spec, axes), rng = problem, np.random.default_rng(0)
    x, operation = small_integers(rng, spec), tw.Reduce(spec, kind, axes, keepdims=keepdims)
    with small_tasks():
        check(operation, CpuEngine(), x)
        if not kind.startswith("arg"):
            dy = normal(rng, operation.outputs["y"])
            check(tw.ReduceBackward(dy, spec, kind, axes), CpuEngine(), dy, x)


@pytest.mark.parametrize("kind", ["min", "argmax"])
@pytest.mark.parametrize("special", [np.nan, np.inf, -np.inf])
def test_special_values_count_in_every_lane_and_in_the_tail(kind, special, cpu, rng):
    x = normal(rng, tw.TensorSpec((131, 131)))
    np.fill_diagonal(x, special)
    x[-1], x[:, -1] = special, special
    for axis in (0, 1):
        check_reduce(x, kind, axis, cpu)


@pytest.mark.parametrize("axis", [0, 1])
def test_infinity_and_nan_reach_only_their_own_moments(axis):
    x = np.ones((100, 100), np.float32)
    x[:, 0], x[57, 1], x[14, 2] = np.inf, -np.inf, np.nan
    mean, variance = tw.moments(x if axis == 0 else x.T.copy(), axis)
    np.testing.assert_array_equal(mean[:4], [np.inf, -np.inf, np.nan, 1])
    np.testing.assert_array_equal(variance[:4], [np.nan, np.nan, np.nan, 0])


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint16", "int32", "int64", "uint64"])
def test_extremes_of_integers_are_exact(dtype, cpu, rng):
    least, most = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    x = rng.choice(np.array([least, least + 1, most - 1, most], dtype), (7, 70))
    x[0], x[:, 1] = least, most
    check_reduce(x, "max", 1, cpu)
    check_reduce(x, "argmin", 0, cpu)


@pytest.mark.parametrize("axis", [0, 1])
def test_positions_past_int32_have_kernels_too(axis, rng):
    x = normal(rng, tw.TensorSpec((40, 70)))
    with mock.patch("tilewright.kernels.statistics.index_type", lambda _: np.dtype("i8")):
        check_reduce(x, "argmax", axis, CpuEngine())


def test_offsets_past_two_gigabytes():
    x = np.zeros((5, 1 << 27), np.float32)  # untouched pages take no memory
    x[4, -3], x[1, -2] = 7, 5
    np.testing.assert_array_equal(tw.reduce(x[:, -4:], "sum", 0), [0, 7, 5, 0])
    np.testing.assert_array_equal(tw.reduce(x[:, -40:], "max", 1), [0, 5, 0, 0, 7])


@pytest.mark.parametrize("shape, axis", [((1 << 22,), 0), ((1 << 20, 3), 0), ((3, 1 << 20), 1)])
def test_a_long_sum_is_rounded_only_once(shape, axis, rng):
    for x in (np.full(shape, 0.1, np.float32), rng.random(shape, np.float32)):
        exact = x.sum(axis, np.float64)
        np.testing.assert_allclose(tw.reduce(x, "sum", axis), exact, rtol=2**-24 * 1.01)


@pytest.mark.parametrize("dtype, error", [("float32", 1e-7), ("float64", 1e-12)])
@pytest.mark.parametrize("rows", [50, 1000, 200_000])
@pytest.mark.parametrize("first_row", [None, 0, 1e7])
@pytest.mark.parametrize("order", ["C", "F"])
def test_variance_survives_a_large_mean_and_an_outlier(dtype, error, rows, first_row, order, rng):
    x = np.asarray(10_000 + rng.standard_normal((rows, 5)), dtype, order)
    if first_row is not None:
        x[0] = first_row
    exact = np.asarray(x, np.longdouble, "F")
    mean, variance = tw.moments(x, 0)
    np.testing.assert_allclose(variance, exact.var(0), rtol=error)
    np.testing.assert_allclose(mean, exact.mean(0), rtol=error)


@pytest.mark.parametrize("axis", [0, 1, None])
def test_the_same_bits_at_any_thread_count(axis, rng):
    x = rng.standard_normal((1500, 700))
    same_at_any_thread_count(lambda: [tw.reduce(x, "sum", axis), *tw.moments(x, axis)])


@pytest.mark.parametrize("order", ["C", "channels_last"])
def test_sizes_are_not_compiled_in(order):
    def kernels(sizes):
        specs = [tw.TensorSpec((n, 64, h, h + 1), order=order) for n, h in sizes]
        plans = [tw.plan(tw.Reduce(spec, "sum", (0, 2, 3))) for spec in specs]
        return {(step.emit, step.skeleton) for plan in plans for step in plan._routine.steps}

    assert len(kernels((n, h) for n in range(1, 30, 3) for h in range(3, 130, 5))) <= 7
