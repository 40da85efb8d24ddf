"""Narrow, integer and quantised arrays, which kernels convert in registers."""

import numpy as np
import pytest

import tilewright as tw
from tests.support.checks import any_values, assert_matches_reference
from tests.support.sweeps import small_tasks
from tests.support.types import HALVES, QUANTIZED, dtype_named, spec_named
from tilewright.cpu.engine import CpuEngine

# By rows, by columns, and across short rows: each with a tail.
WALKS = [((5, 3, 47), (0, 2)), ((70, 23), (0,)), ((45, 3), (1,))]


def check(operation, engine, rng, error=0.0, **given):
    plan = tw.plan(operation, engine)
    assert plan.name == "sweep"
    arrays = [given.get(name, any_values(rng, spec)) for name, spec in operation.inputs.items()]
    assert_matches_reference(plan, *arrays, error=error)


@pytest.mark.parametrize("name", [*HALVES, "bool", "uint16", "int32", "int64", "qint8"])
def test_every_reduction_of_each_type(name, rng):
    shape, axes = WALKS[0]
    x, engine = spec_named(name, shape), CpuEngine()
    for kind in ("mean", "min", "argmax"):
        check(tw.Reduce(x, kind, axes), engine, rng, error=1e-7 * (kind == "mean"))
    check(tw.Moments(x, axes), engine, rng, error=1e-7)
    dy = spec_named(name, (3,))
    for kind in ("mean", "max"):
        check(tw.ReduceBackward(dy, x, kind, axes), engine, rng, error=1e-7)


@pytest.mark.parametrize("name", ["float16", "quint8"])
def test_every_walk_on_every_instruction_set(name, any_cpu, rng):
    for shape, axes in WALKS:
        check(tw.Reduce(spec_named(name, shape), "max", axes), any_cpu, rng)


def test_tails_of_every_length(cpu, rng):
    for width in range(1, 34):
        x = spec_named("uint8", (6, width))
        check(tw.Reduce(x, "max", 0), cpu, rng)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32"])
def test_integer_sums_are_exact_at_the_extremes(dtype, cpu):
    limits, exact = np.iinfo(dtype), {"quantize": (1, 0, "int32")} if dtype != "int32" else {}
    x = np.empty((3, 32_767), dtype)  # as many as can be added in int32 at 16 bits
    x[0], x[1], x[2, ::2], x[2, 1::2] = limits.min, limits.max, limits.min, limits.max
    for array, axis in [(x, 1), (x.T.copy(), 0)]:
        y = tw.reduce(array, "sum", axis, **exact, engine=cpu)
        np.testing.assert_array_equal(y.q if exact else y, x.sum(1, np.int64))


@pytest.mark.parametrize(
    "dtype, count", [("uint8", 8_500_001), ("uint16", 32_769), ("uint32", 5_000_001)]
)
def test_sums_past_int32_and_past_the_integers_of_float64_round_once(dtype, count):
    most = np.iinfo(dtype).max
    y = tw.reduce(np.full(count, most, dtype), "sum")
    assert y == y.dtype.type(count * most)


def test_a_sum_of_int64_does_not_wrap():
    assert tw.reduce(np.full(40, 1 << 62), "sum") == 40 * 2.0**62


def test_any_byte_but_zero_is_true():
    x = np.uint8([0, 1, 255, 7]).view(bool)
    assert (tw.reduce(x, "sum"), tw.reduce(x, "argmax")) == (3, 1)
    assert tw.reduce(x, "max").view(np.uint8) == 1


@pytest.mark.parametrize("rounding", ["half_even", "armnn", "down"])
def test_ties_of_a_quantised_mean_follow_the_rule(rounding, rng):
    x = spec_named("quint8", (2, 300))
    mean = tw.Reduce(x, "mean", 0, quantize=(0.03, 128, "uint8"), rounding=rounding)
    q = any_values(rng, mean.inputs["x"])
    halves = (q.sum(0, np.int64) - 2 * QUANTIZED["quint8"][1]) / 2
    rounded = {
        "half_even": np.rint(halves),
        "armnn": np.trunc(halves + np.copysign(0.5, halves)),
        "down": np.floor(halves),
    }
    y = tw.plan(mean).compile()(q)
    np.testing.assert_array_equal(y.q, (rounded[rounding] + 128).clip(0, 255))


@pytest.mark.parametrize("name", ["float32", "uint8", "quint8", "qint16"])
@pytest.mark.parametrize("kind", ["sum", "max"])
def test_results_may_have_a_scale_of_their_own(name, kind, rng):
    operation = tw.Reduce(spec_named(name, (2, 99)), kind, 0, quantize=(0.7, 9, "uint8"))
    with small_tasks():
        check(operation, CpuEngine(), rng, error=1e-7)


def check_batch_norm(name, shape, engine, rng):
    x, vector = spec_named(name, shape), tw.TensorSpec(shape[1:2])
    options = {"scale": vector, "shift": vector, "post_ops": "relu"}
    given, variance = {"mean": vector, "variance": vector}, rng.uniform(1, 2, shape[1])
    for operation in (
        tw.BatchNorm(x, **options),
        tw.BatchNorm(x, **options, **given, quantize=(0.05, 3, "int8")),
        tw.BatchNormBackward(x, x, training=True, **options, **given),
    ):
        check(operation, engine, rng, error=2e-6, variance=variance.astype(np.float32))


@pytest.mark.parametrize(
    "name, shape",
    [("bfloat16", (3, 5, 47)), ("uint8", (99, 3)), ("int32", (9, 21)), ("qint8", (4, 21, 3))],
)
def test_batch_norm_of_each_type(name, shape, rng):
    check_batch_norm(name, shape, CpuEngine(), rng)


def test_batch_norm_of_float16(cpu, rng):
    check_batch_norm("float16", (70, 23), cpu, rng)


def test_batch_norm_mixes_the_types_of_its_arrays(rng):
    x, vector = spec_named("float16", (3, 5, 47)), spec_named("qint8", (5,))
    steps = [tw.post.add(spec_named("quint8", x.shape))]
    operation = tw.BatchNorm(x, scale=vector, mean=vector, variance=vector, post_ops=steps)
    check(operation, CpuEngine(), rng, error=1e-6, variance=np.int8([1, 5, 20, 60, 127]))


@pytest.mark.parametrize("name", HALVES)
@pytest.mark.parametrize("rows", [50, 200_000])
@pytest.mark.parametrize("order", ["C", "F"])
def test_the_variance_of_halves_survives_a_large_mean_and_an_outlier(name, rows, order, rng):
    x = np.asarray(100 + rng.standard_normal((rows, 5)), dtype_named(name), order)
    x[0, :2], x[rows // 2, 2] = 0, 60_000
    np.testing.assert_allclose(tw.batch_norm(x).variance, x.astype(float).var(0), rtol=1e-6)


def test_squares_that_overflow_float16():
    y, mean, variance = tw.batch_norm(np.float16([[-200], [200]]))
    assert (y.dtype, y.tolist(), mean, variance) == (np.float16, [[-1], [1]], 0, 40_000)
