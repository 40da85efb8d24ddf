"""Kernels that read through a padding mode, and axes without a window."""

import numpy as np
import pytest

import tilewright as tw
from tests.support.checks import kernel_plans
from tests.support.pooling import (
    REPEATING,
    TINY_CACHES,
    assert_kernels_match,
    each_direction,
    random_inputs,
)
from tilewright.cpu.engine import CpuEngine
from tilewright.cpu.ops.pooling.problem import Problem

SPECIALS = (np.nan, np.inf, -np.inf)


def check(operations, engine, rng, plans=slice(None)):
    for operation in operations:
        assert_kernels_match(operation, engine, random_inputs(rng, operation, SPECIALS), plans)


@pytest.mark.slow
@pytest.mark.parametrize("mode", REPEATING)
def test_each_mode_on_every_instruction_set(mode, any_cpu, rng):
    x = tw.TensorSpec((1, 3, 5, 70), order="C" if mode in ("edge", "wrap") else "channels_last")
    window = {"size": 3, "stride": 2, "padding": (2, 3), "padding_mode": mode}
    for kind in "min", "average":
        check(each_direction(x, kind, **window), any_cpu, rng, slice(1))


@pytest.mark.parametrize("mode", REPEATING)
@pytest.mark.parametrize(("channels", "order"), [(1, "C"), (19, "channels_last")])
def test_every_plan_in_many_small_boxes(channels, order, mode, rng):
    x = tw.TensorSpec((1, channels, 23, 2000 // (channels + 1)), order=order)
    window = {"size": (3, 4), "stride": 1, "padding": [(3, 1), (2, 4)], "padding_mode": mode}
    for kind in "max", "l2":
        check(each_direction(x, kind, **window), CpuEngine(caches=TINY_CACHES), rng)


@pytest.mark.parametrize("mode", ["reflect", "wrap"])
def test_rows_that_end_anywhere_in_a_vector(mode, rng):
    for width in (1, 2, 3, 15, 16, 17, 33):
        x = tw.TensorSpec((1, 2, 3, width))
        window = {"size": 2, "stride": 1, "padding": 1, "padding_mode": mode}
        check(each_direction(x, "max", **window), CpuEngine(), rng, slice(1))


@pytest.mark.parametrize("mode", REPEATING)
@pytest.mark.parametrize("dilation", [1, 2])
def test_padding_many_times_as_long_as_the_data(dilation, mode, rng):
    x = tw.TensorSpec((1, 5, 3, 4), order="channels_last")
    window = {"size": (2, 9), "stride": (1, 3), "dilation": dilation, "padding": [(7, 0), (13, 20)]}
    for kind in "max", "average":
        check(each_direction(x, kind, padding_mode=mode, **window), CpuEngine(), rng)


@pytest.mark.parametrize("nan", ["skip", "propagate"])
@pytest.mark.parametrize("value", [-np.inf, np.nan, 0])
def test_the_least_position_wins_a_tie_in_every_plan(value, nan):
    x = np.full((1, 1, 4, 21), value, np.float32)
    window = {"size": (3, 5), "padding": (2, 0), "padding_mode": "wrap", "nan": nan}

    assert_kernels_match(tw.Pool(x, "max", return_indices=True, **window), CpuEngine(), [x])


@pytest.mark.parametrize("mode", REPEATING)
@pytest.mark.parametrize("width", [14, 1000])
def test_small_windows_over_planes_have_a_plan_along_the_rows(width, mode, cpu):
    x = tw.TensorSpec((1, 8, 14, width))
    for kind in "max", "average":
        for operation in each_direction(x, kind, size=3, stride=2, padding=1, padding_mode=mode):
            assert "rows" in [plan.name for plan in kernel_plans(operation, cpu)]


@pytest.mark.parametrize(
    ("shape", "size", "other_shape", "other_size", "layout"),
    [
        ((20, 30, 3), (5, 5, 1), (1, 20, 30, 3), 5, "nhwc"),
        ((20, 30, 3), (5, 1, 1), (1, 20, 90), 5, "nwc"),
        ((20, 30, 3), (1, 5, 1), (20, 30, 3), 5, "nwc"),
        ((2, 3, 4, 20, 30), (1, 1, 1, 5, 5), (2, 12, 20, 30), 5, "nchw"),
    ],
)
def test_spellings_of_one_problem_reach_the_kernels_alike(
    shape, size, other_shape, other_size, layout
):
    one = each_direction(tw.TensorSpec(shape), "max", size=size, layout="spatial")
    other = each_direction(tw.TensorSpec(other_shape), "max", size=other_size, layout=layout)
    for first, second in zip(map(Problem.of, one), map(Problem.of, other), strict=True):
        assert (first.axes, first.main_strides) == (second.axes, second.main_strides)


def test_pixels_that_indices_keep_apart_from_their_channels_stay_a_row():
    x = tw.TensorSpec((1, 20, 30, 3))

    problem = Problem.of(tw.Pool(x, "max", (3, 1), layout="nhwc", return_indices=True))

    assert [axis.size for axis in problem.axes] == [1, 3, 20, 30]


@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((7, 37, 3), (3, 2, 1)),
        ((7, 5, 19), (3, 1, 1)),
        ((5, 7, 37), (1, 1, 3)),
        ((2, 5, 3, 6, 18), (1, 2, 1, 3, 1)),
        ((3, 4, 5), (1, 1, 1)),
    ],
)
def test_indices_count_the_axes_without_a_window(shape, size, any_cpu, rng):
    operations = each_direction(tw.TensorSpec(shape), "max", size=size, stride=1, layout="spatial")
    check(operations, any_cpu, rng)
