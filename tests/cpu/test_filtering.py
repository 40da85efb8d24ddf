"""Windows that are taken one axis at a time, at a cost that their size does not change."""

import re

import numpy as np
import pytest

import tilewright as tw
from tests.support.checks import (
    any_values,
    assert_matches_reference,
    kernel_plans,
    normal,
    small_integers,
)
from tests.support.convolutions import HOST
from tests.support.filters import KINDS, check_random_filter
from tests.support.threads import same_at_any_thread_count, using_threads
from tilewright import reference
from tilewright.cpu.engine import CpuEngine
from tilewright.cpu.machine.processor import Caches

Spec = tw.TensorSpec
SLIDING = {"stride": 1, "padding": "same", "layout": "spatial"}


def passes(operation, engine=HOST):
    return next(plan for plan in engine.plans(operation) if plan.name == "passes")


def check_random_filters(kind, cpu, rng, count):
    engines = cpu, CpuEngine(cpu.target, Caches(l2=2048))
    served = 0
    while served < count:
        served += check_random_filter(rng, engines[served % 2], kind)


@pytest.mark.parametrize("kind", KINDS)
def test_random_filters(kind, cpu, rng):
    check_random_filters(kind, cpu, rng, 2)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_many_random_filters(kind, cpu, rng):
    check_random_filters(kind, cpu, rng, 12)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_random_filters_on_arm(kind, neon, rng):
    while not check_random_filter(rng, neon, kind):
        pass


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [("average", "float32"), pytest.param("min", "uint8", marks=pytest.mark.slow)],
)
def test_scans_along_both_axes_at_the_edges_of_tiles_and_blocks(kind, dtype, cpu, rng):
    lanes = cpu.target.lanes(np.dtype(dtype))
    taps = 40, 64 * lanes + 7
    tile = 4 * lanes
    for shape in (39, 5 * tile - 1), (41, 5 * tile), (83, 5 * tile + lanes + 1), (2, 33 * tile + 1):
        x = Spec(shape, dtype)
        plan = passes(tw.Pool(x, kind, taps, padding_mode="symmetric", **SLIDING), cpu)
        assert re.search("scan 40 rows, .* and a scan", str(plan))
        assert_matches_reference(plan, any_values(rng, x), error=2e-6 * (kind == "average"))


@pytest.mark.parametrize("kind", ["max", "min", "average"])
@pytest.mark.parametrize("shape", [(1 << 21,), (3000, 3000), (3000, 3000, 3)])
def test_the_estimate_hardly_grows_with_the_window(kind, shape):
    def plan(taps):
        size = (taps, taps, 1)[: len(shape)]
        return tw.plan(tw.Pool(Spec(shape), kind, size, padding_mode="edge", **SLIDING))

    widest = plan(48001 if len(shape) == 1 else 301)
    assert widest.name == "passes"
    assert widest.cost < 2 * plan(25).cost


@pytest.mark.parametrize("intruder", [np.nan, np.inf, -9.9e30])
@pytest.mark.parametrize(("shape", "taps"), [((9000,), 1001), ((150, 160), 41)])
def test_a_fill_value_stays_within_its_windows(shape, taps, intruder, rng):
    x = rng.random(shape, np.float32)
    mean = passes(tw.Pool(x, "average", taps, **SLIDING)).compile()
    clean, middle = mean(x), tuple(n // 2 for n in shape)
    x[middle] = intruder
    is_reached = np.zeros(shape, bool)
    is_reached[*(slice(i - taps // 2, i + taps // 2 + 1) for i in middle)] = True

    np.testing.assert_array_equal(mean(x) != clean, is_reached)


@pytest.mark.parametrize(("shape", "size"), [((400_000,), 150_001), ((5000, 70), (3001, 1))])
def test_the_mean_of_equal_values_keeps_its_digits_in_a_long_window(shape, size):
    x = np.full(shape, 0.1, np.float32)
    mean = passes(tw.Pool(x, "average", size, **SLIDING)).compile()(x)
    np.testing.assert_allclose(mean, x, 6e-6)


@pytest.mark.parametrize(
    ("dtype", "size"),
    [("uint8", 2), ("uint8", 16), ("uint8", (16, 17)), ("uint16", 256), ("uint16", (256, 258))],
)
def test_means_of_pixels_round_exactly_up_to_the_brightest(dtype, size, rng):
    x = any_values(rng, Spec((300, 300), dtype))
    x[:270, :270] = np.iinfo(dtype).max
    operation = tw.Pool(x, "average", size, padding_mode="edge", out=x, **SLIDING)
    assert_matches_reference(passes(operation), x)


@pytest.mark.parametrize("kind", ["max", "average"])
@pytest.mark.parametrize("mode", ["ignore", "zeros"])
def test_quantised_pixels_with_post_ops(kind, mode, rng):
    x = Spec((2, 19, 21, 3), "int8")
    window = {"stride": 1, "padding": 3, "layout": "nhwc", "padding_mode": mode}
    steps = [tw.post.add(Spec(x.shape)), "relu"]
    for more in {}, {"post_ops": steps, "quantize": (0.25, 3, "uint8")}:
        operation = tw.Pool(tw.Quantized(x, 0.5, 100), kind, 7, **window, **more)
        arrays = [any_values(rng, spec) for spec in operation.inputs.values()]
        assert_matches_reference(passes(operation), *arrays, error=1e-6)


@pytest.mark.parametrize(("shape", "size"), [((300_000,), 9001), ((330, 900), (45, 301))])
def test_the_bits_do_not_depend_on_the_threads(shape, size, rng):
    x = normal(rng, Spec(shape))
    operations = [tw.Pool(x, "average", size, **SLIDING)]
    operations += [tw.PoolBackward(x, x, kind, size, **SLIDING) for kind in ("average", "max")]
    same_at_any_thread_count(
        lambda: [tw.plan(op).compile()(*[x] * len(op.inputs)) for op in operations]
    )


@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8"])
@pytest.mark.parametrize("view", [np.s_[..., 2::-1], np.s_[..., :3], np.s_[:, ::-1]])
def test_awkward_pixels_may_be_copied_first(view, dtype, rng):
    image = abs(small_integers(rng, Spec((30, 40, 4)))).astype(dtype)[view]
    w = small_integers(rng, Spec((11, 11, 1)))
    for operation, arrays in [
        (tw.Pool(image, "max", w.shape, **SLIDING), [image]),
        (tw.Conv(image, w, **SLIDING), [image, w]),
    ]:
        plans = [plan for plan in tw.plans(operation) if plan.name.endswith("on a dense copy")]
        assert len(plans) > 1
        for plan in plans:
            assert_matches_reference(plan, *arrays)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("taps", [3, 17])
def test_a_mean_of_the_greatest_numbers_does_not_overflow(taps, dtype):
    x = np.full((40, 50), np.finfo(dtype).min / 1.001, dtype)
    for plan in kernel_plans(tw.Pool(x, "average", taps, **SLIDING), HOST):
        np.testing.assert_allclose(plan.compile()(x), x, 1e-5, err_msg=plan.name)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("mode", ["ignore", "zeros", "edge", "wrap"])
@pytest.mark.parametrize("taps", [3, 17])
def test_the_gradient_of_a_mean_overflows_only_where_the_true_one_does(taps, mode, dtype):
    dy = np.full((40, 50), np.finfo(dtype).min / 8, dtype)  # an edge's corner sums several
    operation = tw.PoolBackward(dy, dy.shape, "average", taps, padding_mode=mode, **SLIDING)
    with np.errstate(over="ignore"):
        (wanted,) = reference.evaluate(operation, dy)
    fits = abs(wanted) < np.finfo(dtype).max
    assert fits.mean() > 0.99
    for plan in kernel_plans(operation, HOST):
        np.testing.assert_allclose(plan.compile()(dy)[fits], wanted[fits], 1e-5, err_msg=plan.name)


@pytest.mark.parametrize("mode", ["symmetric", "wrap"])
@pytest.mark.parametrize("taps", [(1, 7, 7), (5, 5, 5), (101, 101, 101)])
def test_a_volume_larger_than_memory_takes_little_scratch(taps, mode):
    x, window = Spec((2000, 2048, 2048), "uint16"), {**SLIDING, "padding_mode": mode}
    with using_threads(2):
        plans = [tw.plan(tw.Pool(x, "average", taps, out=x, **window))]
        plans += [tw.plan(tw.Conv(x, Spec(taps), **window))] * (max(taps) < 100)
        assert max(plan.scratch_bytes for plan in plans) < x.nbytes / 100


def test_a_window_that_wraps_many_times_stages_each_element_once(rng):
    x = normal(rng, Spec((9, 10, 11, 3)))
    plan = tw.plan(tw.Pool(x, "max", (301, 301, 301, 1), padding_mode="wrap", **SLIDING))
    assert plan.name == "passes" and plan.scratch_bytes < 1 << 20
    assert (plan.compile()(x) == x.max((0, 1, 2))).all()


@pytest.mark.parametrize("order", ["C", "F"])
def test_indices_in_float64_with_results_and_operands_in_any_order(order, any_cpu, rng):
    """A vector of 16 bytes holds just one key of two words."""
    x, y = Spec((9, 13), "float64"), Spec((9, 13), "float64", order)
    more = {"post_ops": tw.post.add(y), "out": (y, Spec(y.shape, "int64", order))}
    operation = tw.Pool(x, "max", 5, return_indices=True, **more, **SLIDING)
    assert_matches_reference(passes(operation, any_cpu), normal(rng, x), normal(rng, y))
