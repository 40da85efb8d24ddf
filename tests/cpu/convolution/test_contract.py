"""The accuracy contract, for every fast path, on data and weights that are hard for it."""

from functools import cache
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tests.support.checks import kernel_plans, run_guarded
from tests.support.contract import DATA, WEIGHTS, Contract, hard_inputs
from tests.support.convolutions import DIRECTIONS, HOST, cramped, layer, plans_named, small_blocks
from tests.support.threads import same_at_any_thread_count

SQUARE = layer((2, 19, 14, 17), (35, 19, 3, 3), padding=1)
LAYERS = [
    SQUARE,
    layer((2, 9, 70), (10, 9, 5), padding=2),
    layer((1, 12, 15, 14), (10, 6, 3, 3), groups=2, stride=(2, 1), dilation=(1, 2), padding=1),
    layer((1, 9, 5, 6, 9), (7, 9, 3, 3, 3), padding=1),
]
FILTERS = [
    layer((1, 1, 50, 90), (1, 1, 7, 9), padding="same"),
    layer((2, 4, 900), (4, 2, 60), groups=2, stride=2, padding=9),
    layer((1, 1, 13, 22, 24), (1, 1, 4, 5, 5), dilation=(1, 2, 1), padding=2),
]
SPATIAL = {"layout": "spatial", "padding": "same"}


@cache
def compiled(operation, cheapest):
    """The cheapest plan, or else the one with the largest tile, whose error is greatest."""
    with small_blocks():
        plans = HOST.plans(operation)
    return (plans[0] if cheapest else max(plans, key=lambda plan: plan.name)).compile()


def check(operation, rng, cheapest=False, **kinds):
    arrays = hard_inputs(rng, operation, **kinds)
    primitive = compiled(operation, cheapest)
    Contract(operation, arrays).check(result := primitive(*arrays), f"{primitive.plan}\n{kinds}")
    if "w" in operation.inputs:
        prepared = primitive(arrays[0], primitive.prepare("w", arrays[1]))
        np.testing.assert_array_equal(prepared, result)


@pytest.mark.parametrize("cheapest", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    ("case", "algorithm"),
    [*product(LAYERS, ["winograd"]), *product(FILTERS, ["fft"])],
    ids=str,
)
@settings(max_examples=20)
@given(seed=st.integers(0, 2**32))
def test_any_data_and_weights(case, algorithm, direction, cheapest, seed):
    check(case.operation(direction, algorithm=algorithm), np.random.default_rng(seed), cheapest)


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize(
    ("case", "algorithm"), [(SQUARE, "winograd"), (FILTERS[0], "fft")], ids=str
)
def test_each_kind_of_data_under_each_kind_of_weights(case, algorithm, data, rng):
    for weights in WEIGHTS:
        check(case.operation(algorithm=algorithm), rng, data=[data], weights=[weights])


@pytest.mark.slow
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    ("case", "algorithm"), [(LAYERS[1], "winograd"), (FILTERS[0], "fft")], ids=str
)
def test_float64(case, algorithm, direction, rng):
    for data in DATA:
        check(case.operation(direction, dtype="float64", algorithm=algorithm), rng, data=[data])


@pytest.mark.parametrize("direction", ["forward", "backward_weights"])
def test_every_instruction_set_between_guard_pages(direction, any_cpu, rng):
    fast = [
        plans_named(SQUARE.operation(direction), any_cpu, "winograd F(4,3)")[0],
        tw.plan(FILTERS[0].operation(direction, algorithm="fft"), any_cpu),
    ]
    for plan, data in product(fast, ["fill value", "spikes", "whole"]):
        arrays = hard_inputs(
            rng, plan.operation, [data], ["whole" if data == "whole" else "normal"]
        )
        Contract(plan.operation, arrays).check(run_guarded(plan, *arrays)[0], plan)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(
    ("case", "algorithm"),
    [(layer((2, 40, 30, 33), (72, 40, 3, 3), padding=1), "winograd"), (FILTERS[0], "fft")],
    ids=str,
)
def test_what_is_redone_does_not_depend_on_the_threads(case, algorithm, direction, rng):
    operation = case.operation(direction, "channels_first", algorithm=algorithm)
    kinds = ("zero block", "spikes", "sparse", "uneven pixels")
    problems = [hard_inputs(rng, operation, [kind], ["normal"]) for kind in kinds]

    def results():
        with small_blocks():
            primitive = tw.plan(operation, cramped(HOST)).compile()
        return [primitive(*arrays) for arrays in problems]

    same_at_any_thread_count(results)


def test_the_check_notices_an_unguarded_transform(rng):
    operation = FILTERS[0].operation()
    x, w = hard_inputs(rng, operation, ["normal"], ["normal"])
    x[..., :45] = 0
    right = tw.plan(operation).compile()(x, w)

    assert Contract(operation, [x, w]).excess(np.fft.ifft2(np.fft.fft2(right)).real) > 1


@pytest.mark.parametrize(
    ("x", "w", "groups"),
    [
        ((1, 1, 270, 270), (1, 1, 255, 255), 1),
        ((1, 512, 7, 9), (3, 512, 7, 7), 1),
        ((1, 40, 40, 40), (40, 40, 40, 40), 1),
        ((1, 50_000, 1, 8), (4, 50_000, 1, 1), 1),
        ((1, 8, 300, 64), (8, 1, 300, 60), 8),
    ],
    ids=str,
)
def test_long_direct_sums_of_equal_terms(x, w, groups):
    x, w = np.full(x, 0.1, np.float32), np.full(w, 0.3, np.float32)
    wanted = float(x.flat[0]) * float(w.flat[0]) * w[0].size
    for plan in kernel_plans(tw.Conv(x, w, groups=groups, algorithm="direct"), HOST):
        np.testing.assert_allclose(plan.compile()(x, w), wanted, 1e-4, err_msg=plan.name)


def test_a_long_gradient_of_equal_terms():
    x = np.broadcast_to(np.full((1, 1, 1000, 4), 0.1, np.float32), (20, 1000, 1000, 4))
    out = np.empty((1, 1, 1, 8), np.float32)[..., ::2]  # gaps keep the sum in one part
    operation = tw.ConvBackwardWeights(x, x, out.shape, groups=4, layout="nhwc", out=out)
    for plan in kernel_plans(operation, HOST):
        wanted = float(x.flat[0]) ** 2 * x[..., 0].size
        np.testing.assert_allclose(plan.compile()(x, x), wanted, 1e-4, err_msg=plan.name)


class TestUnderDefaultSettings:
    def conv(self, x, w, algorithm, **window):
        assert tw.plan(tw.Conv(x, w, **window)).algorithm == algorithm
        return tw.conv(x, w, **window)

    def layer(self, rng):
        return (rng.standard_normal(s, np.float32) for s in [(2, 64, 56, 56), (64, 64, 3, 3)])

    def test_ones_give_their_count(self):
        x, w = np.ones((8, 64, 56, 56), np.float32), np.ones((128, 64, 3, 3), np.float32)
        y = self.conv(x, w, "winograd", padding=1, post_ops="relu")
        assert (y[..., 1:-1, 1:-1] == 576).all()

    def test_zeros_stay_zeros(self, rng):
        x, w = self.layer(rng)
        x[..., :27] = 0
        assert not self.conv(x, w, "winograd", padding=1)[..., :26].any()

    def test_a_causal_filter_does_not_see_the_future(self, rng):
        x, w = self.layer(rng)
        w[..., 2] = 0
        before = self.conv(x, w, "winograd", padding=1)
        x[..., 30] = 1e9
        np.testing.assert_array_equal(tw.conv(x, w, padding=1)[..., :30], before[..., :30])

    def test_a_pointwise_layer_ignores_a_channel_without_weight(self, rng):
        x, w = self.layer(rng)
        w = w[..., :1, :1] * (np.arange(64) != 9)[:, None, None]
        before = tw.conv(x, w)
        x[:, 9] = 1e9
        np.testing.assert_array_equal(tw.conv(x, w), before)

    def test_a_disc_counts_a_mask_exactly(self, rng):
        mask, disc = rng.random((600, 600)) < 2e-4, np.hypot(*np.ogrid[-22:23, -22:23]) <= 22
        counts = self.conv(mask, disc, "fft", **SPATIAL)
        np.testing.assert_array_equal(counts, tw.conv(mask, disc, algorithm="direct", **SPATIAL))

    @pytest.mark.parametrize("tilt", [0, 0.5])
    def test_a_faint_sky_stays_positive_beside_a_star(self, tilt):
        sky, (i, j) = np.full((600, 600), 1e-3, np.float32), np.ogrid[-3:3:61j, -3:3:61j]
        sky[200, 300], blur = 1e7, np.exp(-(i * i + j * j + tilt * i * j) / 2)
        y = self.conv(sky, blur / blur.sum(), "fft", **SPATIAL, padding_mode="edge")
        assert y.min() > 0.9999e-3
        assert y[300:].max() < 1.0001e-3

    def test_silence_stays_silent(self, rng):
        sound, taps = rng.standard_normal(100_000, np.float32), rng.standard_normal(1024)
        sound[50_000:] = 0
        assert not self.conv(sound, taps, "fft", **SPATIAL)[50_512:].any()

    def test_a_fill_value_that_dy_masks_out_leaves_the_weights_alone(self, rng):
        (x, w), (dy, _) = self.layer(rng), self.layer(rng)
        dy[..., 19:32, 19:32] = 0
        before = tw.conv_backward_weights(dy, x, w.shape, padding=1)
        x[..., 20:31, 20:31] = -3.4e30
        assert tw.plan(tw.ConvBackwardWeights(dy, x, w.shape, padding=1)).algorithm == "winograd"
        after = tw.conv_backward_weights(dy, x, w.shape, padding=1)
        np.testing.assert_allclose(after, before, atol=1e-2)
