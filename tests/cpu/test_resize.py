"""The kernels of resizing and its gradient, against the reference."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilewright as tw
from tests.support.checks import (
    any_values,
    assert_matches_reference,
    kernel_plans,
    normal,
    small_integers,
)
from tests.support.resizing import backward_of, check, random_operation
from tests.support.threads import same_at_any_thread_count
from tilewright.cpu.engine import CpuEngine
from tilewright.cpu.machine.processor import Caches
from tilewright.cpu.ops import resize
from tilewright.cpu.ops.resize.schedule import schedules
from tilewright.kernels.resize import TAPS_AT_A_TIME

FILTERS = {
    "nearest": {"mode": "nearest"},
    "linear": {},
    "antialiased cubic": {"mode": "cubic", "antialias": True},
}


def check_both_ways(forward, engine, rng):
    for operation in (forward, backward_of(forward)):
        check(operation, engine, normal(rng, *operation.inputs.values()))


@pytest.mark.parametrize("name", FILTERS)
def test_rows_around_a_vector_and_a_group_of_them(name, cpu, rng):
    lanes = cpu.target.lanes(np.dtype("float32"))
    for width in (lanes, lanes + 1, 4 * lanes - 1, 4 * lanes + 1):
        x = tw.TensorSpec((2, 1, 5, width))
        check_both_ways(tw.Resize(x, (9, 2 * width + 1), **FILTERS[name]), cpu, rng)


@pytest.mark.parametrize("channels", [3, 17, 65])
def test_channels_last(channels, cpu, rng):
    x = tw.TensorSpec((2, channels, 7, 23), order="channels_last")
    check_both_ways(tw.Resize(x, (11, 9)), cpu, rng)


@pytest.mark.parametrize(
    ("width", "outputs"), [(1, 5), (7, 3), (3, 1), (900, 17), (20, 700), (2500, 1)]
)
def test_short_rows_and_taps_far_apart(width, outputs, cpu, rng):
    x = tw.TensorSpec((1, 5, width), "float64" if width % 2 else "float32")
    check_both_ways(tw.Resize(x, outputs, antialias=width > 100), cpu, rng)


@pytest.mark.parametrize(
    ("shape", "size", "order"),
    [((1, 2, 90, 2100), (170, 4099), "C"), ((1, 40, 50, 150), (77, 230), "channels_last")],
)
def test_boxes_cut_every_resized_axis(shape, size, order, rng):
    engine = CpuEngine(caches=Caches(l1=4 << 10, l2=32 << 10, l3=1 << 20))
    forward = tw.Resize(tw.TensorSpec(shape, order=order), size, mode="cubic")

    check_both_ways(forward, engine, rng)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_on_every_processor(dtype, any_cpu, rng):
    for width, size in ((19, (8, 33)), (19, (3, 9)), (400, (5, 6))):
        x = tw.TensorSpec((1, 2, 5, width), dtype)
        check(tw.Resize(x, size), any_cpu, normal(rng, x))


@pytest.mark.parametrize("order", ["C", "channels_last"])
def test_values_that_are_not_finite_reach_only_where_they_have_weight(order, cpu, rng):
    forward = tw.Resize(tw.TensorSpec((1, 16, 6, 21), order=order), (11, 41), align_corners=True)
    for operation in (forward, backward_of(forward)):
        x = normal(rng, *operation.inputs.values())
        x[0, 0, 2, 4], x[0, 1, 4, 10], x[0, 2, 0, -1] = np.nan, np.inf, -np.inf
        check(operation, cpu, x)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "int32", "uint32", "int64"])
@pytest.mark.parametrize("rounding", ["half_even", "armnn", "down"])
def test_integers_round_by_the_rule(dtype, rounding, rng):
    """Doubling gives quarters, so the arithmetic is exact and ties are many."""
    x = rng.integers(0 if dtype[0] == "u" else -100, 100, (1, 2, 40)).astype(dtype)
    assert_matches_reference(tw.plan(tw.Resize(x, 80, rounding=rounding)), x)


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint64"])
def test_integers_saturate(dtype, cpu):
    limits = np.iinfo(dtype)
    x = np.array([limits.min] * 2 + [limits.max] * 2 + [limits.min] * 2, dtype)

    y = tw.resize(x, 12, mode="cubic", layout="spatial", engine=cpu)

    assert y[[1, 2, 5, 6]].tolist() == [limits.min, limits.min, limits.max, limits.max]


def test_rounding_down_keeps_a_flat_area_flat():
    x = np.arange(256, dtype=np.uint8).repeat(7 * 9).reshape(1, 256, 7, 9)

    y = tw.resize(x, (23, 31), mode="cubic", rounding="down")

    assert (y == x[..., :1, :1]).all()


@pytest.mark.parametrize("dtype", ["bool", "uint8", "float16", "uint32", "int64", "float64"])
def test_nearest_copies_bits(dtype, rng):
    x = any_values(rng, tw.TensorSpec((1, 2, 5, 19), dtype))
    x.flat[0] = -0.0

    y = tw.resize(x, (10, 38), mode="nearest")

    assert y.tobytes() == x.repeat(2, 2).repeat(2, 3).tobytes()


@pytest.mark.parametrize(
    ("given", "quantize"),
    [
        ((0.1, 7), None),
        ((0.1, 7), (0.3, -4, "int8")),
        (([0.1, 0.2], [3, 4], 1), None),
        ((0.1, 7), ([0.2, 0.4], [0, 0], "int8", 1)),
    ],
)
def test_quantised_arrays(given, quantize, rng):
    q = any_values(rng, tw.TensorSpec((1, 2, 6, 20), "uint8"))
    operation = tw.Resize(tw.Quantized(q, *given), (9, 33), quantize=quantize)
    for plan in kernel_plans(operation, CpuEngine()):
        assert_matches_reference(plan, q, error=1e-6)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_region_that_misses_the_input_gives_zeros(axis, rng):
    crop = {"coordinates": "tf_crop_and_resize", "region": [(2, 3)], "exclude_outside": True}
    check_both_ways(tw.Resize(tw.TensorSpec((9, 20)), 18, axes=axis, **crop), CpuEngine(), rng)


@pytest.mark.parametrize("order", ["C", "channels_last"])
def test_small_planes_and_volumes(order, cpu, rng):
    check_both_ways(tw.Resize(tw.TensorSpec((3, 5, 7, 7), order=order), 14), cpu, rng)
    volume = tw.TensorSpec((1, 17, 3, 4, 37), order=order)
    check_both_ways(tw.Resize(volume, (5, 3, 50), mode="nearest"), cpu, rng)
    check_both_ways(tw.Resize(tw.TensorSpec((1, 40, 9, 8, 6), order=order), (3, 4, 2)), cpu, rng)


@pytest.mark.parametrize("width", [50, 1200])  # windows, then gathers
@pytest.mark.parametrize(("mode", "dtype"), [("nearest", "bool"), ("linear", "float32")])
def test_shrinking_rows_are_blended_as_they_are_read(mode, dtype, width, cpu, rng):
    x = tw.TensorSpec((2, 1, 37, width), dtype)
    operation = tw.Resize(x, (19, 21), mode=mode, align_corners=True)

    check(operation, cpu, any_values(rng, x))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_blended_rows_that_have_no_taps_stay_zero_beside_a_nan(mode, cpu, rng, monkeypatch):
    def single_passes(*arguments):
        return (schedule for schedule in schedules(*arguments) if len(schedule.passes) == 1)

    monkeypatch.setattr(resize, "schedules", single_passes)
    backward = backward_of(tw.Resize(tw.TensorSpec((2, 1, 41, 470)), (17, 400), mode=mode))
    dy = normal(rng, *backward.inputs.values())
    dy[0], dy[1, 0, 3] = np.nan, np.inf

    check(backward, cpu, dy)


@pytest.mark.parametrize("outputs", [2 * TAPS_AT_A_TIME + 3, 5000])
def test_tables_that_are_made_in_parts(outputs, rng):
    forward = tw.Resize(tw.TensorSpec((1, 1, 20011)), outputs, antialias=True)
    check_both_ways(forward, CpuEngine(), rng)


def test_the_gradient_of_doubling_sums_squares_of_four(cpu, rng):
    dy = small_integers(rng, tw.TensorSpec((1, 2, 18, 140)))

    dx = tw.resize_backward(dy, (1, 2, 9, 70), mode="nearest", engine=cpu)

    assert_array_equal(dx, dy.reshape(1, 2, 9, 2, 70, 2).sum((3, 5)))


def test_the_number_of_threads_changes_no_bit(rng):
    x = rng.standard_normal((2, 3, 300, 200), np.float32)
    operation = tw.Resize(x, (451, 77), mode="cubic")

    same_at_any_thread_count(lambda: [CpuEngine().plans(operation)[0].compile()(x)])


def check_random_operations(count, engine, rng):
    for _ in range(count):
        operation = random_operation(rng)
        check(operation, engine, any_values(rng, *operation.inputs.values()))


def test_random_operations(rng):
    check_random_operations(25, CpuEngine(), rng)


@pytest.mark.slow
def test_many_random_operations(cpu, rng):
    check_random_operations(200, cpu, rng)
