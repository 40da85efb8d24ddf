"""The direct kernels, exactly, at the edges of tiles, panels, boxes and chunks."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import tilewright as tw
from tests.support.checks import small_integers
from tests.support.convolutions import (
    DIRECTIONS,
    HOST,
    check_plans,
    cramped,
    laid_out,
    layer,
    plans_named,
)
from tests.support.guards import guarded
from tests.support.layouts import specs
from tests.support.problems import three_directions
from tests.support.threads import using_threads
from tilewright.cpu.ops.convolution.direct.gradient import DirectGradientScheduler

NAMES = ("direct", "pointwise", "few-channel")
EDGES = [
    layer((2, 19, 7, 9), (83, 19, 3, 3), padding=1),
    layer((1, 3, 17, 16), (21, 3, 5, 4), stride=(2, 3), padding=((2, 0), (-1, 3))),
    layer((3, 70, 5, 5), (37, 70, 1, 1)),
]
KINDS = [
    layer((2, 40, 9, 8), (40, 40, 1, 1), stride=2),
    layer((1, 40, 30), (40, 20, 3), groups=2, dilation=4, padding=5),
    layer((1, 40, 4, 5, 6), (40, 40, 2, 3, 3), stride=(1, 2, 2), padding=1),
    layer((2, 40, 2, 3), (40, 40, 5, 5), padding=4),
    layer((1, 40, 11, 11), (40, 40, 2, 2), stride=3, dilation=2),
]
FIRST_LAYERS = [
    layer((2, 3, 41, 38), (21, 3, 3, 3), stride=2, padding=1),
    layer((1, 2, 9, 7), (38, 1, 2, 5), groups=2, dilation=(2, 1), padding=((2, 0), (-1, 3))),
]


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("case", EDGES, ids=str)
def test_edges_on_every_instruction_set(case, direction, cpu, rng):
    check_plans(case.operation(direction), cpu, rng, *NAMES)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("order", ["channels_first", "channels_last"])
@pytest.mark.parametrize("case", [EDGES[0], *KINDS], ids=str)
def test_layers_cut_into_many_boxes_and_chunks(case, order, direction, rng):
    check_plans(case.operation(direction, order), cramped(HOST), rng, *NAMES)


@pytest.mark.parametrize("filters", [4, 8, 16])
def test_groups_that_together_are_as_wide_as_a_panel(filters, rng):
    case = layer((2, 6, 5, 5), (filters, 3, 2, 2), groups=2)
    check_plans(case.operation("backward_weights", "channels_last"), HOST, rng, *NAMES)


def prefers_runs():
    return mock.patch.object(DirectGradientScheduler, "cycles", property(lambda s: 1e6 / s.run))


@pytest.mark.parametrize("case", FIRST_LAYERS, ids=str)
def test_gradient_of_a_first_layers_weights_in_runs(case, cpu, rng):
    operation = case.operation("backward_weights", "channels_last")
    with prefers_runs():
        check_plans(operation, cramped(cpu), rng, "direct")


@pytest.mark.parametrize("channels", [3, 4])
def test_a_run_keeps_all_its_channels_where_a_vector_has_fewer_lanes(channels, cpu, rng):
    case = layer((1, channels, 9, 12), (1, channels, 3, 3))  # one box, which threads must share
    operation = case.operation("backward_weights", "channels_last", dtype="float64")
    with using_threads(2), prefers_runs():
        check_plans(operation, cramped(cpu), rng, "direct")


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_float64(direction, rng):
    check_plans(EDGES[0].operation(direction, dtype="float64"), HOST, rng, *NAMES, error=1e-14)


@pytest.mark.parametrize("order", ["channels_first", "channels_last"])
def test_bias_and_post_ops(order, rng):
    skip, gains = laid_out((2, 83, 7, 9), order), tw.TensorSpec((83, 1, 1))
    post_ops = [tw.post.add(skip), "relu", tw.post.multiply(gains)]
    operation = EDGES[0].operation(order=order, bias=tw.TensorSpec((83,)), post_ops=post_ops)
    check_plans(operation, cramped(HOST), rng, *NAMES)


@pytest.mark.parametrize("steps", [[], ["abs", "relu", "abs"]], ids=len)
@pytest.mark.parametrize("taps", [1, 3])
def test_a_large_residual_may_be_the_result(taps, steps, cpu, rng):
    shapes = (1, 9, 7, 11), (83, 9, taps, taps), (1, 83, 7, 11)  # tiles overhang 77 pixels
    x, w, y = (laid_out(shape, "channels_last") for shape in shapes)
    operation = tw.Conv(x, w, padding=taps // 2, post_ops=[tw.post.add(y), *steps])
    check_plans(operation, cramped(cpu), rng, *NAMES)

    (plan,) = plans_named(operation, cramped(cpu), *NAMES)
    x, w, y = (guarded(spec, small_integers(rng, spec)) for spec in (x, w, y))
    expected = plan.compile()(x, w, y)
    np.testing.assert_array_equal(plan.compile()(x, w, y, out=y), expected)


@given(data=st.data(), direction=st.integers(0, 2), seed=st.integers(0, 99))
def test_any_window_and_any_strides(data, direction, seed):
    def pair(low, high):
        return data.draw(st.tuples(st.integers(low, high), st.integers(low, high)))

    window = {"stride": pair(1, 3), "dilation": pair(1, 2), "padding": (pair(0, 3), pair(-1, 2))}
    x, w = data.draw(specs((2, 6, *pair(8, 11)))), data.draw(specs((5, 6, *pair(1, 3))))
    operation = three_directions(x, w, **window)[direction]
    check_plans(operation, HOST, np.random.default_rng(seed), *NAMES)
