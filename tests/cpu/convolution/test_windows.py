"""Convolutions of few pixels as a product of their copied windows, exactly."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tests.support.convolutions import HOST, check_plans, cramped, laid_out, layer
from tests.support.layouts import specs

NAME = "matmul of windows"


@pytest.mark.parametrize("order", ["channels_first", "channels_last"])
def test_bias_and_post_ops_on_every_instruction_set(order, cpu, rng):
    x, w, skip = (laid_out(s, order) for s in [(2, 19, 5, 4), (43, 19, 3, 3), (2, 43, 5, 4)])
    post_ops = [tw.post.add(skip), "relu"]

    check_plans(
        tw.Conv(x, w, tw.TensorSpec((43,)), padding=1, post_ops=post_ops), cramped(cpu), rng, NAME
    )


@pytest.mark.parametrize(
    "case",
    [
        layer((1, 50, 30), (80, 50, 3), dilation=4, padding=5),
        layer((1, 14, 3, 4, 5), (40, 14, 2, 3, 3), stride=(1, 2, 2), padding=1),
    ],
    ids=str,
)
def test_one_and_three_axes(case, rng):
    check_plans(case.operation(order="channels_first"), cramped(HOST), rng, NAME)


@settings(max_examples=5)
@given(data=st.data(), order=st.permutations(range(1, 4)), seed=st.integers(0, 99))
def test_any_window_and_any_strides(data, order, seed):
    def pair(low, high):
        return data.draw(st.tuples(st.integers(low, high), st.integers(low, high)))

    window = {"stride": pair(1, 3), "dilation": pair(1, 2), "padding": (pair(-1, 2), pair(-1, 2))}
    x, w = (
        data.draw(specs((1, 19, *pair(7, 8)))),
        tw.TensorSpec((130, 19, *pair(2, 3)), "f4", (0, *order)),
    )

    check_plans(tw.Conv(x, w, **window), cramped(HOST), np.random.default_rng(seed), NAME)


def test_it_is_for_weights_that_are_a_matrix_and_are_not_prepared():
    x, w = tw.TensorSpec((1, 512, 4, 4)), tw.TensorSpec((512, 512, 3, 3))

    def is_offered(w, **options):
        return NAME in [plan.name for plan in tw.plans(tw.Conv(x, w), **options)]

    assert is_offered(w)
    assert not is_offered(w, constant="w")
    assert not is_offered(w._changed(order="F"))
