import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
from tests.support.checks import kernel_plans, normal
from tests.support.pooling import (
    KINDS,
    TINY_CACHES,
    assert_kernels_match,
    random_inputs,
    random_operation,
)
from tests.support.threads import same_at_any_thread_count
from tests.support.types import spec_named
from tilewright.cpu.engine import CpuEngine

ORDERS = ("C", "channels_last")
SPECIALS = (np.nan, np.inf, -np.inf)
STEM = {"size": 3, "stride": 2, "padding": 1}


def both_directions(shape, order, kind, **keywords):
    x = tw.TensorSpec(shape, order=order)
    forward = tw.Pool(x, kind, **keywords)
    return forward, tw.PoolBackward(forward.outputs["y"], x, kind, **keywords)


def check(operation, engine, rng, specials=(), plans=slice(1)):
    assert_kernels_match(operation, engine, random_inputs(rng, operation, specials), plans)


@pytest.mark.parametrize("number", range(8))
def test_every_plan_of_a_random_problem_matches_the_reference(number, any_cpu, rng):
    engine = CpuEngine(any_cpu.target, TINY_CACHES) if number % 2 else any_cpu
    specials = SPECIALS if number % 4 > 1 else ()

    check(random_operation(rng), engine, rng, specials, plans=slice(None))


@pytest.mark.parametrize(("kind", "order"), [("max", "C"), ("l2", "channels_last")])
def test_the_usual_window_on_every_instruction_set(kind, order, any_cpu, rng):
    for operation in both_directions((2, 35, 7, 70), order, kind, **STEM):
        check(operation, any_cpu, rng)


def test_every_number_of_channels(cpu, rng):
    for channels in range(1, 66):
        x = tw.TensorSpec((1, channels, 5), order="channels_last")
        check(tw.Pool(x, "average", output_size=2), cpu, rng)


@pytest.mark.parametrize("kind", KINDS)
def test_every_width_of_a_global_window(kind, rng):
    for width in range(1, 36):
        operation = both_directions((1, 5, width), "C", kind)[kind == "max"]
        check(operation, CpuEngine(), rng)


@pytest.mark.parametrize("kind", ["max", pytest.param("average", marks=pytest.mark.slow)])
@pytest.mark.parametrize(("channels", "order"), [(5, "C"), (3, "channels_last")])
def test_rows_that_end_anywhere_in_a_vector(channels, order, kind, cpu, rng):
    keywords = STEM if kind == "max" else {"size": 3, "stride": 1, "padding": 1}
    for width in (*range(1, 19), 31, 32, 33, 63, 65):
        for operation in both_directions((1, channels, 4, width), order, kind, **keywords):
            check(operation, cpu, rng, SPECIALS)


@pytest.mark.parametrize("name", ["float32", "int8", "quint8"])
def test_the_spare_lanes_of_a_short_row_never_win_a_max(name, cpu):
    for width in range(1, 10):
        x = spec_named(name, (1, 2, 3, width))
        operation = tw.Pool(x, "max", 3, stride=1, padding=1, return_indices=name != "int8")
        least = np.full(x.shape, 0 if name == "quint8" else -5, operation.inputs["x"].dtype)
        assert_kernels_match(operation, cpu, [least], slice(1))


@pytest.mark.parametrize("gap", [0, 1])
@pytest.mark.parametrize("width", [1, 3, 7, 9])
def test_a_short_row_writes_nothing_between_rows_or_planes(width, gap, cpu, rng):
    x = rng.standard_normal((1, 4, 12, 2 * width)).astype(np.float32)
    whole = np.full((1, 4, 9, width + gap), 7, np.float32)
    expected = whole.copy()
    expected[:, :, :6, :width] = x.reshape(1, 4, 6, 2, width, 2).max((3, 5))

    tw.pool(x, "max", 2, out=whole[:, :, :6, :width], engine=cpu)

    assert_array_equal(whole, expected)


@pytest.mark.parametrize(("order", "size"), [("C", 2), ("C", None), ("channels_last", 2)])
def test_nan_is_found_in_every_lane_and_in_the_tail(order, size, cpu):
    x = np.where(np.eye(38), np.nan, 1).astype(np.float32)[None]
    x = x if order == "C" else x.transpose(0, 2, 1)

    y = tw.pool(x, "max", size, engine=cpu)

    assert_array_equal(y, x.reshape(1, 38, -1, size or 38).max(-1))


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("kind", KINDS)
def test_many_small_boxes_give_the_same_bits_at_any_thread_count(kind, order, rng):
    engine = CpuEngine(caches=TINY_CACHES)
    for operation in both_directions((2, 35, 21, 70), order, kind, **STEM):
        check(operation, engine, rng, SPECIALS)
        primitive = kernel_plans(operation, engine)[0].compile()
        arrays = [normal(rng, spec) for spec in operation.inputs.values()]
        same_at_any_thread_count(lambda run=primitive, arrays=arrays: [run(*arrays)])


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_results_that_outgrow_the_caches(dtype, rng):
    engine = CpuEngine(caches=TINY_CACHES)
    x = tw.TensorSpec((2, 32, 13, 12), dtype, "channels_last")
    forward = tw.Pool(x, "max", return_indices=True, **STEM)
    for operation in (forward, tw.PoolBackward(forward.outputs["y"], x, "max", **STEM)):
        check(operation, engine, rng)

    image = normal(rng, x).transpose(0, 2, 3, 1).copy()
    wanted = tw.pool(image, "max", 2, layout="nhwc")
    for start in range(0, 16, 3):  # aligned or not
        y = np.zeros(wanted.size + 16, dtype)[start : start + wanted.size].reshape(wanted.shape)
        tw.pool(image, "max", 2, layout="nhwc", out=y, engine=engine)
        assert_array_equal(y, wanted)


def test_offsets_past_two_gigabytes(rng):
    # Only the pages that are written take up memory.
    x = np.zeros((2, 2**29 + 64), np.float32)[:, :40].reshape(1, 2, 40)
    dx = np.zeros((2, 2**29 + 64), np.float32)[:, :40].reshape(1, 2, 40)
    x[...] = rng.standard_normal(x.shape)

    y = tw.pool(x, "max", 2)
    tw.pool_backward(y, x, "max", 2, out=dx)

    assert_array_equal(y, x.reshape(1, 2, 20, 2).max(-1))
    assert_array_equal(dx, np.where(x == y.repeat(2, -1), x, 0))
